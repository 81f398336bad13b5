"""Decode attention over block tables, as in Flash-Decoding: programs share out a row's keys, and a second kernel joins
their results. The grid follows only the tables' shape, and a program that gets no keys ends at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workerpool.model.gpu import aligned

PROGRAMS = 1024  # Enough to fill the largest card.
FEWEST_SPLITS, MOST_SPLITS = 8, 32  # Even in a full batch, one long row must not be left to one program.
KEYS_A_SHARE = tl.constexpr(128)  # A program's share is a multiple of this.


@torch.library.custom_op("workerpool::paged_attention", mutates_args=())
def paged(queries: Tensor, kv: Tensor, positions: Tensor, tables: Tensor) -> Tensor:
    """A `Paged`: it gives what `attention.gathered` does."""
    (rows, heads, size), (block_size, kv_heads) = queries.shape, kv.shape[2:4]
    assert kv[0].is_contiguous() and kv.dtype == queries.dtype
    splits = min(max(PROGRAMS // (rows * kv_heads), FEWEST_SPLITS), MOST_SPLITS)
    splits = min(splits, triton.cdiv(tables.shape[1] * block_size, KEYS_A_SHARE.value))
    parts = queries.new_empty(rows, heads, splits, size, dtype=torch.float32)
    log_totals, attended = parts.new_empty(rows, heads, splits), queries.new_empty(queries.shape)
    positions, padded_size = positions.long(), max(16, triton.next_power_of_2(size))
    _attend[rows, kv_heads, splits](
        *(aligned(queries), kv[0], kv[1], parts, log_totals, size**-0.5),
        *(positions, positions.stride(0), tables, *tables.stride()),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        PADDED_GROUP=max(16, triton.next_power_of_2(heads // kv_heads)),
        SIZE=size,
        PADDED_SIZE=padded_size,
        BLOCK_SIZE=block_size,
        KEYS=128 // kv.itemsize,  # At a time. More would not fit in a T4's shared memory.
        num_stages=2,
    )
    _join[rows, heads](
        parts, log_totals, attended, positions, positions.stride(0), splits, size, padded_size, MOST_SPLITS
    )
    return attended


@paged.register_fake
def _(queries: Tensor, kv: Tensor, positions: Tensor, tables: Tensor) -> Tensor:
    return queries.new_empty(queries.shape)


@triton.jit
def _share(length: tl.tensor, splits: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, splits * KEYS_A_SHARE) * KEYS_A_SHARE


@triton.jit(do_not_specialize=["positions", "position_stride", "tables", "table_stride", "entry_stride"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    position_stride: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    entry_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One share of one row's keys, for all the heads that read them."""
    row, kv_head, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(positions + row * position_stride).to(tl.int32) + 1
    share = _share(length, splits)
    begin, end = split * share, tl.minimum((split + 1) * share, length)
    if begin >= end:
        return
    member, channel = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_SIZE)[None, :]
    head = (row * KV_HEADS + kv_head) * GROUP + member
    in_query = (member[:, None] < GROUP) & (channel < SIZE)
    q = tl.load(queries + head[:, None] * SIZE + channel, in_query, 0.0)

    peak = tl.full([PADDED_GROUP], float("-inf"), tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    mixed = tl.zeros([PADDED_GROUP, PADDED_SIZE], tl.float32)
    for first in range(begin, end, KEYS):
        at = first + tl.arange(0, KEYS)
        block = tl.load(tables + row * table_stride + at // BLOCK_SIZE * entry_stride, at < end, 0)
        index = block.to(tl.int64) * BLOCK_SIZE + at % BLOCK_SIZE  # A layer's KV can pass 2**31 elements.
        offsets = (index[:, None] * KV_HEADS + kv_head) * SIZE + channel
        written = (at[:, None] < end) & (channel < SIZE)  # The rest may be NaN, so it is not even loaded.
        k, v = tl.load(keys + offsets, written, 0.0), tl.load(values + offsets, written, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(at[None, :] < end, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * kept[:, None], input_precision="ieee")
        peak = new_peak
    part = head * splits + split
    tl.store(parts + part[:, None] * SIZE + channel, mixed / total[:, None], in_query)
    tl.store(log_totals + part, peak + tl.log(total), member < GROUP)


@triton.jit(do_not_specialize=["positions", "position_stride", "splits"])
def _join(
    parts: tl.tensor,
    log_totals: tl.tensor,
    attended: tl.tensor,
    positions: tl.tensor,
    position_stride: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
) -> None:
    """One head's parts, each weighted by its share of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    head = row * tl.num_programs(1) + tl.program_id(1)
    length = tl.load(positions + row * position_stride).to(tl.int32) + 1
    split, channel = tl.arange(0, PADDED_SPLITS), tl.arange(0, PADDED_SIZE)
    part, used = head * splits + split, split * _share(length, splits) < length
    logs = tl.load(log_totals + part, used, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    mixed = tl.load(parts + part[:, None] * SIZE + channel[None, :], used[:, None] & (channel[None, :] < SIZE), 0.0)
    tl.store(attended + head * SIZE + channel, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0), channel < SIZE)
