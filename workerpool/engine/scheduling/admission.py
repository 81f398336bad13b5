"""Which sequences hold blocks.

A sequence that needs blocks may swap out any that rank below it. The first in rank fits alone, whatever it grows to,
so it never waits, and no mix of sequences can deadlock. A generated KV cannot be computed again from tokens, so it is
swapped to a temporary file.
"""

import io
import tempfile

from workerpool.engine.kv_cache import KVCache
from workerpool.engine.sequence import Sequence, State

STARVED_SECONDS = 30.0  # When the oldest sequence has waited this long, it ranks above new listeners until it ends.


def admit(sequences: list[Sequence], cache: KVCache, now: float) -> None:
    """Give blocks to the waiting sequences that fit. Smaller ones backfill, but never past a starved one."""
    if oldest := next((each for each in sequences if not each.is_idle), None):
        oldest.starved |= oldest.state is State.WAITING and now - oldest.served_at > STARVED_SECONDS
    ranked, backfill = _ranked(sequences), True
    for rank, sequence in enumerate(ranked):
        if backfill and sequence.state is State.WAITING:
            _admit(sequence, ranked[:rank], ranked[rank + 1 :], cache)
            backfill = bool(sequence.blocks) or not sequence.starved
        # Once a shared prefix has been prefilled, each sequence that waited for it starts from its end.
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
    """By claim on blocks, and oldest first among equals.

    The order is: playing listeners, new live ones, the starved, other new listeners, batch work, and idle sequences.
    """
    playing = {each for each in sequences if each.job.listener and each.underrun_at is not None}
    live = {each for each in sequences if each.job.listener and each.job.live} - playing
    return sorted(
        sequences, key=lambda e: (e.is_idle, e not in playing, e not in live, not e.starved, not e.job.listener)
    )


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
            cache.load(blocks, file)
        sequence.saved_kv = None


def _swap_out(sequence: Sequence, cache: KVCache) -> None:
    assert sequence.blocks
    if any(sequence.lengths):
        try:
            sequence.saved_kv = tempfile.TemporaryFile()  # noqa: SIM115 - closed when the sequence returns or ends
            cache.dump(sequence.blocks, tuple(sequence.lengths), sequence.saved_kv)
        except OSError:  # With the disk full, going over the memory budget is better than losing speech.
            sequence.saved_kv = io.BytesIO()
            cache.dump(sequence.blocks, tuple(sequence.lengths), sequence.saved_kv)
    cache.free(sequence.blocks)
    sequence.blocks = None
