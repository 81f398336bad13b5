"""The model in plain float32 torch, on the CPU. It holds one matrix at a time, so it fits beside any engine."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from workerpool.model.formats import Linear, TorchFormat
from workerpool.model.longform import LongForm
from workerpool.model.placement import Placement
from workerpool.model.realtime import Realtime
from workerpool.model.source import open_adapters, open_model
from workerpool.model.weights import Weights
from workerpool.settings import Settings

FLOAT32 = TorchFormat(torch.float32, torch.float32)


def reference_model(settings: Settings) -> LongForm | Realtime:
    checkpoint, tokenizer = open_model(settings.model, adapter_paths=settings.adapters.values())
    weights = _OnDemand(checkpoint, Placement(torch.device("cpu"), torch.float32, FLOAT32))
    if checkpoint.config.is_realtime:
        return Realtime(weights)
    return LongForm(weights, tokenizer.control_ids, open_adapters(settings, checkpoint))


class PlainLinear(Linear):
    """It fetches its weight for each product, and shares no code with the formats that it is there to judge."""

    def __init__(self, weight: Callable[[], Tensor], bias: Tensor, inputs: int) -> None:
        super().__init__(FLOAT32, torch.empty(0), len(bias), inputs)
        self._weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight().float(), self.bias)


class _OnDemand(Weights):
    def fused(self, outputs: dict[str, int], inputs: int, *, bias: bool = False) -> Linear:
        def weight() -> Tensor:
            return torch.cat([self.take(f"{name}.weight", size, inputs) for name, size in outputs.items()])

        biases = [self.floats(f"{name}.bias", size) if bias else torch.zeros(size) for name, size in outputs.items()]
        return PlainLinear(weight, torch.cat(biases), inputs)

    def product(self, name: str, saved: list[Tensor], weight: Callable[[], Tensor], bias: Tensor) -> Linear:
        return PlainLinear(weight, bias, sum(tensor.numel() for tensor in saved) // len(bias))
