"""A step's work on the device: one upload, then a graph or the plain function, then one download."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workerpool.model.attention import Paged

Array = NDArray[Any]
Item = TypeVar("Item")
Replay = Callable[[], Tensor]
# Records a call, and gives back a function that repeats it on the same addresses.
Capture = Callable[[Callable[[], Tensor]], Replay]

ALIGNMENT = 16  # Bytes, of each array in an upload.


class Shape(NamedTuple):
    """All that decides the sizes of a step's tensors and the kernels that it runs."""

    rows: int  # Sequences that make a frame.
    tokens: int
    width: int  # Blocks in a table.
    steps: int  # Of diffusion.


class Program(Generic[Item]):
    """`inputs(items, shape)` lays the items out in arrays on the host, padded to the shape.

    `function(shape, attention, *those on the device)` does the work. Given a `Paged` attention it never waits for the
    host, and none of its sizes depends on its data. Padding touches only the scratch slot and the scratch block.
    """

    def __init__(
        self,
        inputs: Callable[[list[Item], Shape], Sequence[Array]],
        function: Callable[..., Tensor],
        device: torch.device,
    ) -> None:
        self._inputs, self._function, self._device = inputs, function, device
        self.graphs: dict[Shape, tuple[Tensor, Replay]] = {}  # Each with the buffer that it reads. The smallest first.

    def run(self, items: list[Item], needed: Shape, attention: Paged | None) -> Tensor:
        """By the smallest graph that is large enough, or else directly. The result lasts until any graph next runs."""
        shape = next((shape for shape in self.graphs if all(map(int.__ge__, shape, needed))), None)
        if shape is None:
            return self.run_directly(items, needed, attention)
        buffer, replay = self.graphs[shape]
        buffer.copy_(self._pack(self._inputs(items, shape)), non_blocking=True)
        return replay()

    def run_directly(self, items: list[Item], shape: Shape, attention: Paged | None) -> Tensor:
        packed = self._pack(arrays := self._inputs(items, shape)).to(
            self._device, non_blocking=self._device.type == "cuda"
        )
        return self._function(shape, attention, *_unpack(packed, arrays))

    def capture(self, shape: Shape, attention: Paged, capture: Capture) -> None:
        buffer = self._pack(padding := self._inputs([], shape)).to(self._device)
        self.graphs[shape] = buffer, capture(lambda: self._function(shape, attention, *_unpack(buffer, padding)))
        self.graphs = dict(sorted(self.graphs.items()))

    def _pack(self, arrays: Sequence[Array]) -> Tensor:
        """In pinned memory for CUDA, from which a copy does not wait for the device."""
        packed = torch.empty(sum(map(_padded_bytes, arrays)), dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        host, offset = packed.numpy(), 0
        for array in arrays:
            host[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
            offset += _padded_bytes(array)
        return packed


class Download:
    """A result on its way to the host."""

    def __init__(self, result: Tensor) -> None:
        self._arrived = torch.cuda.Event() if result.is_cuda else None
        self._host = result.to("cpu", non_blocking=result.is_cuda, copy=True)
        if self._arrived:
            self._arrived.record()

    def wait(self) -> Array:
        if self._arrived:
            self._arrived.synchronize()
        return self._host.numpy()


def _unpack(packed: Tensor, arrays: Sequence[Array]) -> list[Tensor]:
    parts = zip(packed.split(list(map(_padded_bytes, arrays))), arrays, strict=True)
    return [part[: array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape) for part, array in parts]


def _padded_bytes(array: Array) -> int:
    return math.ceil(array.nbytes / ALIGNMENT) * ALIGNMENT
