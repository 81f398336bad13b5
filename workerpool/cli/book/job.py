"""One run: pieces are spoken while the chapters before them are mastered."""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass, field

from workerpool.audio.whisper import Whisper
from workerpool.book.document import Book, Piece
from workerpool.book.making import Kept, Maker
from workerpool.book.outputs import Output
from workerpool.book.recipes import Recipes, cast
from workerpool.book.store import Store
from workerpool.cli.book.engines import Local, Server
from workerpool.cli.book.progress import BookProgress
from workerpool.options import Options


@dataclass
class Job:
    book: Book
    numbers: list[int]  # Of the chosen chapters.
    redo: set[Piece]
    options: Options
    engine: Local | Server
    whisper: Whisper | None
    store: Store
    progress: BookProgress
    maker: Maker | None = field(default=None, init=False)

    async def run(self, output: Output) -> None:
        """Afterwards the output has every chapter, unless the maker has unspoken pieces."""
        finished = asyncio.Queue[list[Kept] | None]()
        try:
            async with asyncio.TaskGroup() as group, self.engine.ready(self.options, self.progress.stage):
                recipes = Recipes(self.engine, self.options, await cast(self.book, self.engine, self.options))
                self.maker = Maker(self.engine, recipes, self.store, self.progress, self.whisper, self.book.language)
                group.create_task(self._master(output, finished, group))
                await self.maker.make([self.book.chapters[number - 1] for number in self.numbers], self.redo, finished)
        except ExceptionGroup as errors:
            raise _first(errors) from None

    async def _master(
        self, output: Output, finished: asyncio.Queue[list[Kept] | None], group: asyncio.TaskGroup
    ) -> None:
        whole = True
        for number in self.numbers:
            self.progress.chapter(number, len(self.book.chapters), self.book.chapters[number - 1].title)
            kept = await finished.get()
            if kept and whole:
                group.create_task(_result(output.add(number, kept)))
            whole = whole and bool(kept)
        self.progress.stage("mastering")


async def _result(future: Future[None]) -> None:
    await asyncio.wrap_future(future)


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
