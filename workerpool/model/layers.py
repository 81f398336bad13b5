"""Small pieces that several parts of the model use."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workerpool.model.linear import PanelLinear
from workerpool.model.weights import Weights


def rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class Norm(nn.Module):
    def __init__(self, weights: Weights, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.gain, self.eps = weights.floats(f"{name}.weight", width), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.eps) * self.gain


class FeedForward(nn.Module):
    """Two products around a GELU, or around a SwiGLU if it is `gated`. The CPU kernel takes all three in one pass."""

    def __init__(self, up: nn.Module, down: nn.Module, *, gated: bool) -> None:
        super().__init__()
        self.up, self.down, self.gated = up, down, gated

    def forward(self, x: Tensor) -> Tensor:
        up, down = self.up, self.down
        if isinstance(up, PanelLinear) and isinstance(down, PanelLinear):
            operands = x, up.packed, up.affine, down.packed, down.affine, self.gated
            y: Tensor = torch.ops.workerpool.panel_feed_forward(*operands)[..., : down.outputs]
        elif self.gated:
            gate, value = up(x).chunk(2, -1)
            y = down(functional.silu(gate) * value)
        else:
            y = down(functional.gelu(up(x)))
        return y


def swiglu(weights: Weights, name: str, width: int, inner: int, *, int8: bool = False) -> FeedForward:
    gate_up = weights.fused({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, width, int8=int8)
    return FeedForward(gate_up, weights.linear(f"{name}.down_proj", width, inner, int8=int8), gated=True)


def connector(weights: Weights, name: str, latent: int, hidden: int) -> nn.Module:
    """From a codec's latent to an input of the language model."""
    return nn.Sequential(
        weights.linear(f"{name}.fc1", hidden, latent, bias=True),
        Norm(weights, f"{name}.norm", hidden, eps=1e-6),
        weights.linear(f"{name}.fc2", hidden, hidden, bias=True),
    )
