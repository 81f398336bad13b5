"""The results as one HTML page that loads nothing and runs nothing."""

from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

from workerpool.loadtest.figures import TABLES, Columns, held_sentence, number, outcome
from workerpool.loadtest.plots import legend, line_plot, timeline
from workerpool.loadtest.results import Results
from workerpool.loadtest.rung import Rung

_STAGES = {
    "queued": "Queued",
    "prefill": "Prefill",
    "waiting": "Waiting for first audio",
    "speaking": "Speaking",
    "stall": "Stall",
    "failed": "Failed",
}
_LONGEST_VALUE = 200
_HELD = "Held is the most listeners playing at one moment, of those who started in time and never stalled."
_HELD_IN_A_TRIAL = "A trial holds all of its listeners or none, and they hang up as soon as it has failed."


def render(results: Results) -> str:
    rungs = results.by_load
    loads = [rung.load for rung in rungs]
    throughput = {"Audio seconds per wall second": [rung.throughput for rung in rungs]}
    first_audio = {
        name: [getattr(rung.ttfb_ms, name) if rung.ttfb_ms else None for rung in rungs]
        for name in ("p95", "p50", "min")
    }
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Load test of {escape(results.model)}</title>
<style>{Path(__file__).with_name("report.css").read_text(encoding="utf-8")}</style>
<main>
<header><h1>workerpool load test</h1><p>{escape(results.model)} · {results.started:%Y-%m-%d %H:%M %Z}</p></header>
<p class="card held">{escape(held_sentence(results))}</p>
{_headlines(results)}
{_errors(results)}
<div class="pair">
{line_plot("Throughput", loads, throughput)}
{line_plot("First audio, in ms", loads, first_audio)}
</div>
<section class="card">
{"".join(_table(title, columns, rungs) for title, columns in TABLES.items())}
<p class="note">RTF is a request's wall time per second of its audio. A stall is a silence in a player that waits
{results.load_flags["buffer_ms"]:g} ms before it starts. {_HELD_IN_A_TRIAL if rungs[0].trial else _HELD}</p>
</section>
<section class="card">
<div class="heading"><h2>Each request</h2>{legend(_STAGES)}</div>
{"".join(f"<h3>{rung.title} <small>{_outcome(rung)}</small></h3>{timeline(rung)}" for rung in rungs)}
</section>
<section class="card"><h2>Conditions</h2>{_conditions(results)}</section>
</main>
</html>
"""


def _headlines(results: Results) -> str:
    alone, best = results.rungs[0], results.best
    sent = sum(rung.requests for rung in results.rungs)
    tiles = (
        ("Best throughput", number(best.throughput), f"audio s/s, {best.title.lower()}"),
        ("First audio", f"{alone.ttfb_ms.p50:,.0f}" if alone.ttfb_ms else "-", "ms, one alone"),
        ("Live listeners", f"{results.listeners_held:,}", "held with no stall"),
        ("Errors", f"{results.errors.total():,}", f"in {sent:,} requests"),
    )
    cards = (f'<p class="card">{name}<b>{value}</b><small>{note}</small></p>' for name, value, note in tiles)
    return f'<div class="tiles">{"".join(cards)}</div>'


def _errors(results: Results) -> str:
    items = "".join(f"<li><b>{count} failed.</b> {escape(error)}</li>" for error, count in results.errors.most_common())
    return items and f'<ul class="card errors">{items}</ul>'


def _table(title: str, columns: Columns, rungs: list[Rung]) -> str:
    head = "".join(f"<th>{name}</th>" for name in columns)
    rows = "".join(f"<tr>{''.join(f'<td>{cell(rung)}</td>' for cell in columns.values())}</tr>" for rung in rungs)
    return f'<h2>{title}</h2><div class="scroll" tabindex="0"><table><tr>{head}</tr>{rows}</table></div>'


def _outcome(rung: Rung) -> str:
    return escape(f"{rung.completed} completed, {outcome(rung)}")


def _conditions(results: Results) -> str:
    remote = results.server_flags is None
    facts = {
        "Model": escape(results.model),
        "Server": escape(results.url),
        "Workers": escape(results.worker_summary),
        "Client's machine" if remote else "Machine": escape(str(results.machine)),
        "Server flags": _flags(results.server_flags) if results.server_flags else "Not known for a running server",
        "Load flags": _flags(results.load_flags),
    }
    return f"<dl>{''.join(f'<dt>{name}</dt><dd>{value}</dd>' for name, value in facts.items())}</dl>"


def _flags(flags: Mapping[str, Any]) -> str:
    def shown(name: str, value: object) -> str:
        text = "" if value is True else f" {value}"
        return f"--{name}{text[:_LONGEST_VALUE]}{'…' if len(text) > _LONGEST_VALUE else ''}"

    given = ((name, value) for name, value in flags.items() if value is not None and value is not False)
    return " ".join(f"<code>{escape(shown(name, value))}</code>" for name, value in given)
