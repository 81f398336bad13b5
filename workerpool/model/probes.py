"""Each part of the model run on fixed inputs, to compare it in two weight formats."""

import torch
from torch import Tensor
from torch.nn import functional

from workerpool.model import attention
from workerpool.model.codec import Codec
from workerpool.model.diffusion import DiffusionHead
from workerpool.model.language import Embedding, Stack

TOKENS, FRAMES, STEPS, CFG_SCALE = 16, 8, 10, 1.3


def text(embed: Embedding, tokens: int = TOKENS) -> Tensor:
    """[tokens, hidden]. Real embeddings raise a trained model's outliers, and a low id is a common token."""
    return embed.forward([(262 + 37 * at) % len(embed.table) for at in range(tokens)])


def latents(size: int, scale: Tensor, bias: Tensor) -> Tensor:
    """[1, FRAMES, size], spread as those of speech are."""
    return _noise(1, FRAMES, size).to(scale.device) / scale - bias


def run_stack(stack: Stack, x: Tensor) -> Tensor:
    kv = x.new_zeros(len(stack.inputs), 2, 1, len(x), stack.config.kv_heads, stack.config.head_size)
    y: Tensor = stack(x, attention.for_spans([attention.Span([0], 0, len(x))], kv), kv)
    return y


def run_head(head: DiffusionHead, hidden: Tensor) -> Tensor:
    pairs = hidden.unflatten(0, (-1, 2))
    cfg_scale, steps = torch.full([len(pairs)], CFG_SCALE), torch.full([len(pairs)], STEPS)
    noise = functional.pad(_noise(len(pairs), 1, head.step.first.inputs), (0, 0, 0, STEPS))
    latent: Tensor = head(noise, pairs, cfg_scale, steps)
    return latent


def run_codec(codec: Codec, x: Tensor) -> Tensor:
    y: Tensor = codec(x, x.new_zeros(len(x), codec.state_size))[0]
    return y


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
