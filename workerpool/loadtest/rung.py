"""The ladder of loads, and the figures for one rung of it or one trial of the search for listeners."""

import statistics
from collections.abc import Sequence

import msgspec
import numpy as np

from workerpool.loadtest.client import Record
from workerpool.loadtest.playback import Playback, listeners_held, play
from workerpool.loadtest.settings import BUFFER_MS


class Spread(msgspec.Struct, frozen=True):
    min: float
    avg: float
    p50: float
    p95: float
    max: float


class Rung(msgspec.Struct, frozen=True, kw_only=True):
    """A failed request adds to the errors, the wall time and the stalls, and to no other figure."""

    requests: int
    rate: float | None  # Poisson arrivals a second, or None if all were sent at once.
    trial: bool = False  # Of the search for listeners.
    not_held: str | None = None  # Why a trial failed.
    completed: int
    errors: int
    wall_seconds: float
    audio_seconds: float
    throughput: float  # Audio seconds per wall second.
    requests_per_second: float
    real_time_factor: float | None  # A request's own wall time per second of its audio, on average.
    speed_up: float | None
    ttfb_ms: Spread | None
    stalls: int
    stalled_requests: int
    stalled_seconds: float
    listeners_held: int
    records: list[Record]
    playbacks: list[Playback | None]

    @property
    def load(self) -> str:
        return f"{self.rate:g}/s" if self.rate else str(self.requests)

    @property
    def title(self) -> str:
        return describe(self.requests, self.rate, self.trial)

    def as_trial(self, not_held: str | None) -> "Rung":
        """A trial holds all of its listeners or none."""
        held = 0 if not_held else self.requests
        return msgspec.structs.replace(self, trial=True, not_held=not_held, listeners_held=held)


def describe(requests: int, rate: float | None, trial: bool) -> str:
    if trial:
        return count_listeners(requests)
    if rate:
        return f"{requests} arriving at {rate:g} a second"
    return "One alone" if requests == 1 else f"{requests} at once"


def count_listeners(count: int) -> str:
    return f"{count:,} listener{'' if count == 1 else 's'}"


def ladder(top: int) -> list[int]:
    steps = (1, 2, 4, 8, 16, 32, 48, *(2**power for power in range(6, top.bit_length())))
    return [*(step for step in steps if step < top), top]


def summarise(
    records: Sequence[Record],
    buffer_seconds: float = BUFFER_MS / 1000,
    alone: Rung | None = None,
    rate: float | None = None,
) -> Rung:
    """`alone` is the rung of one request, against which the speed-up is measured."""
    heard = [record for record in records if record.chunks and not record.error]
    completed = sum(not record.abandoned for record in heard)
    wall = max(record.ended for record in records) - min(record.sent for record in records)
    audio = sum(record.audio_seconds for record in heard)
    factors = [(record.ended - record.sent) / record.audio_seconds for record in heard]
    playbacks = [play(record.chunks, buffer_seconds, record.ended if record.abandoned else None) for record in records]
    stalls = [playback.stalls for playback in playbacks if playback and playback.stalls]
    baseline = alone.throughput if alone else audio / wall if len(records) == 1 else None
    return Rung(
        requests=len(records),
        rate=rate,
        completed=completed,
        errors=sum(bool(record.error) for record in records),
        wall_seconds=wall,
        audio_seconds=audio,
        throughput=audio / wall,
        requests_per_second=completed / wall,
        real_time_factor=statistics.fmean(factors) if factors else None,
        speed_up=audio / wall / baseline if baseline else None,
        ttfb_ms=_spread([1000 * record.ttfb for record in heard if record.ttfb is not None]),
        stalls=sum(map(len, stalls)),
        stalled_requests=len(stalls),
        stalled_seconds=sum(end - start for own in stalls for start, end in own),
        listeners_held=listeners_held(records, playbacks),
        records=list(records),
        playbacks=playbacks,
    )


def _spread(values: list[float]) -> Spread | None:
    if not values:
        return None
    p50, p95 = map(float, np.percentile(values, (50, 95)))
    return Spread(min(values), statistics.fmean(values), p50, p95, max(values))
