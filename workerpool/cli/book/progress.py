"""The bar that shows the chapter, the audio made and the time left. A log gets a line for each chapter."""

import time
from typing import Self

from rich.progress import TextColumn

from workerpool.book.document import Piece
from workerpool.cli.bar import progress_bar
from workerpool.cli.book.report import clock, printable
from workerpool.cli.output import tell
from workerpool.text.duration import usual_seconds

_TITLE_CHARS = 24


class BookProgress:
    """Work is counted in expected seconds of speech. A piece that was stored already does not count as speed."""

    def __init__(self, expected_seconds: float) -> None:
        self.made_seconds = 0.0  # With retakes, and the pieces that are being spoken.
        self._total = self._left = expected_seconds
        self._finished_expected = self._finished_made = 0.0  # Of the pieces that this run has spoken.
        self._began: float | None = None
        self._last_audio = 0.0
        self._bar = progress_bar(TextColumn("{task.fields[figures]}"))
        self._task = self._bar.add_task("starting", total=None, figures="")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def speed(self) -> float | None:
        """Expected seconds of speech made in a second."""
        if self._began is None or self._last_audio <= self._began or self.made_seconds <= 0:
            return None
        return self.made_seconds / self._pace / (self._last_audio - self._began)

    def stage(self, name: str) -> None:
        self._bar.update(self._task, description=name)

    def chapter(self, number: int, count: int, title: str) -> None:
        self._began = self._began or time.monotonic()
        self.stage(name := f"chapter {number}/{count} {printable(title):.{_TITLE_CHARS}}")
        if self._bar.disable:
            tell(f"At {name}: {self._figures()}")

    def audio_made(self, seconds: float) -> None:
        self.made_seconds += seconds
        self._last_audio = time.monotonic()
        self._show()

    def piece_done(self, piece: Piece, made_seconds: float) -> None:
        self._left -= (expected := usual_seconds(piece.text))
        if made_seconds:
            self._finished_expected += expected
            self._finished_made += made_seconds
        self._show()

    @property
    def _pace(self) -> float:
        """Seconds of audio for each expected second."""
        return self._finished_made / self._finished_expected if self._finished_made else 1

    @property
    def _unspoken(self) -> float:
        return max(0, self._left - (self.made_seconds - self._finished_made) / self._pace)

    def _figures(self) -> str:
        left = f", {clock(self._unspoken / speed)} left" if (speed := self.speed) else ""
        return f"{clock(self.made_seconds)} made{left}"

    def _show(self) -> None:
        if not self._bar.disable:
            done = self._total - self._unspoken
            self._bar.update(self._task, completed=done, total=self._total, figures=self._figures())
