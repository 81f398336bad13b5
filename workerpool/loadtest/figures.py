"""The figures, as text, for the terminal and the report alike."""

from collections.abc import Callable

from workerpool.loadtest.playback import FIRST_AUDIO_SECONDS
from workerpool.loadtest.results import Results
from workerpool.loadtest.rung import Rung, count_listeners
from workerpool.loadtest.settings import HEARD_SECONDS

Columns = dict[str, Callable[[Rung], str]]


def number(value: float | None, unit: str = "") -> str:
    """About three significant digits, and never an exponent."""
    if value is None:
        return "-"
    decimals = 0 if value >= 100 or not value else 1 if value >= 10 else 2 if value >= 0.1 else 3
    return f"{value:,.{decimals}f}{unit}"


def held_sentence(results: Results) -> str:
    """How many listeners the server held, and on what terms."""
    held, terms = results.listeners_held, f"first audio under {FIRST_AUDIO_SECONDS} s"
    if not results.rungs[0].trial:
        if not held:
            return f"This server held no listener: no request had {terms} and played without a stall."
        return f"This server held {count_listeners(held)} at once, with {terms} and no stall."
    failure = next((rung.not_held for rung in results.rungs if rung.requests == held + 1), None)
    if not held:
        return f"This server held no listener: even with one alone, {failure}."
    above = f"with {held + 1:,}, {failure}" if failure else "it may hold more"
    return f"This server held {count_listeners(held)} for {HEARD_SECONDS} s, with p95 {terms} and no stall; {above}."


def outcome(rung: Rung) -> str:
    if rung.trial:
        return f"not held, since {rung.not_held}" if rung.not_held else "held"
    return f"{rung.stalled_requests} stalled, {rung.errors} failed"


def _ttfb(statistic: str) -> Callable[[Rung], str]:
    return lambda rung: f"{getattr(rung.ttfb_ms, statistic):,.0f}" if rung.ttfb_ms else "-"


TABLES: dict[str, Columns] = {
    "Throughput": {
        "Load": lambda rung: rung.load,
        "Completed": lambda rung: str(rung.completed),
        "Errors": lambda rung: str(rung.errors),
        "Wall s": lambda rung: number(rung.wall_seconds),
        "Audio s": lambda rung: number(rung.audio_seconds),
        "Audio s/s": lambda rung: number(rung.throughput),
        "Req/s": lambda rung: number(rung.requests_per_second),
        "RTF": lambda rung: number(rung.real_time_factor),
        "Speed-up": lambda rung: number(rung.speed_up, "x"),
    },
    "TTFB in ms, and playback": {
        "Load": lambda rung: rung.load,
        **{statistic: _ttfb(statistic) for statistic in ("min", "avg", "p50", "p95", "max")},
        "Stalls": lambda rung: str(rung.stalls),
        "Stalled s": lambda rung: number(rung.stalled_seconds),
        "Held": lambda rung: str(rung.listeners_held),
    },
}
