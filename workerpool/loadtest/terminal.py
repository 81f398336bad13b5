"""What the load mode prints: progress on standard error, figures on standard output."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from workerpool.loadtest.figures import TABLES, held_sentence, number, outcome
from workerpool.loadtest.results import Results
from workerpool.loadtest.rung import Rung

REFRESH_SECONDS = 1  # Drawing takes time from a server on the same cores.
LOG_SECONDS = 15  # The same, where each refresh is a new line.
MOST_ERRORS = 5


class Terminal:
    def __init__(self) -> None:
        self._out = Console(markup=False, highlight=False, emoji=False)
        self._err = Console(markup=False, highlight=False, emoji=False, stderr=True)

    def say(self, line: str) -> None:
        self._out.print("".join(char if char.isprintable() else " " for char in line), soft_wrap=True)

    @contextlib.asynccontextmanager
    async def progress(self, status: Callable[[], str]) -> AsyncIterator[None]:
        began = time.monotonic()

        async def refresh(show: Callable[[Text], object], seconds: float) -> None:
            while True:
                show(Text(f"{status()} ({time.monotonic() - began:.0f} s)", style="dim"))
                await asyncio.sleep(seconds)

        with contextlib.ExitStack() as stack:
            if self._err.is_terminal:
                live = stack.enter_context(Live(console=self._err, auto_refresh=False, transient=True))
                task = asyncio.create_task(refresh(lambda line: live.update(line, refresh=True), REFRESH_SECONDS))
            else:
                task = asyncio.create_task(refresh(self._err.print, LOG_SECONDS))
            stack.callback(task.cancel)
            yield

    def conditions(self, results: Results) -> None:
        self.say(f"Testing {results.model} at {results.url}. Workers: {results.worker_summary}.")

    def rung(self, rung: Rung) -> None:
        ttfb = f"{rung.ttfb_ms.p50:,.0f} ms" if rung.ttfb_ms else "-"
        self.say(f"{rung.title}: {number(rung.throughput)} audio s/s, median TTFB {ttfb}, {outcome(rung)}")

    def results(self, results: Results) -> None:
        self._out.line()
        self.say(held_sentence(results))
        for title, columns in TABLES.items():
            heads = (Column(name, justify="right", overflow="fold") for name in columns)
            table = Table(*heads, title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
            for rung in results.by_load:
                table.add_row(*(cell(rung) for cell in columns.values()))
            self._out.print(table, new_line_start=True)
        self.say(f"Best throughput: {number(results.best.throughput)} audio s/s ({results.best.title.lower()})")
        for error, count in results.errors.most_common(MOST_ERRORS):
            self.say(f"{count} failed. {error}")
