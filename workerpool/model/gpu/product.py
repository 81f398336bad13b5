"""A product with weights that are narrower than its inputs. They are read as stored, and widened in registers."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workerpool.model import formats
from workerpool.model.gpu import aligned


class Tile(NamedTuple):
    """What one program takes at a time."""

    rows: int
    outputs: int
    inputs: int


def tile_for(rows: int, computed: torch.dtype) -> Tile:
    if computed != torch.float32:
        return Tile(16, 32, 256) if rows <= 16 else Tile(64, 64, 64)
    # float32 gets no tensor cores, so rows of padding would cost as much as real ones.
    return Tile(2, 8, 512) if rows <= 8 else Tile(16, 64, 32) if rows <= 16 else Tile(64, 64, 32)


@torch.library.custom_op("workerpool::narrow_product", mutates_args=())
def multiply(x: Tensor, weight: Tensor, stored: torch.dtype, scale: Tensor, bias: Tensor, most_rows: int) -> Tensor:
    """It gives what `formats.multiply` does, and leaves more than `most_rows` to that.

    `weight` comes as bytes, since Inductor refuses a graph with a bfloat16 input on a card before Ampere.
    """
    weight, rows = weight.view(stored), math.prod(x.shape[:-1])
    if rows > most_rows:  # Decided in here, so that torch.compile sees no branch on the batch size.
        return formats.multiply(x, weight, scale, bias).contiguous()
    (outputs, inputs), tile = weight.shape, tile_for(rows, x.dtype)
    y = bias.new_empty(*x.shape[:-1], outputs)
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)  # Neighbours read the same weights.
    _multiply[grid](aligned(x), weight, scale, bias, y, rows, outputs, inputs, *tile, num_stages=4)
    return y


@multiply.register_fake
def _(x: Tensor, weight: Tensor, stored: torch.dtype, scale: Tensor, bias: Tensor, most_rows: int) -> Tensor:
    return bias.new_empty(*x.shape[:-1], len(bias))


@triton.jit(do_not_specialize=["scale", "bias", "rows", "outputs"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    if ROWS < 16:
        # Each thread keeps its own sums, and they are added up once, at the end.
        sums = tl.zeros([ROWS, OUTPUTS, INPUTS], tl.float32)
        for first in range(0, inputs, INPUTS):
            at = first + tl.arange(0, INPUTS)[None, None, :]
            left = _load(x, row[:, None, None], rows, at, inputs)
            sums += left * _load(weight, output[None, :, None], outputs, at, inputs).to(tl.float32)
        total = tl.sum(sums, 2)
    else:
        total = tl.zeros([ROWS, OUTPUTS], tl.float32)
        for first in range(0, inputs, INPUTS):
            at = first + tl.arange(0, INPUTS)
            left = _load(x, row[:, None], rows, at[None, :], inputs)
            right = _load(weight, output[None, :], outputs, at[:, None], inputs)
            total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    exists = output < outputs
    total = total * tl.load(scale + output, exists)[None, :] + tl.load(bias + output, exists)[None, :]
    tl.store(y + row[:, None] * outputs + output[None, :], total, (row[:, None] < rows) & exists[None, :])


@triton.jit
def _load(matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.load(matrix + row * columns + column, (row < rows) & (column < columns), 0.0)
