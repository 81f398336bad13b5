"""What a listener would have heard, worked out from when the audio came."""

import itertools
from collections.abc import Sequence

import msgspec

from workerpool.loadtest.client import Record


class Playback(msgspec.Struct, frozen=True):
    start: float
    end: float
    stalls: list[tuple[float, float]]  # When each silence began and ended.


def play(chunks: Sequence[tuple[float, float]], buffer_seconds: float) -> Playback | None:
    """A player starts `buffer_seconds` after its first audio. When it runs dry, it waits as long after the next."""
    if not chunks:
        return None
    start = runs_dry = chunks[0][0] + buffer_seconds
    stalls = []
    for came, seconds in chunks:
        if came > runs_dry:
            stalls.append((runs_dry, came + buffer_seconds))
            runs_dry = came + buffer_seconds
        runs_dry += seconds
    return Playback(start, runs_dry, stalls)


def listeners_held(records: Sequence[Record], playbacks: Sequence[Playback | None]) -> int:
    """The most listeners playing at one moment, while no request that stalls or fails was under way."""
    changes: list[tuple[float, int, int]] = []  # When, and by how much the happy and the unhappy change.
    for record, playback in zip(records, playbacks, strict=True):
        if playback and not playback.stalls and not record.error:
            changes += [(playback.start, 1, 0), (playback.end, -1, 0)]
        else:
            changes += [(record.sent, 0, 1), (max(record.ended, playback.end if playback else 0), 0, -1)]
    most = happy = unhappy = 0
    for _, moment in itertools.groupby(sorted(changes), key=lambda change: change[0]):
        for _, more_happy, more_unhappy in moment:
            happy, unhappy = happy + more_happy, unhappy + more_unhappy
        if not unhappy:
            most = max(most, happy)
    return most
