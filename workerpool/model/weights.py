"""Turns a checkpoint's tensors into modules on a device, one at a time, so that no second copy is ever held."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from workerpool.model.checkpoint import Checkpoint
from workerpool.model.formats import Format, Linear
from workerpool.model.placement import Placement

SHARE_FROM_BYTES = 2**16  # Smaller tensors are not worth a file.


class Weights:
    """Modules ask it for tensors by their names in Microsoft's layout, less the leading `model.`."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, on_progress: Callable[[float], None] = lambda _: None
    ) -> None:
        self.checkpoint, self.placement = checkpoint, placement
        self._on_progress = on_progress
        self._taken = 0

    def take(self, name: str, *shape: int) -> Tensor:
        """As saved, on the CPU."""
        self._taken += math.prod(shape)
        self._on_progress(min(1.0, self._taken / self.checkpoint.parameters))
        return self.checkpoint.take(name, shape)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.take(name, *shape).to(self.placement.device, torch.float32, copy=True)

    def table(self, name: str, *shape: int) -> Tensor:
        """A table that is only looked up. On a CPU it stays mapped, so rows that are never used take no memory."""
        table = self.take(name, *shape)
        return self._store(name, lambda: table, shape, table.dtype)

    def linear(
        self, name: str, outputs: int, inputs: int, *, bias: bool = False, format: Format | None = None
    ) -> Linear:
        return self.fused({name: outputs}, inputs, bias=bias, format=format)

    def fused(
        self, outputs: dict[str, int], inputs: int, *, bias: bool = False, format: Format | None = None
    ) -> Linear:
        """Several layers that read one input, as one product. It goes by the first one's name."""
        parts = [self.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = torch.cat([self.floats(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        return self.product(next(iter(outputs)), parts[0] if len(parts) == 1 else torch.cat(parts), biases, format)

    def product(self, name: str, weight: Tensor, bias: Tensor | None, format: Format | None = None) -> Linear:
        """A module for x @ weight.T + bias."""
        device, (outputs, inputs) = self.placement.device, weight.shape
        chosen = (format or self.placement.format).suited_to(weight.dtype, inputs)
        scale, shape = chosen.scale(weight), chosen.packed_shape(outputs, inputs)
        packed = self._store(f"{name}.{chosen.name}", lambda: chosen.pack(weight, scale), shape, chosen.stored)
        bias = torch.zeros(outputs, device=device) if bias is None else bias
        return Linear(chosen, packed, None if scale is None else scale.to(device), bias)

    def _store(self, key: str, make: Callable[[], Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """On the device, or else in a file that the host's workers all map."""
        folder, size = self.placement.shared_folder, math.prod(shape) * dtype.itemsize
        if folder is None or size < SHARE_FROM_BYTES:
            return make().to(self.placement.device)
        path = folder / f"{key}.{'x'.join(map(str, shape))}"
        if not path.exists() or path.stat().st_size != size:
            _write_whole(path, make())
        return torch.from_file(str(path), shared=False, size=math.prod(shape), dtype=dtype).view(shape)


def _write_whole(path: Path, tensor: Tensor) -> None:
    """The caller holds the folder's lock. After a crash or a power cut, the file is whole or absent."""
    partial = path.with_name("partial")
    with partial.open("wb") as file:
        file.write(tensor.view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
