"""The first half of a codec's block in one kernel: norm, depthwise convolution, residual and the next history."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workerpool.model.gpu import aligned

VALUES_A_PROGRAM = 1024


@torch.library.custom_op("workerpool::codec_mix", mutates_args=())
def mix(x: Tensor, history: Tensor, gain: Tensor, taps: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """It gives what `codec.mix` does."""
    rows, time, width = x.shape
    y, following = x.new_empty(x.shape), history.new_empty(history.shape)
    padded_width = triton.next_power_of_2(width)
    steps = max(1, VALUES_A_PROGRAM // padded_width)
    _mix[(triton.cdiv(rows * time, steps),)](
        *map(aligned, (x, history, gain, taps, bias)),
        *(y, following, rows, time, eps),
        TAPS=len(taps),
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        STEPS=steps,
        num_warps=8,  # With fewer, the widest block runs out of registers.
    )
    return y, following


@mix.register_fake
def _(x: Tensor, history: Tensor, gain: Tensor, taps: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), history.new_empty(history.shape)


@triton.jit(do_not_specialize=["rows", "time"])
def _mix(
    x: tl.tensor,
    history: tl.tensor,
    gain: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    following: tl.tensor,
    rows: tl.tensor,
    time: tl.tensor,
    eps: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Some consecutive steps, which may belong to several rows. Each tap's input is normed anew, from the cache."""
    step = tl.program_id(0) * STEPS + tl.arange(0, STEPS)[:, None]
    row, now, channel = step // time, step % time, tl.arange(0, PADDED_WIDTH)[None, :]
    inside = (row < rows) & (channel < WIDTH)
    own = step.to(tl.int64) * WIDTH + channel
    oldest = row.to(tl.int64) * ((TAPS - 1) * WIDTH) + channel
    gains = tl.load(gain + channel, channel < WIDTH, 0.0)
    total = tl.load(x + own, inside, 0.0) + tl.load(bias + channel, channel < WIDTH, 0.0)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        new = tl.load(x + own - back * WIDTH, inside & (now >= back), 0.0)
        old = tl.load(history + oldest + (now + tap) * WIDTH, inside & (now < back), 0.0)
        normed = old + new * tl.rsqrt(tl.sum(new * new, 1)[:, None] / WIDTH + eps) * gains  # One of the two is zero.
        total += normed * tl.load(taps + tap * WIDTH + channel, channel < WIDTH, 0.0)
        if tap > 0:  # What a row's last step reads, less the oldest, is the next history.
            tl.store(following + oldest + (tap - 1) * WIDTH, normed, inside & (now == time - 1))
    tl.store(y + own, total, inside)
