"""What the engine needs from a model."""

import abc
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from workerpool.engine.kv_cache import KVCache
from workerpool.engine.sequence import Limits, Sequence
from workerpool.engine.slots import Slots
from workerpool.messages import Capabilities, Job
from workerpool.model.diffusion import DiffusionHead
from workerpool.model.longform import LongForm
from workerpool.model.realtime import Realtime

Piece = Callable[..., tuple[Tensor, ...]]  # A part of a frame.
S = TypeVar("S", bound=Sequence)


class Family(abc.ABC, Generic[S]):
    """A method that runs out of memory leaves its sequences as they were, so that it can be called again on fewer."""

    capabilities: Capabilities
    model: LongForm | Realtime

    def __init__(self, regions: list[nn.Module], cache: KVCache, slots: Slots, limits: Limits) -> None:
        """`regions` are the modules that are worth giving to torch.compile."""
        self.regions, self.cache, self.slots, self.limits = regions, cache, slots, limits

    @abc.abstractmethod
    def sequence(self, job: Job, tokens: list[int] | None = None) -> S:
        """Turn a job's text and voices into a prompt. Warm-up gives its own `tokens`, with no voices."""

    @abc.abstractmethod
    def first_input(self, sequence: S) -> Tensor:
        """What its slot holds at the start: [hidden]."""

    @abc.abstractmethod
    def prefill(self, sequences: list[S], tokens: int) -> tuple[list[S], float]:
        """Do about `tokens` tokens' worth of work, in order. Returns the sequences served, and the work done."""

    @abc.abstractmethod
    def frame(self, sequences: list[S]) -> None:
        """One decode step. Each sequence may gain a pending frame, or stop."""

    @abc.abstractmethod
    def audio(self, sequences: list[S]) -> list[bytes | None]:
        """The PCM of their pending frames, of which they have equally many. None where it is not a number."""

    def most_pending(self, rows: int) -> int:
        """How many frames are worth gathering before `audio`, in a batch of this size."""
        return 1


class Batch(NamedTuple):
    """A decode step's inputs on the device, with a row for each sequence."""

    slots: Tensor  # [rows]
    noise: Tensor  # [rows, latent]
    cfg_scale: Tensor  # [rows]
    steps: Tensor  # [rows]
    most_steps: int

    @classmethod
    def of(cls, sequences: list[S], slots: Slots, padding: int = 0) -> "Batch":
        rows, device = sequences + sequences[:1] * padding, slots.inputs.device
        return cls(
            torch.tensor([each.slot for each in sequences] + [slots.scratch] * padding, device=device),
            torch.stack([each.noise for each in rows]).to(device),
            torch.tensor([each.job.cfg_scale for each in rows], dtype=torch.float32, device=device),
            torch.tensor([each.job.steps for each in rows], device=device),
            max(each.job.steps for each in rows),
        )

    def denoise(self, head: DiffusionHead, hidden: Tensor, solver: Piece) -> Tensor:
        """[rows, 2 branches, hidden] -> [rows, latent]"""
        latent: Tensor = head(self.noise, hidden, self.cfg_scale, self.steps, self.most_steps, solver)
        return latent


def to_pcm(samples: Tensor) -> Tensor:
    return (samples * 32768).round().clamp(-32768, 32767).to(torch.int16)
