"""The tables of figures, as text, for the terminal and the report alike."""

from collections.abc import Callable

from workerpool.loadtest.rung import Rung

Columns = dict[str, Callable[[Rung], str]]


def number(value: float | None, unit: str = "") -> str:
    """About three significant digits, and never an exponent."""
    if value is None:
        return "-"
    decimals = 0 if value >= 100 or not value else 1 if value >= 10 else 2 if value >= 0.1 else 3
    return f"{value:,.{decimals}f}{unit}"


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
