"""The language model: Qwen2, over a flat list of rows from any number of sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from workerpool.model.attention import Attention, Span, sliced
from workerpool.model.checkpoint import OUTPUT_HEAD
from workerpool.model.config import LanguageConfig
from workerpool.model.layers import Norm, swiglu
from workerpool.model.weights import Weights


class AttentionInput(nn.Module):
    def __init__(self, weights: Weights, name: str, config: LanguageConfig) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.dtype = config.heads, config.kv_heads, weights.placement.dtype
        self.norm = Norm(weights, f"{name}.input_layernorm", config.hidden, config.eps)
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        outputs = {f"{name}.self_attn.{part}_proj": count * config.head_size for part, count in heads.items()}
        self.qkv = weights.fused(outputs, config.hidden, bias=True, int8=True)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, hidden] -> queries [rows, heads, size], keys and values [2, rows, kv_heads, size]."""
        qkv = self.qkv(self.norm(x)).unflatten(1, (self.heads + 2 * self.kv_heads, -1))
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
        return _rotate(q, cos, sin).to(self.dtype), torch.stack([_rotate(k, cos, sin), v]).to(self.dtype)


class AttentionOutput(nn.Module):
    """The rest of a layer."""

    def __init__(self, weights: Weights, name: str, config: LanguageConfig) -> None:
        super().__init__()
        self.out = weights.linear(f"{name}.self_attn.o_proj", config.hidden, config.heads * config.head_size, int8=True)
        self.norm = Norm(weights, f"{name}.post_attention_layernorm", config.hidden, config.eps)
        self.mlp = swiglu(weights, f"{name}.mlp", config.hidden, config.ffn, int8=True)

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        mixed: Tensor = x + self.out(attended.flatten(1).float())
        y: Tensor = self.mlp(self.norm(mixed))
        return mixed + y


class LanguageModel(nn.Module):
    def __init__(self, weights: Weights, config: LanguageConfig, control_ids: list[int]) -> None:
        super().__init__()
        self.config, self.device, self.dtype = config, weights.placement.device, weights.placement.dtype
        shape = config.vocabulary, config.hidden
        self.table = weights.table(weights.take("language_model.embed_tokens.weight", *shape))
        self.control_embeddings = self.embed(control_ids)  # [4, hidden]
        # Only four tokens can be chosen, so only four rows of the output head are kept.
        self.control_head = self.control_embeddings
        if not config.tied:
            self.control_head = weights.take(OUTPUT_HEAD, *shape)[control_ids].to(self.device, torch.float32)
        names = [f"language_model.layers.{index}" for index in range(config.layers)]
        self.inputs = nn.ModuleList(AttentionInput(weights, name, config) for name in names)
        self.outputs = nn.ModuleList(AttentionOutput(weights, name, config) for name in names)
        self.norm = Norm(weights, "language_model.norm", config.hidden, config.eps)
        exponents = torch.arange(0, config.head_size, 2) / config.head_size
        self.rates = (1 / config.rope_theta**exponents).to(self.device)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.table[torch.tensor(ids, device=self.device)].float()

    def new_kv(self, places: int) -> Tensor:
        """[layers, 2, places, kv_heads, size]. It is left unwritten, so a CPU touches pages only as they are used."""
        shape = self.config.layers, 2, places, self.config.kv_heads, self.config.head_size
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def forward(self, x: Tensor, positions: Tensor, places: Tensor, kv: Tensor, attend: Attention) -> Tensor:
        """Write each row's key and value at its place in `kv`, and return its hidden state [rows, hidden]."""
        hidden: Tensor = self.norm(self._through(range(self.config.layers), x, positions, places, kv, attend))
        return hidden

    def prefill(self, x: Tensor, spans: Sequence[Span], kv: Tensor, layers: range | None = None) -> Tensor:
        """Through all layers, or through some, giving the input of the next."""
        positions = [span.past + row for span in spans for row in range(span.rows)]
        places = [span.start + span.past + row for span in spans for row in range(span.rows)]
        where = torch.tensor([positions, places], device=self.device)
        return self._through(layers or range(self.config.layers), x, where[0], where[1], kv, sliced(spans))

    def _through(
        self, layers: range, x: Tensor, positions: Tensor, places: Tensor, kv: Tensor, attend: Attention
    ) -> Tensor:
        angles = positions[:, None, None] * self.rates  # [rows, 1, size / 2]
        cos, sin = angles.cos(), angles.sin()
        for layer in layers:
            queries, new_kv = self.inputs[layer](x, cos, sin)
            layer_kv = kv[layer]
            layer_kv.index_copy_(1, places, new_kv)
            x = self.outputs[layer](x, attend(queries, layer_kv))
        return x

    def control_logits(self, hidden: Tensor) -> Tensor:
        return (hidden[:, None] * self.control_head).sum(-1)  # Not a matmul, which a GPU may round to TF32.


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
