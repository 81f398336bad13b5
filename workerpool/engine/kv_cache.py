"""The KV, in blocks: allocated to sequences, shared between those with the same voices, and freed."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import IO

import safetensors.torch
import torch
from torch import Tensor

Lengths = tuple[int, ...]  # Positions in each branch.
Tables = list[list[int]]  # Blocks of each branch, in order.

CACHED_POSITIONS = 8192  # Of prefixes that no sequence is using.


@dataclass(eq=False)
class Prefix:
    """The start of a prompt, which depends on its voices and adapter alone. Any user may carry on filling it."""

    key: Hashable
    lengths: Lengths
    tables: Tables
    users: int = 0
    filled: bool = False


@dataclass(eq=False)
class Allocation:
    """One sequence's block tables. Each starts with its prefix's full blocks, which are never written again."""

    tables: Tables
    prefix: Prefix | None
    owned: list[int]  # The blocks that are not shared.


class KVCache:
    def __init__(self, kv: Tensor) -> None:
        """`kv` is [layers, 2, blocks, block size, kv_heads, head size]. Its last block is for padding rows."""
        self.kv, self.blocks, self.block_size = kv, kv.shape[2] - 1, kv.shape[3]
        self.hits = self.misses = 0
        self._free = list(reversed(range(self.blocks)))  # A stack, so that a CPU touches as few pages as it can.
        self._prefixes: OrderedDict[Hashable, Prefix] = OrderedDict()  # The least recently used first.

    @property
    def available(self) -> int:
        """Blocks that are free, or that hold a prefix with no users."""
        return len(self._free) + sum(len(table) for prefix in self._unused() for table in prefix.tables)

    def capacity(self, branches: int) -> int:
        """Positions that always fit for a lone sequence. A branch and its prefix each end in a partial block."""
        return (self.blocks - 2 * branches) * self.block_size

    def fits(self, lengths: Lengths, key: Hashable, prefix_lengths: Lengths, beside: Iterable[Allocation]) -> bool:
        """Whether `allocate` would succeed if only these allocations were kept."""
        beside = list(beside)
        prefixes = {each.prefix.key: each.prefix.lengths for each in beside if each.prefix} | {key: prefix_lengths}
        shared = sum(self._blocks_for(length) for each in prefixes.values() for length in each)
        return shared + sum(len(each.owned) for each in beside) + self._owned(lengths, prefix_lengths) <= self.blocks

    def allocate(self, lengths: Lengths, key: Hashable, prefix_lengths: Lengths) -> Allocation | None:
        """Tables for branches of these lengths, or None if they do not fit. With a key of None, nothing is shared."""
        prefix = self._prefixes.get(key)
        needed = self._owned(lengths, prefix_lengths)
        if not (prefix and prefix.users):
            needed += sum(map(self._blocks_for, prefix_lengths))
        if needed > self.available:
            return None
        allocation = Allocation([[] for _ in lengths], None, [])
        if key is not None:
            self.hits, self.misses = self.hits + bool(prefix), self.misses + (not prefix)
            prefix = prefix or Prefix(key, prefix_lengths, [self._take(self._blocks_for(n)) for n in prefix_lengths])
            prefix.users += 1
            self._prefixes[key] = allocation.prefix = prefix
            allocation.tables = [t[: n // self.block_size] for t, n in zip(prefix.tables, prefix_lengths, strict=True)]
        self.grow(allocation, lengths)
        return allocation

    def grow(self, allocation: Allocation, lengths: Lengths) -> bool:
        """Append blocks until the tables hold these lengths. False, with nothing changed, if there are too few."""
        missing = [max(0, self._blocks_for(n) - len(t)) for t, n in zip(allocation.tables, lengths, strict=True)]
        if any(missing) and sum(missing) > self.available:
            return False
        for table, blocks in zip(allocation.tables, map(self._take, missing), strict=True):
            table += blocks
            allocation.owned += blocks
        return True

    def free(self, allocation: Allocation) -> None:
        """No block needs clearing, since no position is read before it is written."""
        self._free += reversed(allocation.owned)
        if prefix := allocation.prefix:
            prefix.users -= 1
            self._prefixes.move_to_end(prefix.key)
            if not prefix.users and not prefix.filled:
                self._evict(prefix)
        while (self.available - len(self._free)) * self.block_size > CACHED_POSITIONS:
            self._evict(self._unused()[0])

    def copy_last_blocks(self, allocation: Allocation) -> None:
        """Copy on write: each branch continues in its own copy of its filled prefix's partial block."""
        assert allocation.prefix and allocation.prefix.filled
        for own, shared in zip(allocation.tables, allocation.prefix.tables, strict=True):
            if shared and own[len(shared) - 1] != shared[-1]:
                self.kv[:, :, own[len(shared) - 1]] = self.kv[:, :, shared[-1]]

    def write(self, table: list[int], branch: Tensor) -> None:
        """Fill a table from its start. `branch` is [layers, 2, positions, kv_heads, head size]."""
        self.kv.flatten(2, 3)[: len(branch), :, self._indices(table, branch.shape[2])] = branch.to(self.kv)

    def dump(self, allocation: Allocation, lengths: Lengths, file: IO[bytes]) -> None:
        """Write the branches for a cache with any size of block. One layer at a time needs little memory."""
        indices = list(map(self._indices, allocation.tables, lengths))
        for layer in self.kv.flatten(2, 3):
            data = safetensors.torch.save({str(number): layer[:, at].cpu() for number, at in enumerate(indices)})
            file.write(len(data).to_bytes(8) + data)
        file.flush()

    def load(self, allocation: Allocation, file: IO[bytes]) -> None:
        file.seek(0)
        for layer in self.kv.flatten(2, 3):
            for number, branch in safetensors.torch.load(file.read(int.from_bytes(file.read(8)))).items():
                layer[:, self._indices(allocation.tables[int(number)], branch.shape[1])] = branch.to(layer)

    def _take(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._evict(self._unused()[0])
        return [self._free.pop() for _ in range(count)]

    def _evict(self, prefix: Prefix) -> None:
        self._free += itertools.chain.from_iterable(self._prefixes.pop(prefix.key).tables)

    def _unused(self) -> list[Prefix]:
        return [prefix for prefix in self._prefixes.values() if not prefix.users]

    def _blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)

    def _owned(self, lengths: Lengths, prefix_lengths: Lengths) -> int:
        return sum(map(self._blocks_for, lengths)) - sum(length // self.block_size for length in prefix_lengths)

    def _indices(self, table: list[int], length: int) -> Tensor:
        starts = torch.tensor(table, dtype=torch.long, device=self.kv.device)[:, None] * self.block_size
        return (starts + torch.arange(self.block_size, device=self.kv.device)).flatten()[:length]
