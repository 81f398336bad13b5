"""Gets a good take of every piece: from the work folder, or else from the engine."""

import asyncio
import collections
import weakref
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec

from workerpool.audio.whisper import Whisper
from workerpool.book import judging
from workerpool.book.document import Chapter, Piece
from workerpool.book.levels import trimmed
from workerpool.book.recipes import CHANGED, Engine, Recipes
from workerpool.book.store import Recipe, Record, Store, Take
from workerpool.errors import EngineError, InvalidRequest, SetupError, TTSError
from workerpool.options import SEEDS, Options
from workerpool.units import SAMPLE_BYTES, SAMPLE_RATE

MOST_TAKES = 3
MOST_WAITING = 32  # Requests beyond the batch: enough to refill it, with most of a server's queue left to others.
MOST_UNSPOKEN = 20  # Past this, the fault is not in the pieces.
RETRY_SECONDS = (1, 5)  # After a lost worker or connection.

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Kept:
    """The take of a piece that goes into the book."""

    piece: Piece
    recipe: Recipe
    take: Take


class Watcher(Protocol):
    def audio_made(self, seconds: float) -> None: ...

    def piece_done(self, piece: Piece, made_seconds: float) -> None: ...


class Maker:
    def __init__(
        self, engine: Engine, recipes: Recipes, store: Store, watcher: Watcher, whisper: Whisper | None, language: str
    ) -> None:
        self.unspoken: dict[Piece, str] = {}  # With the reason.
        self.made: set[str] = set()  # The keys of the pieces that got a new take.
        self._engine, self._recipes, self._store, self._watcher = engine, recipes, store, watcher
        self._whisper, self._language = whisper, language
        self._hearing = asyncio.Lock()  # Whisper uses every core for one take.
        self._in_use = weakref.WeakValueDictionary[str, asyncio.Lock]()  # Pieces that are alike share their takes.

    async def make(
        self, chapters: Sequence[Chapter], redo: Collection[Piece], finished: asyncio.Queue[list[Kept] | None]
    ) -> None:
        """Puts each chapter in `finished`, in order. It is None if one of its pieces is `unspoken`."""
        batch = await self._engine.batch()
        todo = ((number, at, piece) for number, each in enumerate(chapters) for at, piece in enumerate(each.pieces))
        results = collections.defaultdict[int, dict[int, Kept | None]](dict)
        delivered = 0

        async def work() -> None:
            nonlocal delivered
            for number, at, piece in todo:
                results[number][at] = await self._piece(piece, redo=piece in redo)
                while delivered < len(chapters) and len(results[delivered]) == len(chapters[delivered].pieces):
                    found = results.pop(delivered)
                    kept = [each for _, each in sorted(found.items()) if each]
                    finished.put_nowait(kept if len(kept) == len(found) else None)
                    delivered += 1

        async with asyncio.TaskGroup() as group:
            for _ in range(batch + min(batch, MOST_WAITING)):
                group.create_task(work())

    async def _piece(self, piece: Piece, *, redo: bool) -> Kept | None:
        request = self._recipes.request(piece)
        recipe = await self._retrying(self._recipes.recipe, request)
        async with self._in_use.setdefault(recipe.key, asyncio.Lock()):
            record = self._store.record(recipe)
            if redo and recipe.key not in self.made and record.takes:
                record.first = max(record.first, *(take.number + 1 for take in record.takes))
                await asyncio.to_thread(self._store.save, record)
            seconds, problem = 0.0, "Each take is silent. Try --redo, or reword it."
            for number in range(record.first, record.first + MOST_TAKES):
                if (take := await self._best(record, piece)) and not judging.doubt(take, recipe.text):
                    break
                if all(other.number != number for other in record.takes):
                    try:
                        seconds += await self._take(record, request, number)
                    except (EngineError, InvalidRequest) as error:
                        problem = error.message
            take = await self._best(record, piece)
        self._watcher.piece_done(piece, seconds)
        if take:
            return Kept(piece, recipe, take)
        self.unspoken[piece] = problem
        if len(self.unspoken) >= MOST_UNSPOKEN:
            raise TTSError(f"Stopped, since {MOST_UNSPOKEN} pieces could not be spoken.")
        return None

    async def _best(self, record: Record, piece: Piece) -> Take | None:
        """With --verify, the takes are heard first."""
        recipe, whisper = record.recipe, self._whisper
        for at, take in enumerate(record.takes):
            is_heard = whisper and take.heard and take.heard.whisper == whisper.name
            if whisper and not is_heard and take.seconds and take.number >= record.first:
                async with self._hearing:
                    pcm, texts = self._store.pcm(recipe, take), {piece.text, recipe.text}
                    heard = await asyncio.to_thread(judging.hear, whisper, pcm, self._language, texts)
                record.takes[at] = msgspec.structs.replace(take, heard=heard)
                await asyncio.to_thread(self._store.save, record)
        return judging.best((take for take in record.takes if take.number >= record.first), recipe.text)

    async def _take(self, record: Record, request: Options, number: int) -> float:
        """Adds a take to the record, and returns the seconds of audio that were made."""
        recipe = record.recipe
        seed, limit = (recipe.seed + number) % SEEDS, judging.longest_seconds(recipe.text)
        pcm, whole = await self._retrying(
            self._speak, msgspec.structs.replace(request, seed=seed, max_seconds=limit, stream=True)
        )
        # If the voice or the model was replaced meanwhile, this take must not be stored under the old one's key.
        if await self._retrying(self._recipes.recipe, request) != recipe:
            raise TTSError(CHANGED)
        await asyncio.to_thread(lambda: self._store.add(record, number, pcm, _seconds(trimmed(pcm)), cut=not whole))
        self.made.add(recipe.key)
        return _seconds(pcm)

    async def _speak(self, request: Options) -> tuple[bytes, bool]:
        chunks: list[bytes] = []

        def write(pcm: bytes) -> None:
            chunks.append(pcm)
            self._watcher.audio_made(_seconds(pcm))

        try:
            whole = await self._engine.speak(request, write)
        except TTSError:
            self._watcher.audio_made(-sum(map(_seconds, chunks)))
            raise
        return b"".join(chunks), whole

    async def _retrying(self, call: Callable[[Options], Awaitable[T]], request: Options) -> T:
        for seconds in RETRY_SECONDS:
            try:
                return await call(request)
            except TTSError as error:
                if not error.retryable and not isinstance(error, SetupError):  # As when the server cannot be reached.
                    raise
            await asyncio.sleep(seconds)
            await self._engine.wait_until_back()
        return await call(request)


def _seconds(pcm: bytes) -> float:
    return len(pcm) / SAMPLE_BYTES / SAMPLE_RATE
