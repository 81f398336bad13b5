"""Qwen2's layers, over a flat list of rows from any number of sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from workerpool.model.attention import Layout
from workerpool.model.config import LanguageConfig
from workerpool.model.layers import Norm, swiglu
from workerpool.model.weights import Weights


class AttentionInput(nn.Module):
    def __init__(self, weights: Weights, name: str, config: LanguageConfig) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.dtype = config.heads, config.kv_heads, weights.placement.kv_dtype
        self.norm = Norm(weights, f"{name}.input_layernorm", config.hidden, config.eps)
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        outputs = {f"{name}.self_attn.{part}_proj": count * config.head_size for part, count in heads.items()}
        self.qkv = weights.fused(outputs, config.hidden, bias=True)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, adapters: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[rows, hidden] -> queries [rows, heads, size], keys and values [2, rows, kv_heads, size]."""
        qkv = self.qkv.adapted(self.norm(x), adapters).unflatten(1, (self.heads + 2 * self.kv_heads, -1))
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
        return _rotate(q, cos, sin).to(self.dtype), torch.stack([_rotate(k, cos, sin), v]).to(self.dtype)


class AttentionOutput(nn.Module):
    """The rest of a layer."""

    def __init__(self, weights: Weights, name: str, config: LanguageConfig) -> None:
        super().__init__()
        attended = config.heads * config.head_size
        self.out = weights.linear(f"{name}.self_attn.o_proj", config.hidden, attended)
        self.norm = Norm(weights, f"{name}.post_attention_layernorm", config.hidden, config.eps)
        self.mlp = swiglu(weights, f"{name}.mlp", config.hidden, config.ffn)

    def forward(self, x: Tensor, attended: Tensor, adapters: Tensor | None = None) -> Tensor:
        mixed = x + self.out.adapted(attended.flatten(1).float(), adapters)
        y: Tensor = self.mlp(self.norm(mixed), adapters)
        return mixed + y


class Stack(nn.Module):
    """Layers, without the embeddings before them or the norm after them."""

    def __init__(self, weights: Weights, name: str, config: LanguageConfig, layers: int) -> None:
        super().__init__()
        self.config = config
        names = [f"{name}.layers.{index}" for index in range(layers)]
        self.inputs = nn.ModuleList(AttentionInput(weights, name, config) for name in names)
        self.outputs = nn.ModuleList(AttentionOutput(weights, name, config) for name in names)
        exponents = torch.arange(0, config.head_size, 2) / config.head_size
        self.rates = (1 / config.rope_theta**exponents).to(weights.placement.device)

    def forward(self, x: Tensor, layout: Layout, kv: Tensor, adapters: Tensor | None = None) -> Tensor:
        """[rows, hidden] -> [rows, hidden]. Each row's keys and values are written to the first layers of `kv`."""
        cos, sin = self.turns(layout.positions)
        own = () if adapters is None else (adapters.clone(),)  # Compiled code takes only tensors, and no views.
        for first_half, second_half, layer_kv in zip(self.inputs, self.outputs, kv, strict=False):
            queries, new_kv = first_half(x, cos, sin, *own)
            layer_kv.flatten(1, 2).index_copy_(1, layout.indices, new_kv)
            x = second_half(x, layout.attend(queries, layer_kv), *own)
        return x

    def turns(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines that queries and keys are rotated by: [rows, 1, size / 2]."""
        angles = positions[:, None, None] * self.rates
        return angles.cos(), angles.sin()


class Embedding(nn.Module):
    def __init__(self, weights: Weights, config: LanguageConfig) -> None:
        super().__init__()
        self.table = weights.table("language_model.embed_tokens.weight", config.vocabulary, config.hidden)

    def forward(self, ids: Sequence[int] | Tensor) -> Tensor:
        return self.table[torch.as_tensor(ids, device=self.table.device)].float()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
