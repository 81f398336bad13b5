"""What the engine needs from a model."""

import abc
import collections
import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from workerpool.engine.kv_cache import KVCache
from workerpool.engine.program import Array, Download, Program, Shape
from workerpool.engine.sequence import Limits, Sequence
from workerpool.engine.slots import Slots
from workerpool.messages import Capabilities, Job
from workerpool.model.attention import Paged, Span
from workerpool.model.longform import LongForm
from workerpool.model.realtime import Realtime
from workerpool.model.solver import schedule_number

S = TypeVar("S", bound=Sequence)


class Piece(NamedTuple):
    """A run of a prompt's tokens, where they go in the KV, and the number of their adapter."""

    ids: list[int]
    span: Span
    adapter: int


class Family(abc.ABC, Generic[S]):
    """A method that runs out of memory leaves its sequences as they were, so that it can be called again on fewer."""

    capabilities: Capabilities
    model: LongForm | Realtime
    tokens_with_frame = 0  # The most text that a sequence takes in one decode step.
    prefill_program: Program[Piece] | None = None

    def __init__(self, regions: list[nn.Module], cache: KVCache, slots: Slots, limits: Limits) -> None:
        """`regions` are the modules that are worth giving to torch.compile."""
        self.regions, self.cache, self.slots, self.limits = regions, cache, slots, limits
        self.frame_program: Program[S] = Program(self._frame_inputs, self._frame, cache.kv.device)
        self.attention: Paged | None = None  # A kernel for decoding, if one has proved itself.
        self.is_async = cache.kv.is_cuda  # Whether the host can go on while the device makes a frame.

    @abc.abstractmethod
    def sequence(self, job: Job, tokens: list[int] | None = None) -> S:
        """Turn a job's text and voices into a prompt. Warm-up gives its own `tokens`, with no voices."""

    @abc.abstractmethod
    def first_input(self, sequence: S) -> Tensor:
        """What its slot holds at the start: [hidden]."""

    @abc.abstractmethod
    def prefill(self, sequences: list[S], tokens: int) -> tuple[list[S], float]:
        """Do about `tokens` tokens' worth of work, in order. Returns the sequences served, and the work done."""

    def parts(self, sequences: list[S]) -> list[list[S]]:
        """The batch, divided so that a long row, or one that no graph holds, does not slow the others."""
        if not (graphs := self.frame_program.graphs):
            return [sequences]
        most_rows = {shape.width: shape.rows for shape in graphs}  # The largest graph comes last.
        widths, steps, groups = sorted(most_rows), next(iter(graphs)).steps, collections.defaultdict(list)
        for sequence in sequences:
            needed = self._width(sequence) if sequence.job.steps <= steps else math.inf
            groups[next((width for width in widths if width >= needed), 0)].append(sequence)
        sized = [(group, most_rows.get(width, len(group))) for width, group in groups.items()]
        return [group[first : first + size] for group, size in sized for first in range(0, len(group), size)]

    def start_frame(self, sequences: list[S]) -> Download:
        """One decode step. It gives a row for each sequence, and perhaps padding after them, to pass to `follow`."""
        steps, width = max(sequence.job.steps for sequence in sequences), max(map(self._width, sequences))
        shape = Shape(len(sequences), self._frame_tokens(sequences), width, steps)
        return Download(self.frame_program.run(sequences, shape, self.attention))

    @abc.abstractmethod
    def follow(self, sequence: S, row: Array) -> None:
        """The sequence may gain a pending frame, or stop. A row is the model's decision and then the frame."""

    def frame(self, sequences: list[S]) -> None:
        for sequence, row in zip(sequences, self.start_frame(sequences).wait(), strict=False):
            self.follow(sequence, row)

    @abc.abstractmethod
    def audio(self, sequences: list[S]) -> list[bytes | None]:
        """The PCM of their pending frames, of which they have equally many. None where it is not a number."""

    def most_pending(self, rows: int) -> int:
        """How many frames are worth gathering before `audio`, in a batch of this size."""
        return 1

    def _width(self, sequence: S) -> int:
        """Enough blocks for its longest branch after one more step."""
        return -(-(max(sequence.lengths) + 1 + self.tokens_with_frame) // self.cache.block_size)

    def _frame_tokens(self, sequences: list[S]) -> int:
        return 0

    @abc.abstractmethod
    def _frame_inputs(self, sequences: list[S], shape: Shape) -> list[Array]:
        """`_batch_inputs`, and then the family's own."""

    @abc.abstractmethod
    def _frame(self, shape: Shape, paged: Paged | None, *inputs: Tensor) -> Tensor:
        """On the device. It changes the slots last, so that running out of memory leaves them as they were."""

    def _batch_inputs(self, sequences: list[S], shape: Shape) -> list[Array]:
        """The fields of a `Batch`."""
        padding = shape.rows - len(sequences)
        noise = np.zeros((shape.rows, 1 + shape.steps, self.model.config.acoustic.latent), np.float32)
        for row, sequence in enumerate(sequences):
            noise[row, : len(sequence.noises[0])] = sequence.noises[0]
        return [
            np.array([each.slot for each in sequences] + [self.slots.scratch] * padding, np.int64),
            noise,
            np.array([each.job.cfg_scale for each in sequences] + [1] * padding, np.float32),
            np.array(
                [schedule_number(each.job.steps, each.job.solver) for each in sequences] + [1] * padding, np.int64
            ),
        ]


class Batch(NamedTuple):
    """What every decode step has on the device, with a row for each sequence."""

    slots: Tensor  # [rows]
    noise: Tensor  # [rows, 1 + steps, latent]: the start, and each step's
    cfg_scale: Tensor  # [rows]
    schedules: Tensor  # [rows]

    def head_inputs(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """`hidden` is [rows, 2 branches, hidden]."""
        return self.noise, hidden, self.cfg_scale.clone(), self.schedules  # Compiled code would specialise on a view.


def to_pcm(samples: Tensor) -> Tensor:
    return (samples * 32768).round().clamp(-32768, 32767).to(torch.int16)
