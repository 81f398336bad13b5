"""Attention over a paged KV, [layers, 2, blocks, block size, kv_heads, head size].

A block table lists one branch's blocks in order. A row reads only the positions that its branch has written, so there
is no mask through which a NaN left by another request could reach it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# (queries [rows, heads, size], one layer's KV) -> [rows, heads, size]
Attend = Callable[[Tensor, Tensor], Tensor]


class Span(NamedTuple):
    """Consecutive rows that continue one branch."""

    table: Sequence[int]
    past: int  # Positions that the branch has already.
    rows: int = 1


class Layout(NamedTuple):
    """Where the rows of one pass belong in the KV, and how they attend."""

    positions: Tensor  # [rows], in their branches
    tables: Tensor  # [rows, width]
    indices: Tensor  # [rows]: block * block size + offset
    attend: Attend


def for_spans(spans: Sequence[Span], kv: Tensor) -> Layout:
    positions, tables = upload(spans, kv)
    return Layout(positions, tables, _indices(positions, tables, kv), _by_span(lambda: spans, kv))


def upload(spans: Sequence[Span], kv: Tensor, width: int = 0) -> tuple[Tensor, Tensor]:
    """Each row's position [rows] and block table [rows, at least `width`], as the two functions below take them."""
    counts = [_blocks(span, kv) for span in spans]
    tables = np.zeros((len(spans), max(width, *counts)), np.int32)
    for padded, span, count in zip(tables, spans, counts, strict=True):
        assert count <= len(span.table), "a branch has outgrown its blocks"
        padded[:count] = span.table[:count]
    positions = torch.tensor([span.past + row for span in spans for row in range(span.rows)], device=kv.device)
    return positions, torch.from_numpy(tables.repeat([span.rows for span in spans], 0)).to(kv.device)


def for_rows(positions: Tensor, tables: Tensor, kv: Tensor) -> Layout:
    """Each row is a span of its own."""
    attend = _by_span(lambda: list(map(Span, tables.tolist(), positions.tolist())), kv)
    return Layout(positions, tables, _indices(positions, tables, kv), attend)


def for_cuda_graph(positions: Tensor, tables: Tensor, kv: Tensor) -> Layout:
    """FlashAttention's paged kernel, in which no shape depends on the rows' lengths."""
    from torch.nn.attention.varlen import varlen_attn

    starts = torch.arange(len(tables) + 1, dtype=torch.int32, device=kv.device)
    longest, lengths = tables.shape[1] * kv.shape[3], (positions + 1).int()

    def attend(queries: Tensor, kv: Tensor) -> Tensor:
        output = varlen_attn(
            queries, kv[0], kv[1], starts, None, 1, longest, seqused_k=lengths, block_table=tables, enable_gqa=True
        )
        assert isinstance(output, Tensor)
        return output

    return Layout(positions, tables, _indices(positions, tables, kv), attend)


def _blocks(span: Span, kv: Tensor) -> int:
    return -(-(span.past + span.rows) // kv.shape[3])


def _indices(positions: Tensor, tables: Tensor, kv: Tensor) -> Tensor:
    size = kv.shape[3]
    return tables.gather(1, positions[:, None] // size)[:, 0].long() * size + positions % size


def _by_span(list_spans: Callable[[], Sequence[Span]], kv: Tensor) -> Attend:
    """One call of SDPA for each span, on a copy of its blocks."""
    causal_mask = functools.cache(_causal_mask)  # Every layer takes the same masks.

    @functools.cache  # Not before it is called, since our CPU kernel reads the layout's own tables.
    def prepare() -> tuple[Sequence[Span], list[Tensor]]:
        spans = [span for span in list_spans() if span.rows]
        return spans, [torch.tensor(span.table[: _blocks(span, kv)], device=kv.device) for span in spans]

    def attend(queries: Tensor, kv: Tensor) -> Tensor:
        spans, tables = prepare()
        group = queries.shape[1] // kv.shape[3]
        # The heads that share a key become further rows, so that it is read once: [1, kv_heads, rows * group, size].
        folded = queries.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)[None]
        outputs = []
        for span, table, q in zip(spans, tables, folded.split([span.rows * group for span in spans], 2), strict=True):
            branch = kv.index_select(1, table).flatten(1, 2)[:, : span.past + span.rows]
            keys, values = branch.transpose(1, 2)[:, None]  # [1, kv_heads, positions, size]
            mask = causal_mask(span.past, span.rows, group, q.dtype, q.device) if span.rows > 1 else None
            outputs.append(scaled_dot_product_attention(q, keys, values, mask))
        attended: Tensor = torch.cat(outputs, 2)[0].unflatten(1, (-1, group))
        return attended.transpose(0, 1).flatten(1, 2).contiguous()

    return attend


def _causal_mask(past: int, rows: int, group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    mask = torch.full((rows, past + rows), -torch.inf, dtype=dtype, device=device)
    return mask.triu_(past + 1).repeat_interleave(group, 0)
