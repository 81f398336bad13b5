"""Turns a checkpoint's tensors into modules on a device, one at a time, so that no second copy is ever held."""

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from workerpool.model import kernels, panels
from workerpool.model.checkpoint import Checkpoint
from workerpool.model.linear import Linear, OneDnnLinear, PanelLinear, cpu_has_bfloat16, int8_scale, to_integers

SHARE_FROM_BYTES = 2**16  # Smaller tensors are not worth a file.
SCALES = {torch.int8: int8_scale, torch.int16: panels.int16_scale}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype  # Of the matrix products and the KV.
    int8: bool = False  # The language model's weights.
    shared_folder: Path | None = None  # Where the workers of one CPU host keep converted weights, to map them.
    fixed_point: bool = False  # The panel kernel multiplies in 16-bit integers, in place of bfloat16.

    @property
    def prepacks(self) -> bool:
        return (
            self.device.type == "cpu" and self.dtype == torch.bfloat16 and not self.shared_folder and cpu_has_bfloat16()
        )

    @property
    def is_exact(self) -> bool:
        """Whether no product rounds its inputs to less than float32."""
        return self.dtype == torch.float32 and not (self.fixed_point or self.int8)

    @property
    def uses_panels(self) -> bool:
        return self.device.type == "cpu" and self.dtype in panels.WEIGHT_TYPES and kernels.available()

    def stored_type(self, saved: torch.dtype) -> torch.dtype:
        """The panel kernel widens bfloat16 as it reads, which is exact, so float32 need not take more memory."""
        if self.fixed_point:
            return torch.int16
        return saved if saved == torch.bfloat16 and self.uses_panels else self.dtype


class Weights:
    """Modules ask it for tensors by their names in Microsoft's layout, less the leading `model.`."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, on_progress: Callable[[float], None] = lambda _: None
    ) -> None:
        self.checkpoint, self.placement = checkpoint, placement
        self._on_progress = on_progress
        self._taken = 0
        self._serial = itertools.count()

    def take(self, name: str, *shape: int) -> Tensor:
        """As saved, on the CPU."""
        self._taken += math.prod(shape)
        self._on_progress(min(1.0, self._taken / self.checkpoint.parameters))
        return self.checkpoint.take(name, shape)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.take(name, *shape).to(self.placement.device, torch.float32, copy=True)

    def table(self, table: Tensor) -> Tensor:
        """A table that is only looked up. On a CPU it stays mapped, so rows that are never used take no memory."""
        return self._keep(lambda: table, tuple(table.shape), table.dtype)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False, int8: bool = False) -> nn.Module:
        return self.fused({name: outputs}, inputs, bias=bias, int8=int8)

    def fused(self, outputs: dict[str, int], inputs: int, *, bias: bool = False, int8: bool = False) -> nn.Module:
        """Several layers that read one input, as one product."""
        parts = [self.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = torch.cat([self.floats(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        return self.product(parts[0] if len(parts) == 1 else torch.cat(parts), biases, int8=int8)

    def product(self, weight: Tensor, bias: Tensor | None, *, int8: bool = False) -> nn.Module:
        """A module for x @ weight.T + bias. `int8` says that the weight may be quantised."""
        placement, (outputs, inputs) = self.placement, weight.shape
        bias = torch.zeros(outputs, device=placement.device) if bias is None else bias
        dtype = torch.int8 if int8 and placement.int8 else placement.stored_type(weight.dtype)
        if inputs % 2 and not dtype.is_floating_point:  # Integers are multiplied in pairs.
            dtype = placement.dtype
        scale = SCALES[dtype](weight) if dtype in SCALES else None

        def converted() -> Tensor:
            return weight.to(dtype) if scale is None else to_integers(weight, scale, dtype)

        if placement.prepacks and scale is None:
            return OneDnnLinear(converted(), bias)
        if placement.uses_panels:
            packed = self._keep(lambda: panels.pack(converted()), panels.packed_shape(outputs, inputs), dtype)
            return PanelLinear(packed, scale, bias)
        kept = self._keep(lambda: converted().contiguous(), (outputs, inputs), dtype)
        return Linear(kept, None if scale is None else scale.to(placement.device), bias, placement.dtype)

    def _keep(self, make: Callable[[], Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        folder, size = self.placement.shared_folder, math.prod(shape) * dtype.itemsize
        if folder is None or size < SHARE_FROM_BYTES:
            return make().to(self.placement.device)
        path = folder / f"{next(self._serial):04}-{'x'.join(map(str, shape))}.{str(dtype).removeprefix('torch.')}"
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
