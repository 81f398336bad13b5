"""What a listener would have heard, worked out from when the audio came."""

import itertools
from collections.abc import Sequence

import msgspec

from workerpool.loadtest.client import Record

FIRST_AUDIO_SECONDS = 1  # A listener expects audio sooner than this.


class Playback(msgspec.Struct, frozen=True):
    start: float
    end: float
    stalls: list[tuple[float, float]]  # When each silence began and ended.


def play(
    chunks: Sequence[tuple[float, float]], buffer_seconds: float, open_until: float | None = None
) -> Playback | None:
    """A player starts `buffer_seconds` after its first audio. After an underrun, it waits as long after the next.

    `open_until` is for a stream that had not ended by that time, so that running out before then is a stall too.
    """
    if not chunks:
        return None
    start = runs_out = chunks[0][0] + buffer_seconds
    stalls = []
    for came, seconds in chunks:
        if came > runs_out:
            stalls.append((runs_out, came + buffer_seconds))
            runs_out = came + buffer_seconds
        runs_out += seconds
    if open_until is not None and open_until > runs_out:
        stalls.append((runs_out, open_until))
        runs_out = open_until
    return Playback(start, runs_out, stalls)


def listeners_held(records: Sequence[Record], playbacks: Sequence[Playback | None]) -> int:
    """The most listeners playing at one moment, of those who got their first audio in time and never stalled."""
    changes: list[tuple[float, int]] = []  # When the number playing changes, and by how much.
    for record, playback in zip(records, playbacks, strict=True):
        in_time = record.ttfb is not None and record.ttfb < FIRST_AUDIO_SECONDS
        if in_time and playback and not playback.stalls and not record.error:
            changes += [(playback.start, 1), (playback.end, -1)]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
