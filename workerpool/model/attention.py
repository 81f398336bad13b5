"""Attention, the one operation with two bodies. Both read only each row's own stretch of the KV."""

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


def sliced(spans: Sequence[Span], device: torch.device) -> Attention:
    """One call of SDPA for each span: the CPU's body, prefill's, and the fallback anywhere."""
    masks = [_causal_mask(span, device) if span.rows > 1 else None for span in spans]

    def attend(queries: Tensor, kv: Tensor) -> Tensor:
        keys, values = kv.transpose(1, 2)[:, None]  # [1, kv_heads, places, size]
        grouped = queries.unflatten(1, (kv.shape[2], -1))  # [rows, kv_heads, group, size]
        outputs = []
        for span, mask, q in zip(spans, masks, grouped.split([span.rows for span in spans]), strict=True):
            k, v = (part.narrow(2, span.start, span.past + span.rows) for part in (keys, values))
            if mask is None:  # A group's heads pose as a sequence, so their KV is read once.
                outputs.append(scaled_dot_product_attention(q, k, v))
            else:
                k, v = (part.transpose(0, 1).expand(-1, q.shape[2], -1, -1) for part in (k, v))
                outputs.append(scaled_dot_product_attention(q.permute(1, 2, 0, 3), k, v, mask).permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1, 2).contiguous()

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


def _causal_mask(span: Span, device: torch.device) -> Tensor:
    return torch.ones(span.rows, span.past + span.rows, dtype=torch.bool, device=device).tril_(span.past)
