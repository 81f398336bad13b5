"""The search for the most listeners that a server holds: which count to try next, and whether a trial passes."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workerpool.loadtest.client import Client, Record
from workerpool.loadtest.playback import FIRST_AUDIO_SECONDS, play
from workerpool.loadtest.settings import ARRIVAL_SECONDS, HEARD_SECONDS

# The p95 rule alone would pass a trial in which a few listeners wait for the others to finish.
LONGEST_WAIT_SECONDS = 5
CHECK_SECONDS = 1  # Checking takes time from a server in the same process.


def next_count(held: Mapping[int, bool], top: int) -> int | None:
    """Double until a trial fails, then bisect. `held` has the outcome of each count so far. None ends the search."""
    most_held = max((count for count in held if held[count]), default=0)
    failed = [count for count in held if not held[count]]
    count = (most_held + min(failed)) // 2 if failed else min(max(1, 2 * most_held), top)
    return count if count > most_held else None


def why_not_held(records: Sequence[Record], buffer_seconds: float, now: float) -> str | None:
    """Why these listeners are not all held, if that is certain by `now`. Some of them may still be listening."""
    waits = []
    for record in records:
        if record.error:
            return "a request failed"
        playback = play(record.chunks, buffer_seconds, open_until=None if record.ended else now)
        if playback and playback.stalls:
            return "a listener's playback stalled"
        if record.ended and round(record.audio_seconds, 3) < HEARD_SECONDS:
            return f"a stream ended after {record.audio_seconds:.1f} s, short of the {HEARD_SECONDS} s needed"
        waits.append(now - record.sent if record.ttfb is None else record.ttfb)
    if np.percentile(waits, 95) >= FIRST_AUDIO_SECONDS:
        return f"p95 first audio was over {FIRST_AUDIO_SECONDS} s"
    if max(waits) >= LONGEST_WAIT_SECONDS:
        return f"a listener waited over {LONGEST_WAIT_SECONDS} s for first audio"
    return None


async def run_trial(
    client: Client, texts: Sequence[str], audio: Sequence[bytearray] | None, buffer_seconds: float, **options: Any
) -> tuple[list[Record], str | None]:
    """One listener for each text, and why they were not held. Once that is certain, the rest hang up."""
    arrivals = [ARRIVAL_SECONDS * index / len(texts) for index in range(len(texts))]
    sending = asyncio.create_task(client.send(texts, arrivals, audio, **options))
    failure = None
    try:
        while not failure and not sending.done():
            await asyncio.wait([sending], timeout=CHECK_SECONDS)
            if len(client.records) == len(texts):
                failure = why_not_held(client.records, buffer_seconds, time.perf_counter() - client.began)
    finally:
        sending.cancel()
        await asyncio.wait([sending])
    with contextlib.suppress(asyncio.CancelledError):
        sending.result()  # Raises an unexpected error, if there was one.
    return client.records, failure
