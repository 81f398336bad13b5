"""Weight formats. Each packs a matrix and multiplies by it, with float32 in and out."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from workerpool.model.kernels import Kernels, calls, matrix
from workerpool.model.kernels.matrix import Panels

ROWS_AT_A_TIME = 128  # Of weights to round: few enough that their float32 form stays in the processor's cache.
NARROW = 64  # With so few inputs or outputs, rotating the inputs takes longer than 8 bits save.
WIDENED_AT_ONCE = 2**25  # Weights. The 7B's largest matrix would take 0.7 GB in float32.


class Format(abc.ABC):
    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def tolerance(self) -> float:
        """How far apart two right ways to run a part may be, relative to its result. Each rounds its inputs anew."""

    def suited_to(self, dtype: torch.dtype, outputs: int, inputs: int) -> "Format":
        """The format in which to store one matrix, given the type that it was saved in and its shape."""
        return self

    @abc.abstractmethod
    def packed_bytes(self, outputs: int, inputs: int) -> int: ...

    @abc.abstractmethod
    def pack(self, weight: Tensor) -> Tensor:
        """[outputs, inputs] -> bytes, on the CPU."""

    @abc.abstractmethod
    def linear(self, packed: Tensor, bias: Tensor, inputs: int) -> "Linear": ...


class Linear(nn.Module):
    """x @ weight.T + bias, with the weight in any format."""

    def __init__(self, format: Format, packed: Tensor, outputs: int, inputs: int) -> None:
        super().__init__()
        self.format, self.packed, self.outputs, self.inputs = format, packed, outputs, inputs
        self.low_rank: nn.Module | None = None  # See lora/low_rank.py.

    def adapted(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """With what each row's adapter adds."""
        y: Tensor = self(x)
        return y if self.low_rank is None or adapters is None else y + self.low_rank(x, adapters)


@dataclass(frozen=True)
class TorchFormat(Format):
    """For every GPU, and a CPU with no compiler. Weights `stored` in a narrower type than is `computed` in are widened
    for each product, unless a Triton kernel multiplies them as they are."""

    stored: torch.dtype
    computed: torch.dtype

    @property
    def name(self) -> str:
        return str(self.stored).removeprefix("torch.")

    @property
    def tolerance(self) -> float:
        return 1e-3 if self.computed == torch.float32 else 5e-2

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        return outputs * inputs * self.stored.itemsize + self.scale_bytes(outputs)

    def scale_bytes(self, outputs: int) -> int:
        """Integer weights come after each output's step size, in float32."""
        return 0 if self.stored.is_floating_point else 4 * outputs

    def pack(self, weight: Tensor) -> Tensor:
        if self.stored.is_floating_point:
            return weight.to(self.stored).flatten().contiguous().view(torch.uint8)
        steps = weight.abs().amax(1).float().clamp(min=1e-30) / 127
        pieces = zip(weight.split(ROWS_AT_A_TIME), steps.split(ROWS_AT_A_TIME), strict=True)
        integers = [(rows / step[:, None]).round_().to(self.stored).flatten() for rows, step in pieces]
        return torch.cat([part.view(torch.uint8) for part in (steps, *integers)])

    def linear(self, packed: Tensor, bias: Tensor, inputs: int) -> Linear:
        return TorchLinear(self, packed, bias, inputs)


class TorchLinear(Linear):
    def __init__(self, format: TorchFormat, packed: Tensor, bias: Tensor, inputs: int) -> None:
        super().__init__(format, packed, len(bias), inputs)
        split, self.computed, self.bias = format.scale_bytes(len(bias)), format.computed, bias
        self.scale = packed[:split].clone().view(torch.float32) if split else torch.ones_like(bias)
        self.weight = packed[split:].view(format.stored).view(len(bias), inputs).detach()
        self.weight_bytes = self.weight.view(torch.uint8).detach()
        self.stored = format.stored
        self.kernel: Callable[[Tensor, Tensor, torch.dtype, Tensor, Tensor], Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel is not None:
            return self.kernel(x.to(self.computed), self.weight_bytes, self.stored, self.scale, self.bias)
        if self.stored == torch.bfloat16 != self.computed:
            return cast(Tensor, _multiply_bfloat16(x.to(self.computed), self.weight_bytes, self.scale, self.bias))
        return multiply(x.to(self.computed), self.weight, self.scale, self.bias)


def multiply(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """x @ weight.T * scale + bias. The product is in the type of `x`, and the result in float32."""
    if weight.dtype == x.dtype or weight.numel() <= WIDENED_AT_ONCE:
        y = functional.linear(x, weight.to(x.dtype))
    else:
        pieces = weight.split(WIDENED_AT_ONCE // weight.shape[1] // 64 * 64)  # Tensor cores want round sizes.
        y = torch.cat([functional.linear(x, piece.to(x.dtype)) for piece in pieces], -1)
    return torch.addcmul(bias, y.float(), scale)


@torch.library.custom_op("workerpool::bfloat16_product", mutates_args=())
def _multiply_bfloat16(x: Tensor, weight_bytes: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Hides the weight's type, since Inductor refuses a graph with a bfloat16 input on a card before Ampere."""
    return multiply(x, weight_bytes.view(torch.bfloat16), scale, bias).contiguous()


@_multiply_bfloat16.register_fake
def _(x: Tensor, weight_bytes: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return bias.new_empty(*x.shape[:-1], len(bias))


@dataclass(frozen=True)
class KernelFormat(Format):
    """Our CPU kernels. Each header in kernels/ describes one arithmetic."""

    kernels: Kernels
    panels: Panels

    @property
    def name(self) -> str:
        return f"{self.panels.name.lower()}_panels"

    @property
    def tolerance(self) -> float:
        return {Panels.FLOAT32: 1e-3, Panels.BFLOAT16_FOR_AMX: 0.1, Panels.ROTATED_INT8: 0.2}.get(self.panels, 5e-2)

    def suited_to(self, dtype: torch.dtype, outputs: int, inputs: int) -> Format:
        if self.panels == Panels.FLOAT32 and dtype == torch.bfloat16:
            return KernelFormat(self.kernels, Panels.BFLOAT16)  # Widened as it is read: exact, in half the memory.
        if self.panels == Panels.ROTATED_INT8 and min(outputs, inputs) <= NARROW:
            return KernelFormat(self.kernels, Panels.INT16)
        return self

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        return matrix.packed_bytes(self.kernels.library, self.panels, outputs, inputs)

    def pack(self, weight: Tensor) -> Tensor:
        return matrix.pack(self.kernels.library, self.panels, weight)

    def linear(self, packed: Tensor, bias: Tensor, inputs: int) -> Linear:
        return KernelLinear(self, packed, bias, inputs)


class KernelLinear(Linear):
    def __init__(self, format: KernelFormat, packed: Tensor, bias: Tensor, inputs: int) -> None:
        super().__init__(format, packed, len(bias), inputs)
        self.library = format.kernels.library
        self.matrix: calls.Matrix = matrix.describe(self.library, format.panels, packed, bias, inputs)

    def forward(self, x: Tensor) -> Tensor:
        return matrix.multiply(self.library, x, self.matrix)
