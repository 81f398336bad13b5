"""A request's audio in the order of its script: how long it is, how long it may get, and who speaks when."""

import math
from dataclasses import dataclass

from workerpool.messages import Segment, Turn
from workerpool.options import Options
from workerpool.pool.buffers import Spool, StreamBuffer
from workerpool.text.lexicon import as_written
from workerpool.units import FRAME_SAMPLES, MAX_SECONDS, SAMPLE_BYTES, SAMPLE_RATE


@dataclass(frozen=True)
class Caption:
    """Seconds in the delivered audio. Who says what is known only when the model's marks match the turns."""

    start: float
    end: float
    speaker: str | None
    text: str | None


class Recording:
    def __init__(self, options: Options, audio: StreamBuffer | Spool) -> None:
        self.samples = 0
        self.captions: list[Caption] = []
        self.spans: list[tuple[float, float]] = []  # When each job starts and ends in the delivered audio.
        self._audio, self._limit = audio, _sample_limit(options.max_seconds)
        self._rate = SAMPLE_RATE * options.speed  # Samples in a second of the delivered audio.

    @property
    def samples_left(self) -> int:
        return self._limit - self.samples

    @property
    def frames_left(self) -> int:
        return self.samples_left // FRAME_SAMPLES

    def add_silence(self, wanted: int) -> int:
        """Returns how many of those samples fit."""
        if samples := min(wanted, self.samples_left):
            self._audio.add_silence(samples * SAMPLE_BYTES)
            self.samples += samples
        return samples

    def add_speech(self, job_id: int, made: int, segments: list[Segment], turns: list[Turn], labels: list[str]) -> int:
        """Add the samples that a finished job has `made`, and return how many fit."""
        # A job that started before the earlier ones had finished may have made more than they left.
        samples = min(made, FRAME_SAMPLES * self.frames_left)
        self._audio.join(job_id, samples * SAMPLE_BYTES)
        rate, offset = self._rate, self.samples
        self.spans.append((offset / rate, (offset + samples) / rate))
        for segment in segments:
            if segment.start < samples:
                turn = turns[segment.turn] if segment.turn is not None and segment.end <= samples else None
                times = (offset + segment.start) / rate, (offset + min(segment.end, samples)) / rate
                speaker, text = (labels[turn.speaker], as_written(turn)) if turn else (None, None)
                self.captions.append(Caption(*times, speaker, text))
        self.samples += samples
        return samples


def _sample_limit(max_seconds: float | None) -> int:
    # The nudge keeps 7.5 * (n / 7.5) from rounding down to n - 1.
    return FRAME_SAMPLES * math.floor((max_seconds or MAX_SECONDS) * SAMPLE_RATE / FRAME_SAMPLES + 1e-9)
