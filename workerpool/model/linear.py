"""The matrix product, where nearly all the time goes, in the form that suits each device. Float32 in and out."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workerpool.model.panels import ROWS_AT_A_TIME


class Linear(nn.Module):
    """torch's own product: every GPU, and the fallback on a CPU."""

    def __init__(self, weight: Tensor, scale: Tensor | None, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.scale, self.bias, self.dtype = weight, scale, bias, dtype

    def forward(self, x: Tensor) -> Tensor:
        y = functional.linear(x.to(self.dtype), self.weight.to(self.dtype)).float()
        return (y if self.scale is None else y * self.scale) + self.bias


class PanelLinear(nn.Module):
    """Our kernel, on any CPU with a compiler. Integer weights are multiplied in 16-bit fixed point."""

    def __init__(self, packed: Tensor, scale: Tensor | None, bias: Tensor) -> None:
        super().__init__()
        self.outputs = len(bias)
        affine = torch.stack([torch.ones_like(bias) if scale is None else scale, bias])
        self.packed, self.affine = packed, functional.pad(affine, (0, packed.shape[0] * packed.shape[2] - len(bias)))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.workerpool.panel_product(x, self.packed, self.affine)
        return y[..., : self.outputs]


class OneDnnLinear(nn.Module):
    """oneDNN's prepacked product, for AMX, or a bfloat16 CPU with no compiler. Its operators are private to torch."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.dtype, self.bias = weight.dtype, bias
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.workerpool.onednn_product(x.to(self.dtype), self.packed)
        return y.float() + self.bias


def _onednn_product(x: Tensor, packed: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), packed, None, "none", [], "")
    return y


# Behind an operator of ours, since Inductor takes oneDNN's own only with weights frozen into each graph.
_OPERATORS = torch.library.Library("workerpool", "FRAGMENT")
_OPERATORS.define("onednn_product(Tensor x, Tensor packed) -> Tensor")
_OPERATORS.impl("onednn_product", _onednn_product, "MkldnnCPU")
torch.library.register_fake(
    "workerpool::onednn_product", lambda x, packed: x.new_empty((*x.shape[:-1], len(packed))), lib=_OPERATORS
)


def cpu_has_bfloat16() -> bool:
    """Whether it multiplies bfloat16 natively; oneDNN also claims support where it only emulates."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu._is_avx512_bf16_supported())


def cpu_has_amx() -> bool:
    """Whether it has matrix units, which only oneDNN uses. With vectors alone, the panel kernel is faster."""
    return cpu_has_bfloat16() and bool(torch.cpu._is_amx_tile_supported())


def int8_scale(weight: Tensor) -> Tensor:
    """One step size for each output."""
    return weight.abs().amax(1).float().clamp(min=1e-30) / 127


def to_integers(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    integers = torch.empty(weight.shape, dtype=dtype)
    for part, rows, steps in zip(*(each.split(ROWS_AT_A_TIME) for each in (integers, weight, scale)), strict=True):
        part.copy_((rows / steps[:, None]).round_())
    return integers
