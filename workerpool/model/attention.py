"""Attention, the one operation with two bodies. Both read only each row's own stretch of the KV."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# (queries [rows, heads, size], one layer's KV [2, places, kv_heads, size]) -> [rows, heads, size]
Attention = Callable[[Tensor, Tensor], Tensor]


class Span(NamedTuple):
    """Consecutive rows that continue one sequence."""

    start: int  # Where the sequence lives in the KV.
    past: int  # How much of it is there already.
    rows: int = 1


def sliced(spans: Sequence[Span]) -> Attention:
    """One call of SDPA for each span: the CPU's body, prefill's, and the fallback anywhere."""
    causal_mask = functools.cache(_causal_mask)  # Every layer takes the same.

    def attend(queries: Tensor, kv: Tensor) -> Tensor:
        keys, values = kv.transpose(1, 2)[:, None]  # [1, kv_heads, places, size]
        group = queries.shape[1] // kv.shape[2]
        # The heads that share a key pose as further rows, so that it is read once: [1, kv_heads, rows * group, size].
        folded = queries.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)[None]
        outputs = []
        for span, q in zip(spans, folded.split([span.rows * group for span in spans], 2), strict=True):
            k, v = (part.narrow(2, span.start, span.past + span.rows) for part in (keys, values))
            mask = causal_mask(span, group, q.dtype, q.device) if span.rows > 1 else None
            outputs.append(scaled_dot_product_attention(q, k, v, mask))
        attended: Tensor = torch.cat(outputs, 2)[0].unflatten(1, (-1, group))
        return attended.transpose(0, 1).flatten(1, 2).contiguous()

    return attend


def fused(starts: Tensor, lengths: Tensor, longest: int) -> Attention:
    """One kernel for rows of one position each, with no shape that depends on their lengths. CUDA only."""
    from torch.nn.attention.varlen import varlen_attn

    rows = torch.arange(len(starts) + 1, dtype=torch.int32, device=starts.device)
    # With seqused_k, FlashAttention takes cu_seq_k as plain offsets, in any order.
    offsets, used = torch.cat([starts, starts[-1:] + lengths[-1:]]).int(), lengths.int()

    def attend(queries: Tensor, kv: Tensor) -> Tensor:
        output = varlen_attn(queries, kv[0], kv[1], rows, offsets, 1, longest, seqused_k=used, enable_gqa=True)
        assert isinstance(output, Tensor)
        return output

    return attend


def _causal_mask(span: Span, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    hidden = torch.full((span.rows, span.past + span.rows), -torch.inf, dtype=dtype, device=device)
    return hidden.triu_(span.past + 1).repeat_interleave(group, 0)
