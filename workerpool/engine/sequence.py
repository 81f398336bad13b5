"""All that a worker knows of one job. Each family subclasses it with the rules of its own loop."""

import abc
import enum
import unicodedata
from collections.abc import Hashable
from typing import IO, Any, Literal, NamedTuple

import torch

from workerpool.engine.kv_cache import Allocation, Lengths
from workerpool.messages import USUAL_FRAMES_PER_BYTE, Job, Segment
from workerpool.model.attention import Span

POSITIVE, NEGATIVE = 0, 1  # The branches that every family has.


def is_too_short(text: str, frames: int, *, marks_missing: bool) -> bool:
    """True at over four letters a frame, which nobody can say; or over three, if a turn lacks its end mark."""
    letters = filter(str.isalpha, unicodedata.normalize("NFC", text))
    count = sum(3 if unicodedata.east_asian_width(letter) == "W" else 1 for letter in letters)  # Wide ones are CJK.
    return frames * (3 if marks_missing else 4) < count


class State(enum.Enum):
    """A sequence is in the first of these that applies."""

    FINISHED = "the model has ended it, or it is at its length limit"
    PAUSED = "its reader is far behind"
    WAITING_FOR_TEXT = "its next frame needs text that has not arrived"
    WAITING = "it has no blocks: it is new, or was swapped out"
    PREFILL = "part of its prompt is not in the KV yet"
    DECODE = "it can make a frame"


class Limits(NamedTuple):
    context: int  # Positions in the positive branch.
    capacity: int  # Positions in all branches together.

    def hold(self, lengths: Lengths) -> bool:
        return lengths[POSITIVE] <= self.context and sum(lengths) <= self.capacity


class Sequence(abc.ABC):
    def __init__(self, job: Job, limits: Limits, tokens: list[int], prefix_lengths: Lengths, latent: int) -> None:
        self.job, self.limits, self.tokens = job, limits, tokens  # The tokens are those after the prefix.
        # Voices of equal length have equal tokens, so a prefix is known by their content, and by the adapter.
        self.prefix_key: Hashable = (job.lora or None, *(voice.digest for voice in job.voices)) if job.voices else None
        self.adapter = 0  # The number of its adapter in the model, where 0 is none.
        self.prefix_lengths = prefix_lengths
        self.lengths = [0] * len(prefix_lengths)  # What each branch holds so far.
        self.text, self.slot = "".join(turn.text for turn in job.turns), -1
        self.blocks: Allocation | None = None
        self.saved_kv: IO[bytes] | None = None  # While it is swapped out, or on its way from a prefill worker.
        self.max_frames, self.frames = job.max_frames, 0
        self.pending: list[Any] = []  # Frames that are made and not yet sent, in the family's own form.
        self.paused = self.starved = self.stopped = self.reported_admitted = self.reported_prefilled = False
        self.marks_missing = False  # Whether the model has marked the ends of fewer turns than there are.
        self.served_at = 0.0  # When it arrived, or last ran.
        self.underrun_at: float | None = None  # When its listener's buffer runs out. None before its first audio.
        self._random = torch.Generator("cpu").manual_seed(job.seed)
        # A frame draws its start, and with the stochastic solver once more for each step.
        self._noise_shape = 1 + (job.steps if job.solver == "sde" else 0), latent
        self.noises = [torch.randn(self._noise_shape, generator=self._random).numpy()]  # For its next frames.

    @property
    def state(self) -> State:
        if self.ending:
            return State.FINISHED
        if self.paused:
            return State.PAUSED
        if self.needs_text and not self.prefill_left:
            return State.WAITING_FOR_TEXT
        if self.blocks is None:
            return State.WAITING
        return State.PREFILL if self.prefill_left else State.DECODE

    @property
    def is_idle(self) -> bool:
        return self.state in (State.PAUSED, State.WAITING_FOR_TEXT)

    @property
    def ending(self) -> Literal["stop", "length"] | None:
        if self.stopped:
            return "stop"
        return "length" if self.frames >= self.max_frames or not self.limits.hold(self.next_lengths) else None

    @property
    def ended_early(self) -> bool:
        short = self.job.check_ending and is_too_short(self.text, self.frames, marks_missing=self.marks_missing)
        return self.stopped and (short or not self.frames)

    @property
    def prefill_left(self) -> int:
        return max(0, self.prompt_lengths[POSITIVE] - self.lengths[POSITIVE])

    @property
    def expected_lengths(self) -> Lengths:
        """What it is admitted with: enough for an ordinary reading of its text, whatever `max_frames` allows."""
        frames = min(self.job.required_frames, round(USUAL_FRAMES_PER_BYTE * len(self.text.encode())) + 1)
        lengths = tuple(map(max, self.lengths_after(frames), self.next_lengths))
        return lengths if self.limits.hold(lengths) else tuple(map(max, self.prompt_lengths, self.next_lengths))

    def span(self, branch: int, rows: int = 1) -> Span:
        """The next positions of a branch."""
        assert self.blocks
        return Span(self.blocks.tables[branch], self.lengths[branch], rows)

    def add_frame(self, frame: object) -> None:
        self.pending.append(frame)
        self.frames += 1
        self.draw_ahead()
        del self.noises[0]

    def draw_ahead(self) -> None:
        """The noise for the frame after its next, which the host can draw while the device works."""
        if len(self.noises) == 1:
            self.noises.append(torch.randn(self._noise_shape, generator=self._random).numpy())

    @property
    def needs_text(self) -> bool:
        return False

    def append(self, text: str, final: bool) -> None:
        raise NotImplementedError("this model needs all its text at the start")

    @property
    @abc.abstractmethod
    def prompt_lengths(self) -> Lengths:
        """At the end of prefill."""

    @property
    @abc.abstractmethod
    def next_lengths(self) -> Lengths:
        """The most that its next decode step can bring each branch to."""

    @abc.abstractmethod
    def lengths_after(self, frames: int) -> Lengths:
        """For a whole generation of this many frames."""

    @abc.abstractmethod
    def segments(self) -> list[Segment]: ...
