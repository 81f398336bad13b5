"""The second half of a narrow codec block in one kernel: norm, both products, GELU and residual.

A narrow block has thousands of steps a row, so its time goes on moving activations. Here the widened ones, which are
four times the input, never leave the registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workerpool.model.gpu import aligned

WIDTHS = (32, 64, 128, 256)  # A program holds whole steps, and `tl.dot` wants a power of two.
STEPS = 64  # That one program takes.


@torch.library.custom_op("workerpool::codec_feed_forward", mutates_args=())
def feed_forward(
    x: Tensor, gain: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor, gamma: Tensor, eps: float
) -> Tensor:
    """It gives what `Block.feed_forward` does. The products are in the weights' type, which has 16 bits."""
    (inner, width), y = up.shape, x.new_empty(x.shape)
    steps = x.numel() // width
    _feed_forward[(triton.cdiv(steps, STEPS),)](
        *(aligned(x), gain, up, up_bias, down, down_bias, gamma, y, steps, eps),
        WIDTH=width,
        ALL_INNER=inner,
        STEPS=STEPS,
        INNER=32 if width > 128 else 64,
        num_warps=8 if width > 128 else 4,
        num_stages=2,
    )
    return y


@feed_forward.register_fake
def _(
    x: Tensor, gain: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor, gamma: Tensor, eps: float
) -> Tensor:
    return x.new_empty(x.shape)


@triton.jit(do_not_specialize=["steps"])
def _feed_forward(
    x: tl.tensor,
    gain: tl.tensor,
    up: tl.tensor,
    up_bias: tl.tensor,
    down: tl.tensor,
    down_bias: tl.tensor,
    gamma: tl.tensor,
    y: tl.tensor,
    steps: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ALL_INNER: tl.constexpr,
    STEPS: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    step = tl.program_id(0).to(tl.int64) * STEPS + tl.arange(0, STEPS)[:, None]
    channel = tl.arange(0, WIDTH)
    own = step * WIDTH + channel[None, :]
    given = tl.load(x + own, step < steps, 0.0)
    normed = given * tl.rsqrt(tl.sum(given * given, 1)[:, None] / WIDTH + eps) * tl.load(gain + channel)[None, :]
    normed = normed.to(up.dtype.element_ty)
    total = tl.zeros([STEPS, WIDTH], tl.float32)
    for first in range(0, ALL_INNER, INNER):
        at = first + tl.arange(0, INNER)
        wide = tl.dot(normed, tl.load(up + at[None, :] * WIDTH + channel[:, None])) + tl.load(up_bias + at)[None, :]
        wide = 0.5 * wide * (1 + tl.erf(wide * 0.5**0.5))
        total = tl.dot(wide.to(normed.dtype), tl.load(down + channel[None, :] * ALL_INNER + at[:, None]), total)
    total = (total + tl.load(down_bias + channel)[None, :]) * tl.load(gamma + channel)[None, :]
    # Loaded again, which is cheaper than keeping it in registers through the loop.
    tl.store(y + own, tl.load(x + own, step < steps, 0.0, eviction_policy="evict_first") + total, step < steps)
