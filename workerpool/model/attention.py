"""Attention over a paged KV, [layers, 2, blocks, block size, kv_heads, head size].

A block table lists one branch's blocks in order. A row reads only the positions that its branch has written, so there
is no mask through which a NaN left by another request could reach it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# (queries [rows, heads, size], one layer's KV) -> [rows, heads, size]
Attend = Callable[[Tensor, Tensor], Tensor]
# The same, given also positions [rows] and tables [rows, width]. No size in it depends on their values.
Paged = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

GATHERED_AT_ONCE = 2**15  # Positions, over all rows.


class Span(NamedTuple):
    """Consecutive rows that continue one branch."""

    table: Sequence[int]
    past: int  # Positions that the branch has already.
    rows: int = 1

    def blocks(self, block_size: int) -> int:
        """Of its table, up to its last row."""
        return -(-(self.past + self.rows) // block_size)


class Layout(NamedTuple):
    """Where the rows of one pass belong in the KV, and how they attend."""

    positions: Tensor  # [rows], in their branches
    tables: Tensor  # [rows, width]
    indices: Tensor  # [rows]: block * block size + offset
    attend: Attend


def arrays(spans: Sequence[Span], kv: Tensor, rows: int, width: int) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Each row's position [rows] and block table [rows, width]. Those past the spans use the KV's last block."""
    positions = [span.past + row for span in spans for row in range(span.rows)]
    tables, first, size = np.full((rows, width), kv.shape[2] - 1, np.int32), 0, kv.shape[3]
    for span in spans:
        count = span.blocks(size)
        assert count <= len(span.table), "a branch has outgrown its blocks"
        tables[first : first + span.rows, :count] = span.table[:count]
        first += span.rows
    return np.array(positions + [0] * (rows - first), np.int64), tables


def for_spans(spans: Sequence[Span], kv: Tensor) -> Layout:
    rows, width = sum(span.rows for span in spans), max(span.blocks(kv.shape[3]) for span in spans)
    positions, tables = (torch.from_numpy(each).to(kv.device) for each in arrays(spans, kv, rows, width))
    return for_rows(positions, tables, kv, None)


def for_rows(positions: Tensor, tables: Tensor, kv: Tensor, paged: Paged | None) -> Layout:
    """Without `paged`, attention waits for the host and takes a span at a time, which suits long ones."""
    attend = (lambda queries, kv: paged(queries, kv, positions, tables)) if paged else _by_span(positions, tables)
    return Layout(positions, tables, _indices(positions, tables, kv), attend)


def gathered(queries: Tensor, kv: Tensor, positions: Tensor, tables: Tensor) -> Tensor:
    """The plain `Paged`. It copies all that the tables could hold, with a row's own position in place of later ones."""
    size, outputs = kv.shape[2], []
    offsets = torch.arange(tables.shape[1] * size, device=kv.device)
    at_once = max(1, GATHERED_AT_ONCE // len(offsets))
    for q, last, table in zip(*(each.split(at_once) for each in (queries, positions[:, None], tables)), strict=True):
        read = torch.minimum(offsets, last)  # [rows, length]
        indices = table.gather(1, read // size).long() * size + read % size
        keys, values = kv.flatten(1, 2)[:, indices].transpose(2, 3)  # [rows, kv_heads, length, size]
        mask = (offsets <= last)[:, None, None]
        outputs.append(
            scaled_dot_product_attention(q.unflatten(1, (kv.shape[3], -1)), keys, values, mask).flatten(1, 2)
        )
    return torch.cat(outputs).contiguous()


def _indices(positions: Tensor, tables: Tensor, kv: Tensor) -> Tensor:
    size = kv.shape[3]
    return tables.gather(1, positions[:, None] // size)[:, 0].long() * size + positions % size


def _spans(positions: Tensor, tables: Tensor) -> list[Span]:
    at, blocks = positions.cpu().numpy(), tables.cpu().numpy()
    goes_on = (at[1:] == at[:-1] + 1) & (blocks[1:] == blocks[:-1]).all(1)
    edges = [0, *(np.flatnonzero(~goes_on) + 1).tolist(), len(at)]
    return [Span(blocks[first].tolist(), int(at[first]), end - first) for first, end in itertools.pairwise(edges)]


def _by_span(positions: Tensor, all_tables: Tensor) -> Attend:
    """One call of SDPA for each span, on a copy of its blocks."""
    causal_mask = functools.cache(_causal_mask)  # Every layer takes the same masks.

    @functools.cache  # Not before it is called, since our CPU kernel reads the layout's own tables.
    def prepare(size: int) -> tuple[list[Span], list[Tensor]]:
        spans = _spans(positions, all_tables)
        return spans, [torch.tensor(span.table[: span.blocks(size)], device=positions.device) for span in spans]

    def attend(queries: Tensor, kv: Tensor) -> Tensor:
        spans, tables = prepare(kv.shape[2])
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
