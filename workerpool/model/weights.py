"""Turns a checkpoint's tensors into modules on a device, one at a time, so that no second copy is ever held."""

import copy
import dataclasses
import logging
import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from workerpool.model.checkpoint import Checkpoint
from workerpool.model.converted import Converted
from workerpool.model.formats import Format, Linear
from workerpool.model.placement import Placement

log = logging.getLogger("workerpool")

KEPT_FROM_BYTES = 2**16  # Smaller tensors are not worth a file.
LEAST_DB = 25  # Of a quantised part, against its unquantised form.
Part = TypeVar("Part", bound=nn.Module)


class Weights:
    """Modules ask it for tensors by their names in Microsoft's layout, less the leading `model.`."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, on_progress: Callable[[float], None] = lambda _: None
    ) -> None:
        self.checkpoint, self.placement = checkpoint, placement
        self._on_progress = on_progress
        self._taken: dict[str, int] = {}
        self._format = placement.format
        # A lone worker converts to 16 bits about as fast as it would read them.
        self._converted = placement.converted if placement.is_shared else None

    def of(self, checkpoint: Checkpoint) -> "Weights":
        """Another checkpoint's weights, in the same formats. They skip the cache, which holds this checkpoint's."""
        return type(self)(checkpoint, dataclasses.replace(self.placement, converted=None))

    def take(self, name: str, *shape: int) -> Tensor:
        """As saved, on the CPU. Its pages are read only if it is used."""
        self._taken[name] = math.prod(shape)
        self._on_progress(min(1.0, sum(self._taken.values()) / self.checkpoint.parameters))
        return self.checkpoint.take(name, shape)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.take(name, *shape).to(self.placement.device, torch.float32, copy=True)

    def table(self, name: str, *shape: int) -> Tensor:
        """A table that is only looked up. On a CPU it stays mapped, so rows that are never used take no memory."""
        table = self.take(name, *shape)
        return self._store(name, table.nbytes, lambda: table.flatten().view(torch.uint8)).view(table.dtype).view(shape)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        return self.fused({name: outputs}, inputs, bias=bias)

    def fused(self, outputs: dict[str, int], inputs: int, *, bias: bool = False) -> Linear:
        """Several layers that read one input, as one product. It goes by the first one's name."""
        parts = [self.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        if bias:
            biases = torch.cat([self.floats(f"{name}.bias", size) for name, size in outputs.items()])
        else:
            biases = torch.zeros(sum(outputs.values()), device=self.placement.device)
        return self.product(next(iter(outputs)), parts, lambda: torch.cat(parts) if parts[1:] else parts[0], biases)

    def product(self, name: str, saved: list[Tensor], weight: Callable[[], Tensor], bias: Tensor) -> Linear:
        """A module for x @ weight().T + bias. `weight` rearranges the `saved` tensors, unless the cache has them."""
        inputs = sum(tensor.numel() for tensor in saved) // len(bias)
        format = self._format.suited_to(saved[0].dtype, len(bias), inputs)
        size = format.packed_bytes(len(bias), inputs)
        return format.linear(self._store(f"{name}.{format.name}", size, lambda: format.pack(weight())), bias, inputs)

    def part(
        self,
        name: str,
        build: Callable[["Weights"], Part],
        probe: Callable[[Part], Tensor],
        *,
        takes_int8: bool = False,
    ) -> Part:
        """A part that `--quantize` may narrow. With w8a8 that happens only if `probe` then gives much the same."""
        quantised, converted = self.placement.quantised, self.placement.converted
        if not self.placement.quantises_all_parts:
            return build(self._using(quantised, self._converted) if quantised and takes_int8 else self)
        assert quantised
        record, narrow = f"{name.replace(' ', '_')}.db", None
        if (db := converted.number(record) if converted else None) is None:
            wanted = probe(build(self._using(self._format, None)))
            db = _decibels(wanted, probe(narrow := build(self._using(quantised, converted))))
            if converted:
                converted.keep_number(record, db)
        if db >= LEAST_DB:
            log.info("The %s runs in 8 bits, %.0f dB from its unquantised form", name, db)
            return narrow or build(self._using(quantised, converted))
        log.warning("The %s is left unquantised: in 8 bits it scores %.0f dB, and needs %d", name, db, LEAST_DB)
        del narrow
        return build(self)

    def _using(self, format: Format, converted: Converted | None) -> "Weights":
        other = copy.copy(self)
        other._format, other._converted = format, converted
        return other

    def _store(self, name: str, size: int, make: Callable[[], Tensor]) -> Tensor:
        if self._converted is None or size < KEPT_FROM_BYTES:
            return make().to(self.placement.device)
        return self._converted.tensor(name, size, make)


def _decibels(wanted: Tensor, got: Tensor) -> float:
    """Of the signal over the difference, in the mean over rows, so that one loud row does not hide the others."""
    wanted, got = (each.flatten(1).double() for each in (wanted, got))
    return float((20 * (wanted.norm(dim=1) / (got - wanted).norm(dim=1).clamp(min=1e-30)).log10()).mean())
