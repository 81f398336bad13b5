"""Small pieces that several parts of the model use."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workerpool.model.weights import Weights


def rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def gelu(x: Tensor) -> Tensor:
    """Compiled, it is Abramowitz and Stegun's 26.2.19, which is as close as float32 and needs no exponential."""
    if not torch.compiler.is_compiling():
        return functional.gelu(x)
    size, base = x.abs(), torch.zeros_like(x)
    for coefficient in (5.383e-6, 4.88906e-5, 3.80036e-5, 3.2776263e-3, 2.11410061e-2, 4.9867347e-2):
        base = (base + coefficient) * size
    return x.relu() - 0.5 * size / (1 + base).square().square().square().square()


class Norm(nn.Module):
    def __init__(self, weights: Weights, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.gain, self.eps = weights.floats(f"{name}.weight", width), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.eps) * self.gain


class SwiGlu(nn.Module):
    def __init__(self, weights: Weights, name: str, width: int, inner: int, *, int8: bool = False) -> None:
        super().__init__()
        self.gate_up = weights.fused({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, width, int8=int8)
        self.down = weights.linear(f"{name}.down_proj", width, inner, int8=int8)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        y: Tensor = self.down(functional.silu(gate) * up)
        return y


def connector(weights: Weights, name: str, latent: int, hidden: int) -> nn.Module:
    """From a codec's latent to an input of the language model."""
    return nn.Sequential(
        weights.linear(f"{name}.fc1", hidden, latent, bias=True),
        Norm(weights, f"{name}.norm", hidden, eps=1e-6),
        weights.linear(f"{name}.fc2", hidden, hidden, bias=True),
    )
