"""Weights in the CPU kernels' form, which several processes can map, and the operators that multiply by them."""

import functools
import zlib
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from workerpool.model import kernels

WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.int16, torch.int8)
GROUP, LENGTH = 256, 32767  # As in kernels/product.h.
ROWS_AT_A_TIME = 128  # Of weights to convert: few enough that their float32 form stays in the processor's cache.


def fixed_point_pays() -> bool:
    """Whether this processor multiplies 16-bit integers faster than floats."""
    return kernels.target() in kernels.TARGETS and kernels.available()


def int16_scale(weight: Tensor) -> Tensor:
    """One step size for each output, such that none of its groups of weights is longer than LENGTH steps."""
    padding = (0, -weight.shape[1] % GROUP)
    groups = (functional.pad(rows.float(), padding).unflatten(1, (-1, GROUP)) for rows in weight.split(ROWS_AT_A_TIME))
    return torch.cat([each.norm(dim=2).amax(1) for each in groups]).clamp(min=1e-30) / LENGTH


@functools.cache
def layout() -> str:
    """Changes with this file, which decides how weights are packed."""
    return f"{zlib.crc32(Path(__file__).read_bytes()):08x}"


def packed_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    width: int = kernels.library().panel_width()
    return -(-outputs // width), inputs, width


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs] -> [panels, inputs, width], padded with zero outputs. Integers need even `inputs`."""
    panels, inputs, width = packed_shape(*weight.shape)
    if missing := panels * width - len(weight):
        weight = functional.pad(weight, (0, 0, 0, missing))
    if not weight.is_floating_point():  # Neighbouring inputs stay together, so they move as one word.
        pairs = weight.contiguous().view(torch.int32 if weight.dtype == torch.int16 else torch.int16)
        return pairs.view(panels, width, -1).mT.flatten().view(weight.dtype).view(panels, inputs, width)
    if weight.dtype == torch.bfloat16:  # Columns i and i + width / 2 share a word.
        return weight.reshape(panels, 2, width // 2, inputs).permute(0, 3, 2, 1).contiguous().flatten(2)
    return weight.reshape(panels, width, inputs).transpose(1, 2).contiguous()


def _product(x: Tensor, packed: Tensor, affine: Tensor) -> Tensor:
    x, y = _readable(x, packed), _result(x, affine)
    kernels.library().product(*_source(x), *_layer(packed, affine), y.data_ptr(), torch.get_num_threads())
    return y


def _feed_forward(x: Tensor, up: Tensor, up_affine: Tensor, down: Tensor, affine: Tensor, gated: bool) -> Tensor:
    assert up_affine.shape[1] >= (1 + gated) * down.shape[1]
    x, y = _readable(x, up), _result(x, affine)
    layers = *_layer(up, up_affine), *_layer(down, affine)
    kernels.library().feed_forward(*_source(x), *layers, gated, y.data_ptr(), torch.get_num_threads())
    return y


def codec_block(
    x: Tensor, history: Tensor, vectors: Tensor, eps: float, up: tuple[Tensor, Tensor], down: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """`vectors` are as kernels/codec.cpp orders them, and each layer is its packed weights and its affine."""
    x, history = x.contiguous(), history.contiguous()
    assert x.dtype == history.dtype == torch.float32 and history.shape == (len(x), 6, x.shape[2])
    y, following = torch.empty_like(x), torch.empty_like(history)
    addresses = (tensor.data_ptr() for tensor in (x, history, vectors, y, following))
    kernels.library().codec_block(*addresses, *_layer(*up), *_layer(*down), *x.shape[:2], eps, torch.get_num_threads())
    return y, following


def _readable(x: Tensor, packed: Tensor) -> Tensor:
    """A convolution's windows [rows, time, inputs] are read in place, with no copy."""
    assert x.dtype == torch.float32
    assert x.shape[-1] == packed.shape[1]
    return x if x.dim() == 3 and x.stride(2) == 1 else x.contiguous()


def _source(x: Tensor) -> tuple[int, ...]:
    """Its address, its rows, the steps of a sequence, and the strides of a sequence and a step."""
    shape = x.shape
    steps = (shape[1], *x.stride()[:2]) if len(shape) == 3 else (1, shape[-1], 0)
    return x.data_ptr(), x.numel() // shape[-1], *steps


def _layer(packed: Tensor, affine: Tensor) -> tuple[int, ...]:
    panels, depth, width = packed.shape
    return packed.data_ptr(), affine.data_ptr(), panels * width, depth, WEIGHT_TYPES.index(packed.dtype)


def _result(x: Tensor, affine: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], affine.shape[1]))


# As operators, they can sit inside a compiled region. An `affine` is [2, padded outputs]: the scale and the bias.
_OPERATORS = torch.library.Library("workerpool", "FRAGMENT")
_OPERATORS.define("panel_product(Tensor x, Tensor packed, Tensor affine) -> Tensor")
_OPERATORS.impl("panel_product", _product, "CPU")
_OPERATORS.impl("panel_product", lambda x, packed, affine: _result(x, affine), "Meta")
_OPERATORS.define(
    "panel_feed_forward(Tensor x, Tensor up, Tensor up_affine, Tensor down, Tensor affine, bool gated) -> Tensor"
)
_OPERATORS.impl("panel_feed_forward", _feed_forward, "CPU")
_OPERATORS.impl("panel_feed_forward", lambda x, up, up_affine, down, affine, gated: _result(x, affine), "Meta")
