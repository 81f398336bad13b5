"""A job's progress: through its generations, and within one, the loop that control tokens drive."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from workerpool.engine.generations import Generation, control_cap
from workerpool.engine.prefixes import Prefix
from workerpool.engine.scheduler import Task
from workerpool.engine.step import Row
from workerpool.messages import Job, Segment
from workerpool.model.attention import Span
from workerpool.model.tokenizer import Control


class Speech:
    """One generation. Its places in the KV hold the positive branch, then the negative one."""

    def __init__(self, generation: Generation, frame_cap: int, latent: int) -> None:
        self.generation, self.frame_cap = generation, frame_cap
        self.prefix: Prefix | None = None  # Until it is copied in.
        self.positive = self.negative = 0  # The length of each branch.
        self.frames = self.controls = 0
        self.marks = [0]  # Frames made at each speech_end.
        self._positive_places = generation.prompt_length + frame_cap + control_cap(generation.turns) + 1
        self._random = torch.Generator("cpu").manual_seed(generation.seed)
        self._noise = torch.randn(latent, generator=self._random)

    @property
    def places(self) -> int:
        return self._positive_places + self.frame_cap + 1

    @property
    def unread(self) -> int:
        if self.prefix:
            return self.prefix.unread + len(self.generation.text)
        return self.generation.prompt_length - min(self.positive, self.generation.prompt_length)

    @property
    def at_cap(self) -> bool:
        return self.frames >= self.frame_cap or self.controls >= control_cap(self.generation.turns)

    def row(self, job: Job, slot: int, start: int) -> Row:
        branches = Span(start, self.positive), Span(start + self._positive_places, self.negative)
        return Row(slot, *branches, job.cfg_scale, job.steps, self._noise)

    def follow(self, control: Control) -> None:
        self.positive += 1
        if control == Control.FRAME:
            self.frames, self.negative = self.frames + 1, self.negative + 1
            self._noise = torch.randn(len(self._noise), generator=self._random)
            return
        self.controls += 1
        if control == Control.SPEECH_START:
            self.negative = 0
        elif control == Control.SPEECH_END:
            self.mark()

    def mark(self) -> None:
        if self.frames > self.marks[-1]:
            self.marks.append(self.frames)


@dataclass(eq=False)
class Run:
    """A job keeps one slot for life. At any time it has a generation under way, or silence to send, or neither."""

    job: Job
    slot: int
    parts: Iterator[Generation | int]
    task: Task  # Carries the listener's state from one generation to the next.
    speech: Speech | None = None
    silence: int = 0
    samples: int = 0
    segments: list[Segment] = field(default_factory=list)
    admitted: bool = False
    prefilled: bool = False
