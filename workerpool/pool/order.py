"""From a caller's options to what a worker needs: the slow part of submitting, done outside any lock."""

import math
import secrets
from dataclasses import dataclass
from typing import Self

from workerpool.audio import Encoding, VoiceLibrary
from workerpool.messages import Job, Turn, Voice
from workerpool.options import SEEDS, Options
from workerpool.settings import Settings
from workerpool.text import Script, parse_script
from workerpool.units import FRAME_SAMPLES, SAMPLE_RATE


@dataclass(frozen=True)
class Order:
    """A request that is known to be well formed."""

    options: Options
    encoding: Encoding
    script: Script
    turns: list[Turn]
    voices: list[Voice]
    seed: int
    longest_turn_frames: int
    text_bytes: int

    @classmethod
    def prepare(cls, options: Options, library: VoiceLibrary) -> Self:
        encoding = Encoding(options.format, options.sample_rate, options.speed)
        script = parse_script(options.text, options.voice, normalize=options.normalize)
        # A misspelt name is refused even if its speaker has no line.
        asked = options.voice.values() if isinstance(options.voice, dict) else options.voice or []
        for name in {asked} if isinstance(asked, str) else set(asked):
            library.get(name)
        voices = library.cast([speaker.voice for speaker in script.speakers])
        turns = [turn for passage in script.passages for turn in passage.turns]
        seed = secrets.randbelow(SEEDS) if options.seed < 0 else options.seed
        longest = max(turn.frame_cap for turn in turns)
        return cls(options, encoding, script, turns, voices, seed, longest, len(options.text.encode()))

    def job(self, job_id: int, take: int, defaults: Settings) -> Job:
        options, max_samples = self.options, None
        if options.max_seconds is not None:
            # The nudge keeps 7.5 * (n / 7.5) from rounding down to n - 1.
            max_samples = FRAME_SAMPLES * math.floor(options.max_seconds * SAMPLE_RATE / FRAME_SAMPLES + 1e-9)
        return Job(
            id=job_id,
            passages=self.script.passages,
            voices=self.voices,
            seed=(self.seed + take) % SEEDS,
            cfg_scale=defaults.cfg_scale if options.cfg_scale is None else options.cfg_scale,
            steps=options.ddpm_steps or defaults.ddpm_steps,
            max_samples=max_samples,
            live=options.stream,
            speed=options.speed,
        )
