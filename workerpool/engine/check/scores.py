"""How close a result is to float32's, and how close each arithmetic must come."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workerpool.model.formats import Format, KernelFormat, Linear, TorchFormat
from workerpool.model.kernels.matrix import Panels

BEST_DB = 150.0  # For equal results. float32 itself resolves about 140.


class Least(NamedTuple):
    """In dB. A whole part amplifies rounding by as much as its weights make it, so its bound is the looser."""

    part: float
    operation: float


LEAST = {
    "float32": Least(70, 90),
    "int16": Least(40, 55),
    "float16": Least(32, 55),
    "bfloat16": Least(20, 40),
    "int8": Least(16, 28),
    "w8a8": Least(14, 28),
}
_PANELS = {
    Panels.FLOAT32: "float32",
    Panels.BFLOAT16: "float32",  # Only weights that were saved so are stored so, and they are widened exactly.
    Panels.BFLOAT16_FOR_AMX: "bfloat16",
    Panels.INT16: "int16",
    Panels.INT8: "int8",
    Panels.ROTATED_INT8: "w8a8",
}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def arithmetic(format: Format) -> str:
    """Its key in LEAST."""
    if isinstance(format, KernelFormat):
        return _PANELS[format.panels]
    assert isinstance(format, TorchFormat)
    return name_of(format.computed if format.stored.is_floating_point else format.stored)


def least_for(part: nn.Module, *others: str) -> float:
    """By the coarsest of its products' arithmetics and these others."""
    used = [arithmetic(module.format) for module in part.modules() if isinstance(module, Linear)]
    return min(LEAST[name].part for name in (*used, *others))


def worst_db(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Of the worst row in any pair of a result and what it should be, since a fault may spoil only one request."""
    scores = []
    for got, wanted in pairs:
        got, wanted = (each.cpu().double().reshape(len(each), -1) for each in (got, wanted))
        sizes = wanted.norm(dim=1)
        # Rounding follows the size of a row's terms, which may nearly cancel.
        scores.append(decibels(sizes.clamp(min=sizes.median() / 4), (got - wanted).norm(dim=1)))
    return min(scores)


def decibels(signal: Tensor, error: Tensor) -> float:
    """The lowest, from 0 to BEST_DB. What is not a number scores 0."""
    ratios = torch.where(error == 0, torch.inf, signal / error)
    return float((20 * ratios.log10()).nan_to_num(nan=0).clamp(0, BEST_DB).min())
