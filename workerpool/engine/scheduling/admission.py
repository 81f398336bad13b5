"""Which sequences hold blocks.

A sequence that needs blocks may swap out any that rank below it. The first in rank fits alone, whatever it grows to,
so it never waits, and no mix of sequences can deadlock. A generated KV cannot be computed again from tokens, so it is
swapped to a temporary file.
"""

import io
import tempfile

from workerpool.engine.kv_cache import KVCache
from workerpool.engine.sequence import Sequence, State


def admit(sequences: list[Sequence], cache: KVCache) -> None:
    """Give blocks to the waiting sequences that fit. Later ones may pass one that does not, until it needs theirs."""
    ranked = _ranked(sequences)
    for rank, sequence in enumerate(ranked):
        if sequence.state is State.WAITING:
            _admit(sequence, ranked[:rank], ranked[rank + 1 :], cache)
        blocks = sequence.blocks
        if blocks and blocks.prefix and blocks.prefix.filled and not any(sequence.lengths):
            cache.copy_last_blocks(blocks)
            sequence.lengths = list(sequence.prefix_lengths)


def grow(batch: list[Sequence], sequences: list[Sequence], cache: KVCache) -> list[Sequence]:
    """Append the blocks that a decode step needs. Returns the batch, less any that had to be swapped out."""
    for sequence in batch:
        while sequence.blocks and not cache.grow(sequence.blocks, sequence.next_lengths):
            _swap_out(next(each for each in reversed(_ranked(sequences)) if each.blocks), cache)
    return [sequence for sequence in batch if sequence.blocks]


def _ranked(sequences: list[Sequence]) -> list[Sequence]:
    """Listeners, then batch work, then those that cannot run anyway. Within each, the oldest first."""
    return sorted(sequences, key=lambda each: (each.is_idle, not each.job.listener))


def _admit(sequence: Sequence, above: list[Sequence], below: list[Sequence], cache: KVCache) -> None:
    key, prefix_lengths = (None, ()) if sequence.saved_kv else (sequence.prefix_key, sequence.prefix_lengths)
    wanted = sequence.expected_lengths, key, prefix_lengths
    while not (blocks := cache.allocate(*wanted)):
        if not cache.fits(*wanted, beside=[each.blocks for each in above if each.blocks]):
            return
        _swap_out(next(each for each in reversed(below) if each.blocks), cache)
    sequence.blocks = blocks
    if sequence.saved_kv:
        with sequence.saved_kv as file:
            file.seek(0)
            cache.load(blocks, file.read())
        sequence.saved_kv = None


def _swap_out(sequence: Sequence, cache: KVCache) -> None:
    assert sequence.blocks
    if any(sequence.lengths):
        dumped = cache.dump(sequence.blocks, tuple(sequence.lengths))
        try:
            sequence.saved_kv = tempfile.TemporaryFile()  # noqa: SIM115 - closed when the sequence returns or ends
            sequence.saved_kv.write(dumped)
            sequence.saved_kv.flush()
        except OSError:  # With the disk full, going over the memory budget is better than losing speech.
            sequence.saved_kv = io.BytesIO(dumped)
    cache.free(sequence.blocks)
    sequence.blocks = None
