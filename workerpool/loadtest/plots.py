"""The report's drawings, as markup that needs no script."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from workerpool.loadtest.client import Record
from workerpool.loadtest.figures import number
from workerpool.loadtest.playback import Playback
from workerpool.loadtest.rung import Rung

WIDTH, HEIGHT = 440, 250
LEFT, RIGHT, TOP, BOTTOM = 56, 432, 20, 206
TIMELINE_PIXELS = 420  # Rows get thinner to fit in this, down to a least height.


def ticks(most: float) -> list[float]:
    """A few round numbers from 0 to `most` or just past it."""
    rough = (most or 1) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * index for index in range(math.ceil((most or 1) / step) + 1)]


def line_plot(title: str, loads: Sequence[str], series: Mapping[str, Sequence[float | None]]) -> str:
    """Each series against load. The first has its values written beside its points."""
    marks = ticks(max((value or 0 for values in series.values() for value in values), default=0))
    xs = [LEFT + (RIGHT - LEFT) * (index + 0.5) / len(loads) for index in range(len(loads))]

    def y(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * value / marks[-1]

    parts = []
    for mark in marks:
        parts.append(f'<path class="grid" d="M{LEFT} {y(mark):.1f}H{RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(mark) + 4:.1f}" class="end">{mark:,.10g}</text>')
    parts += [f'<text x="{x:.1f}" y="{BOTTOM + 18}">{escape(load)}</text>' for x, load in zip(xs, loads, strict=True)]
    parts.append(f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 6}">Load</text>')
    for index, (name, values) in reversed(list(enumerate(series.items()))):
        points = [(x, y(value), number(value)) for x, value in zip(xs, values, strict=True) if value is not None]
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y, _ in points)
        parts.append(f'<g class="series s{index}"><polyline points="{line}"/>')
        for x, top, label in points:
            parts.append(f'<circle cx="{x:.1f}" cy="{top:.1f}" r="3.5"><title>{escape(name)}: {label}</title></circle>')
            if index == 0:
                parts.append(f'<text x="{x:.1f}" y="{top - 9:.1f}">{label}</text>')
        parts.append("</g>")
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    key = legend({f"s{index}": name for index, name in enumerate(series)})
    return f'<figure class="card"><figcaption><h2>{escape(title)}</h2>{key}</figcaption>{svg}</figure>'


def legend(names: Mapping[str, str]) -> str:
    items = "".join(f'<li><i class="{style}"></i>{escape(name)}</li>' for style, name in names.items())
    return f'<ul class="legend">{items}</ul>'


def timeline(rung: Rung) -> str:
    """A row for each request, on the rung's clock."""
    requests = list(zip(rung.records, rung.playbacks, strict=True))
    if not rung.rate and not rung.trial:  # They were sent together, so the order in which they were heard says more.
        requests.sort(key=lambda request: request[1].start if request[1] else math.inf)
    rows = [_spans(record, playback) for record, playback in requests]
    marks = ticks(max(end for row in rows for _, _, end in row))
    pitch = max(3, min(16, TIMELINE_PIXELS // len(rows)))
    height = pitch * len(rows)

    def percent(seconds: float) -> str:
        return f"{100 * seconds / marks[-1]:.2f}%"

    parts = []
    for mark in marks:
        parts.append(f'<line class="grid" x1="{percent(mark)}" x2="{percent(mark)}" y2="{height + 4}"/>')
        parts.append(f'<text x="{percent(mark)}" y="{height + 18}">{mark:,.10g} s</text>')
    for index, ((record, _), row) in enumerate(zip(requests, rows, strict=True)):
        parts.append(f'<g class="request"><title>{escape(_tooltip(record))}</title>')
        for kind, start, end in row:
            thick = 0.8 * pitch * (0.45 if kind == "stall" else 1)  # A stall leaves the stage under it in view.
            place = f'x="{percent(start)}" y="{index * pitch + 0.8 * pitch - thick:.1f}"'
            parts.append(f'<rect class="{kind}" {place} width="{percent(end - start)}" height="{thick:.1f}"/>')
        parts.append("</g>")
    label = f"Timeline of {escape(rung.title.lower())}"
    return f'<svg class="timeline" height="{height + 24}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _spans(record: Record, playback: Playback | None) -> list[tuple[str, float, float]]:
    if not playback:
        return [("queued" if record.abandoned else "failed", record.sent, record.ended)]
    # The server gives durations. Laid end to end from the sending, they may not pass the first audio.
    first_audio = record.chunks[0][0]
    admitted = min(record.sent + (record.queue_seconds or 0), first_audio)
    prefilled = min(admitted + (record.prefill_seconds or 0), first_audio)
    return [
        ("queued", record.sent, admitted),
        ("prefill", admitted, prefilled),
        ("waiting", prefilled, first_audio),
        ("failed" if record.error else "speaking", first_audio, record.ended),
        *(("stall", start, end) for start, end in playback.stalls),
    ]


def _tooltip(record: Record) -> str:
    heard = (
        "No audio"
        if record.ttfb is None
        else f"TTFB {1000 * record.ttfb:,.0f} ms, {record.audio_seconds:.2f} s of audio"
    )
    outcome = record.error or heard + (", then hung up" if record.abandoned else "")
    return f"{outcome}\n{record.text[:200]}"
