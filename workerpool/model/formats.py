"""Weight formats. Each packs a matrix, multiplies by it and runs a feed-forward pair, with float32 in and out."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from workerpool.model import panels


class Linear(nn.Module):
    """x @ weight.T * scale + bias, with the weight in any format."""

    def __init__(self, format: "Format", packed: Tensor, scale: Tensor | None, bias: Tensor) -> None:
        super().__init__()
        self.format, self.packed, self.outputs = format, packed, len(bias)
        affine = torch.stack([torch.ones_like(bias) if scale is None else scale, bias])
        self.affine = functional.pad(affine, (0, format.padded(self.outputs) - self.outputs))  # [2, padded outputs]

    def forward(self, x: Tensor) -> Tensor:
        return self.format.multiply(x, self)


@dataclass(frozen=True)
class Format(abc.ABC):
    stored: torch.dtype
    has_codec_kernel: ClassVar[bool] = False  # Whether `panels.codec_block` takes its weights.

    @property
    def name(self) -> str:
        """Differs whenever packed weights would."""
        return str(self.stored).removeprefix("torch.")

    @property
    @abc.abstractmethod
    def is_exact(self) -> bool:
        """Whether its inputs keep all of float32."""

    def suited_to(self, dtype: torch.dtype, inputs: int) -> "Format":
        """The format in which to store one matrix, given the type that it was saved in and its width."""
        return self

    def scale(self, weight: Tensor) -> Tensor | None:
        """For integer weights, each output's step size."""
        return weight.abs().amax(1).float().clamp(min=1e-30) / 127 if self.stored == torch.int8 else None

    def padded(self, outputs: int) -> int:
        return outputs

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return outputs, inputs

    def pack(self, weight: Tensor, scale: Tensor | None) -> Tensor:
        """From [outputs, inputs], on the CPU."""
        if scale is None:
            return weight.to(self.stored).contiguous()
        integers = torch.empty(weight.shape, dtype=self.stored)
        pieces = (each.split(panels.ROWS_AT_A_TIME) for each in (integers, weight, scale))
        for part, rows, steps in zip(*pieces, strict=True):
            part.copy_((rows / steps[:, None]).round_())
        return integers

    @abc.abstractmethod
    def multiply(self, x: Tensor, layer: Linear) -> Tensor: ...

    def feed_forward(self, x: Tensor, up: Linear, down: Linear, gated: bool) -> Tensor:
        """Two products around a GELU, or around a SwiGLU if it is `gated`."""
        if gated:
            gate, value = up(x).chunk(2, -1)
            y: Tensor = down(functional.silu(gate) * value)
        else:
            y = down(functional.gelu(up(x)))
        return y


@dataclass(frozen=True)
class TorchFormat(Format):
    """torch's own product: every GPU, and a CPU with no compiler. int8 weights are widened before each product."""

    computed: torch.dtype

    @property
    def is_exact(self) -> bool:
        return self.computed == torch.float32

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        y = functional.linear(x.to(self.computed), layer.packed.to(self.computed)).float()
        return torch.addcmul(layer.affine[1], y, layer.affine[0])


@dataclass(frozen=True)
class PanelFormat(Format):
    """Our CPU kernels. Float weights are multiplied in float32, and integer ones in 16-bit fixed point."""

    has_codec_kernel: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"{super().name}-{panels.layout()}"

    @property
    def is_exact(self) -> bool:
        return self.stored.is_floating_point

    def suited_to(self, dtype: torch.dtype, inputs: int) -> Format:
        if self.is_exact or inputs % 2:  # Integers are multiplied in pairs.
            # The kernel widens bfloat16 as it reads, which is exact, so float32 need not take more memory.
            return PanelFormat(torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
        return self

    def scale(self, weight: Tensor) -> Tensor | None:
        return panels.int16_scale(weight) if self.stored == torch.int16 else super().scale(weight)

    def padded(self, outputs: int) -> int:
        count, _, width = panels.packed_shape(outputs, 0)
        return count * width

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return panels.packed_shape(outputs, inputs)

    def pack(self, weight: Tensor, scale: Tensor | None) -> Tensor:
        return panels.pack(super().pack(weight, scale))

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        y: Tensor = torch.ops.workerpool.panel_product(x, layer.packed, layer.affine)
        return y[..., : layer.outputs]

    def feed_forward(self, x: Tensor, up: Linear, down: Linear, gated: bool) -> Tensor:
        """In one kernel, so that the inner values stay in the processor's cache."""
        y: Tensor = torch.ops.workerpool.panel_feed_forward(x, up.packed, up.affine, down.packed, down.affine, gated)
        return y[..., : down.outputs]


@dataclass(frozen=True)
class OneDnnFormat(Format):
    """oneDNN's prepacked product, for AMX, or a bfloat16 CPU with no compiler. Its operators are private to torch."""

    @property
    def is_exact(self) -> bool:
        return self.stored == torch.float32

    def pack(self, weight: Tensor, scale: Tensor | None) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(super().pack(weight, scale), 16)
        return packed

    def multiply(self, x: Tensor, layer: Linear) -> Tensor:
        y: Tensor = torch.ops.workerpool.onednn_product(x.to(self.stored), layer.packed)
        return y.float() + layer.affine[1]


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
