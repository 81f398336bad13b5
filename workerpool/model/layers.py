"""Small pieces that several parts of the model use."""

import torch
from torch import Tensor, nn

from workerpool.model.formats import Format, Linear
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
    def __init__(self, up: Linear, down: Linear, *, gated: bool) -> None:
        super().__init__()
        self.up, self.down, self.gated = up, down, gated

    def forward(self, x: Tensor) -> Tensor:
        return self.up.format.feed_forward(x, self.up, self.down, self.gated)


def swiglu(weights: Weights, name: str, width: int, inner: int, format: Format | None = None) -> FeedForward:
    gate_up = weights.fused({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, width, format=format)
    return FeedForward(gate_up, weights.linear(f"{name}.down_proj", width, inner, format=format), gated=True)


def connector(weights: Weights, name: str, latent: int, hidden: int) -> nn.Module:
    """From a codec's latent to an input of the language model."""
    return nn.Sequential(
        weights.linear(f"{name}.fc1", hidden, latent, bias=True),
        Norm(weights, f"{name}.norm", hidden, eps=1e-6),
        weights.linear(f"{name}.fc2", hidden, hidden, bias=True),
    )
