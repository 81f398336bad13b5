"""Small pieces that several parts of the model use."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workerpool.model.formats import Linear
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
    """Two products around a GELU, or around a SwiGLU if it is `gated`."""

    def __init__(self, up: Linear, down: Linear, *, gated: bool) -> None:
        super().__init__()
        self.up, self.down, self.gated = up, down, gated

    def forward(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        if self.gated:
            gate, value = self.up.adapted(x, adapters).chunk(2, -1)
            y = self.down.adapted(functional.silu(gate) * value, adapters)
        else:
            y = self.down(functional.gelu(self.up(x)))
        return y


def swiglu(weights: Weights, name: str, width: int, inner: int) -> FeedForward:
    gate_up = weights.fused({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, width)
    return FeedForward(gate_up, weights.linear(f"{name}.down_proj", width, inner), gated=True)


def connector(weights: Weights, name: str, latent: int, hidden: int) -> nn.Module:
    """From a codec's latent to an input of the language model."""
    return nn.Sequential(
        weights.linear(f"{name}.fc1", hidden, latent, bias=True),
        Norm(weights, f"{name}.norm", hidden, eps=1e-6),
        weights.linear(f"{name}.fc2", hidden, hidden, bias=True),
    )
