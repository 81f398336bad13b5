"""Attention, with a body for each kind of step. All read only each row's own stretch of the KV."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from workerpool.model import kernels

# (queries [rows, heads, size], one layer's KV [2, places, kv_heads, size]) -> [rows, heads, size]
Attention = Callable[[Tensor, Tensor], Tensor]


class Span(NamedTuple):
    """Consecutive rows that continue one sequence."""

    start: int  # Where the sequence lives in the KV.
    past: int  # How much of it is there already.
    rows: int = 1


def sliced(spans: Sequence[Span]) -> Attention:
    """One call of SDPA for each span: prefill's body, and the fallback anywhere."""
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


def stepwise(spans: Sequence[Span], kv: Tensor) -> Attention:
    """For rows of one position each: our kernel where it takes this KV, since SDPA costs a call for each row."""
    if kv.device.type != "cpu" or kv.dtype != torch.float32 or not kernels.available():
        return sliced(spans)
    assert all(span.rows == 1 and 0 <= span.start <= span.start + span.past < kv.shape[-3] for span in spans)
    table = torch.tensor([(span.start, span.past + 1) for span in spans])

    def attend(queries: Tensor, kv: Tensor) -> Tensor:
        assert kv.is_contiguous() and queries.dtype == kv.dtype and len(queries) == len(table)
        queries = queries.contiguous()
        output = torch.empty_like(queries)
        addresses = queries.data_ptr(), kv.data_ptr(), table.data_ptr(), output.data_ptr()
        kernels.library().attend(*addresses, *queries.shape, *kv.shape[1:3], torch.get_num_threads())
        return output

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
