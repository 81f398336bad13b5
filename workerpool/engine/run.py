"""A job's progress: through its generations, and within one, the loop that control tokens drive."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from workerpool.engine.generations import Generation, control_cap
from workerpool.engine.prefixes import Prefix
from workerpool.engine.step import Row
from workerpool.engine.task import Task
from workerpool.messages import Job, Segment
from workerpool.model.attention import Span
from workerpool.model.tokenizer import Control
from workerpool.units import FRAME_SAMPLES


@dataclass(eq=False)
class Run:
    """A job keeps one slot for life."""

    job: Job
    slot: int
    parts: Iterator[Generation | int]
    task: Task  # Carries the listener's state from one generation to the next.
    silence: int = 0  # Samples of a pause that are still to send.
    samples: int = 0
    segments: list[Segment] = field(default_factory=list)
    admitted: bool = False
    prefilled: bool = False


class HalfRead(NamedTuple):
    """A piece of a prompt, on its way through the layers."""

    span: Span
    x: torch.Tensor  # [rows, hidden], the input of
    layer: int


class Speech:
    """One generation of a run. Its places in the KV hold the positive branch, then the negative one."""

    def __init__(self, run: Run, generation: Generation, frame_cap: int, latent: int) -> None:
        self.run, self.generation = run, generation
        # Until it is copied in, it has one of these: its voices' KV, or its whole prompt's from a prefill worker.
        self.prefix: Prefix | None = None
        self.handed: torch.Tensor | None = None
        self.half_read: HalfRead | None = None
        self.positive = self.negative = 0  # The length of each branch.
        self.frames = 0
        self._frame_cap, self._controls = frame_cap, 0
        self._marks = [0]  # Frames made at each speech_end.
        self._positive_places = generation.prompt_length + frame_cap + control_cap(generation.turns) + 1
        self._random = torch.Generator("cpu").manual_seed(generation.seed)
        self._noise = torch.randn(latent, generator=self._random)

    @property
    def start(self) -> int:
        assert self.run.task.start is not None, "it is not admitted"
        return self.run.task.start

    @property
    def places(self) -> int:
        return self._positive_places + self._frame_cap + 1

    @property
    def unread(self) -> int:
        if self.prefix:
            return self.prefix.unread + len(self.generation.text)
        return max(0, self.generation.prompt_length - self.positive)

    @property
    def at_cap(self) -> bool:
        return self.frames >= self._frame_cap or self._controls >= control_cap(self.generation.turns)

    def row(self) -> Row:
        branches = Span(self.start, self.positive), Span(self.start + self._positive_places, self.negative)
        return Row(self.run.slot, *branches, self.run.job.cfg_scale, self.run.job.steps, self._noise)

    def follow(self, control: Control) -> None:
        self.positive += 1
        if control == Control.FRAME:
            self.frames, self.negative = self.frames + 1, self.negative + 1
            self._noise = torch.randn(len(self._noise), generator=self._random)
            return
        self._controls += 1
        if control == Control.SPEECH_START:
            self.negative = 0
        elif control == Control.SPEECH_END:
            self._marks.append(self.frames)

    def segments(self, *, whole: bool) -> list[Segment]:
        """They name their turns only if the model marked exactly one for each."""
        began = self.run.samples - self.frames * FRAME_SAMPLES
        edges = [began + frames * FRAME_SAMPLES for frames in sorted({*self._marks, self.frames})]
        matched = whole and len(edges) - 1 == self.generation.turns
        spans = enumerate(itertools.pairwise(edges), self.generation.first_turn)
        return [Segment(start, end, turn if matched else None) for turn, (start, end) in spans]
