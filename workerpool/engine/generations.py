"""Cuts a job into generations that fit the context, with the silences between them."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from workerpool.errors import InvalidRequest
from workerpool.messages import Job, Turn, Voice
from workerpool.model import prompt
from workerpool.model.tokenizer import Tokenizer
from workerpool.units import FRAME_SAMPLES, SAMPLE_RATE

SPARE_FRAMES = 75  # Ten seconds.


@dataclass(frozen=True)
class Generation:
    voices: list[Voice]  # Only those that speak.
    prefix: list[int]
    text: list[int]  # The rest of the prompt, less its last token.
    first_turn: int
    turns: int
    guard: int  # Frames that its text could need.
    seed: int

    @property
    def prompt_length(self) -> int:
        return len(self.prefix) + len(self.text)


@dataclass(frozen=True)
class Room:
    """What one generation may take."""

    context: int
    places: int  # Of KV, for both branches.

    def frames(self, prompt_length: int, turns: int) -> int:
        """The most frames that fit after a prompt."""
        taken = prompt_length + control_cap(turns) + 1
        return min(self.context - taken, (self.places - taken - 1) // 2)


def control_cap(turns: int) -> int:
    """A turn normally takes one speech_start and one speech_end, but the model may pause within it."""
    return 16 * turns + 64


def voice_frames(voice: Voice) -> int:
    return -(-len(voice.samples) // (4 * FRAME_SAMPLES))


def generations(job: Job, tokenizer: Tokenizer, room: Room) -> Iterator[Generation | int]:
    """Each generation, or samples of silence. It is lazy, so a book is tokenised a chapter at a time."""
    made = spoken = 0
    for passage in job.passages:
        position = 0
        while position < len(passage.turns):
            once = replace(tokenizer, encode=functools.cache(tokenizer.encode))  # Running streams wait for this.
            turns = passage.turns[position : position + _fitting(job, passage.turns[position:], once, room)]
            yield _generation(job, turns, once, first_turn=spoken, index=made)
            position, spoken, made = position + len(turns), spoken + len(turns), made + 1
        if silence := round(passage.pause * SAMPLE_RATE):
            yield silence


def _fitting(job: Job, turns: list[Turn], tokenizer: Tokenizer, room: Room) -> int:
    """How many of the turns fit in one generation, with their length cap."""
    speakers: set[int] = set()
    text, frames, prefix = len(prompt.closing_ids(tokenizer)), SPARE_FRAMES, 0
    for count, turn in enumerate(turns):
        if turn.speaker not in speakers:
            speakers.add(turn.speaker)
            prefix = len(prompt.prefix_ids(tokenizer, [voice_frames(job.voices[each]) for each in sorted(speakers)]))
        # Renumbering can change a label's tokens, by no more than the token allowed here.
        text += len(prompt.turn_ids(tokenizer, turn.speaker, turn.text)) + 1
        frames += turn.frame_cap
        fits = room.frames(prefix + text, count + 1)
        if frames <= fits:
            continue
        if count or (job.max_samples is not None and job.max_samples <= fits * FRAME_SAMPLES):
            return max(count, 1)
        raise InvalidRequest(
            f"A turn needs {prefix + text:,} positions for its prompt and up to {frames:,} for its audio, but the "
            f"context holds {room.context:,} and the worker's memory {room.places:,} (audio counts twice). "
            "Split the turn, or raise --memory_per_worker."
        )
    return len(turns)


def _generation(job: Job, turns: list[Turn], tokenizer: Tokenizer, first_turn: int, index: int) -> Generation:
    speakers = sorted({turn.speaker for turn in turns})
    voices = [job.voices[speaker] for speaker in speakers]
    text = [token for turn in turns for token in prompt.turn_ids(tokenizer, speakers.index(turn.speaker), turn.text)]
    derived = int.from_bytes(hashlib.sha256(f"{job.seed}/{index}".encode()).digest()[:4])
    return Generation(
        voices=voices,
        prefix=prompt.prefix_ids(tokenizer, [voice_frames(voice) for voice in voices]),
        text=text + prompt.closing_ids(tokenizer),
        first_turn=first_turn,
        turns=len(turns),
        guard=SPARE_FRAMES + sum(turn.frame_cap for turn in turns),
        seed=derived if index else job.seed,
    )
