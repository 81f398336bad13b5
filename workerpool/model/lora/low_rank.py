"""The language model's adapters. Its weights are shared, and each row adds its own adapter's low-rank product."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from workerpool.errors import SetupError
from workerpool.model.config import LanguageConfig
from workerpool.model.language import Stack
from workerpool.model.lora.adapter import Adapter, Product, products
from workerpool.model.placement import Placement

RANK_MULTIPLE = 8  # Tensor cores want round sizes.
NOBODY = -1  # The owner of a rank that is only padding.


class LowRank(nn.Module):
    """Every adapter's pairs for one product, side by side. Adapters count from 1, since 0 is the base model."""

    def __init__(self, product: Product, adapters: Sequence[Adapter], ranks: int, placement: Placement) -> None:
        super().__init__()
        down, up = torch.zeros(ranks, product.inputs), torch.zeros(ranks, sum(product.outputs.values()))
        owners, first_rank = torch.full([ranks], NOBODY), 0
        # For our CPU kernels: [adapter, layer of the product] -> first rank, end rank, first output, end output.
        self.updates = torch.zeros(1 + len(adapters), len(product.outputs), 4, dtype=torch.long)
        for number, adapter in enumerate(adapters, 1):
            first_output = 0
            for part, (layer, size) in enumerate(product.outputs.items()):
                if pair := adapter.pairs.get(layer):
                    end_rank, end_output = first_rank + len(pair.down), first_output + size
                    down[first_rank:end_rank], owners[first_rank:end_rank] = pair.down, number
                    up[first_rank:end_rank, first_output:end_output] = pair.scale * pair.up.float().T
                    self.updates[number, part] = torch.tensor([first_rank, end_rank, first_output, end_output])
                    first_rank = end_rank
                first_output += size
        self.down, self.up = (each.to(placement.device, placement.kv_dtype) for each in (down, up))
        self.owners = owners.to(placement.device)
        # A row multiplies the other adapters' weights by 0, so one infinite weight would give NaN in every row.
        if overflowing := self.owners[~self.up.isfinite().all(1)].tolist():
            raise SetupError(
                f"--lora {adapters[overflowing[0] - 1].name}: its weights are too large for {placement.kv_dtype}. "
                "Use an earlier checkpoint of the training, or another --dtype"
            )

    def forward(self, x: Tensor, adapters: Tensor) -> Tensor:
        """[rows, inputs] and each row's adapter [rows] -> [rows, outputs]. No size depends on which they are."""
        narrow = functional.linear(x.to(self.down.dtype), self.down)
        return (torch.where(self.owners == adapters[:, None], narrow, 0) @ self.up).float()


def attach(stack: Stack, adapters: Sequence[Adapter], placement: Placement) -> None:
    all_ranks = _ranks(stack.config, adapters)
    for index, (first, second) in enumerate(zip(stack.inputs, stack.outputs, strict=True)):
        linears = [first.get_submodule("qkv"), *map(second.get_submodule, ("out", "mlp.up", "mlp.down"))]
        for linear, product, ranks in zip(linears, products(stack.config, index), all_ranks, strict=True):
            if ranks:
                linear.low_rank = LowRank(product, adapters, ranks, placement)


def attached_bytes(config: LanguageConfig, adapters: Sequence[Adapter], placement: Placement) -> int:
    sizes = (product.inputs + sum(product.outputs.values()) for product in products(config, 0))
    values = sum(ranks * size for ranks, size in zip(_ranks(config, adapters), sizes, strict=True))
    return config.layers * values * placement.kv_dtype.itemsize


def _ranks(config: LanguageConfig, adapters: Sequence[Adapter]) -> list[int]:
    """For each of a layer's products. Every layer gets as many, so that all share their compiled code."""

    def needed(product: Product) -> int:
        return sum(len(each.pairs[name].down) for each in adapters for name in product.outputs if name in each.pairs)

    by_kind = zip(*(products(config, index) for index in range(config.layers)), strict=True)
    return [-(-max(map(needed, kind)) // RANK_MULTIPLE) * RANK_MULTIPLE for kind in by_kind]
