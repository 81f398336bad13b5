"""What one fine-tune changes. Tensors go by their names in Microsoft's layout, less the leading `model.`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workerpool.model.checkpoint import Checkpoint, digest_of
from workerpool.model.config import LanguageConfig

LANGUAGE, HEAD = "language_model", "prediction_head"
ACOUSTIC_CONNECTOR, SEMANTIC_CONNECTOR = "acoustic_connector", "semantic_connector"
COPIED_PARTS = HEAD, ACOUSTIC_CONNECTOR, SEMANTIC_CONNECTOR  # An adapter that changes one gets its own copy of it.


class Pair(NamedTuple):
    """It adds scale * up @ down to a layer's weight."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    pairs: dict[str, Pair]  # By layer.
    replaced: dict[str, Tensor]  # Whole tensors that differ from the checkpoint's.

    def changes(self, part: str) -> bool:
        return any(name.startswith(f"{part}.") for name in (*self.pairs, *self.replaced))

    def digest(self) -> str:
        tensors = dict(self.replaced)
        for layer, (down, up, scale) in self.pairs.items():
            tensors |= {f"{layer} down": down, f"{layer} up": up, f"{layer} scale": torch.tensor(scale)}
        return digest_of(tensors, tensors.__getitem__)


class Merged:
    """The checkpoint with an adapter merged in, from which one of the COPIED_PARTS is built."""

    def __init__(self, checkpoint: Checkpoint, adapter: Adapter) -> None:
        self._checkpoint, self._adapter = checkpoint, adapter
        self.config, self.parameters = checkpoint.config, checkpoint.parameters
        self.identity = f"{checkpoint.identity} with {adapter.name}"
        # Layers that are fused into one product must share a type, so if one needs float32, all get it.
        is_exact = all(layer.startswith(LANGUAGE) for layer in adapter.pairs) and all(
            tensor.dtype == self.config.dtype for tensor in adapter.replaced.values()
        )
        self.dtype = self.config.dtype if is_exact else torch.float32

    def digest(self) -> str:
        return self._adapter.digest()

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        replaced = self._adapter.replaced.get(name)
        tensor = self._checkpoint.take(name, shape) if replaced is None else replaced
        if pair := self._adapter.pairs.get(name.removesuffix(".weight")):
            return torch.addmm(tensor.float(), pair.up.float(), pair.down.float(), alpha=pair.scale)
        return tensor.float() if self.dtype == torch.float32 else tensor

    def unused(self) -> list[str]:
        return []


class Product(NamedTuple):
    """Layers that read one input, and that the language model runs as one."""

    inputs: int
    outputs: dict[str, int]  # By layer, in their order.


def products(config: LanguageConfig, index: int) -> tuple[Product, Product, Product, Product]:
    """The four products of one layer of the language model: qkv, out, up and down."""
    hidden, queries, keys = config.hidden, config.heads * config.head_size, config.kv_heads * config.head_size

    def product(inputs: int, block: str, **outputs: int) -> Product:
        return Product(inputs, {f"{LANGUAGE}.layers.{index}.{block}.{name}": size for name, size in outputs.items()})

    return (
        product(hidden, "self_attn", q_proj=queries, k_proj=keys, v_proj=keys),
        product(queries, "self_attn", o_proj=hidden),
        product(hidden, "mlp", gate_proj=config.ffn, up_proj=config.ffn),
        product(config.ffn, "mlp", down_proj=hidden),
    )
