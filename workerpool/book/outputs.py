"""The two forms of a finished book. Each is put together in the work folder, and moved out when it is whole."""

import hashlib
import os
import shutil
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import regex

from workerpool.book.document import Book, Cover
from workerpool.book.making import Kept
from workerpool.book.mastering import Master, Span
from workerpool.book.store import Store, WrittenFile
from workerpool.book.tagged import AAC, ACX_MP3, M4B, Kind, TaggedFile

# FFmpeg cannot allocate the index of over 350 hours, and a slow voice takes longer than is expected.
MAX_M4B_HOURS = 250

_MOST_THREADS = 8
_NOT_IN_A_NAME = regex.compile(r'[\p{C}\s<>:"/\\|?*]+')  # On any common file system.
_MAX_TITLE_BYTES = 100


class Placed(NamedTuple):
    """Times are in seconds. They run on through the chapters, even if those are files of their own."""

    kept: Kept
    chapter: int
    chapter_start: float
    start: float
    end: float


class _Mastered(NamedTuple):
    file: Path
    spans: list[Span]
    seconds: float


class Output:
    """Chapters are mastered side by side, each into a file of its own, and then join the book in order."""

    def __init__(self, path: Path, book: Book, store: Store, speed: float) -> None:
        self.path = path
        self.placed: list[Placed] = []
        self.seconds = 0.0
        self._book, self._store, self._speed = book, store, speed
        self._tags = {"album": book.title, "artist": book.author, "album_artist": book.author, "genre": "Audiobook"}
        self._mastering = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        self._joining = ThreadPoolExecutor(1)
        self._closed = threading.Event()

    def add(self, number: int, kept: Sequence[Kept]) -> Future[None]:
        """Starts on the chapter with this number, counted from 1. Call it in the book's order."""
        mastered = self._mastering.submit(self._master, number, kept)
        return self._joining.submit(lambda: self._place(number, kept, mastered.result()))

    def publish(self) -> None:
        """When every chapter's future is done."""
        raise NotImplementedError

    def close(self) -> None:
        self._closed.set()
        self._mastering.shutdown(cancel_futures=True)
        self._joining.shutdown(cancel_futures=True)

    def _master(self, number: int, kept: Sequence[Kept]) -> _Mastered:
        raise NotImplementedError

    def _join(self, number: int, chapter: _Mastered) -> float:
        """Returns the seconds that the chapter takes in the book."""
        raise NotImplementedError

    def _place(self, number: int, kept: Sequence[Kept], chapter: _Mastered) -> None:
        at, spans = self.seconds, zip(kept, chapter.spans, strict=True)
        self.placed += [Placed(each, number, at, at + span.start, at + span.end) for each, span in spans]
        self.seconds += self._join(number, chapter)


class OneFile(Output):
    def __init__(self, path: Path, book: Book, store: Store, speed: float) -> None:
        super().__init__(path, book, store, speed)
        self._partial = store.partial / "book.m4b"
        tags = self._tags | {"title": book.title, "media_type": "2"}  # Apple's number for an audiobook.
        self._file = TaggedFile(self._partial, M4B, tags, book.cover)
        self._chapters: list[tuple[str, int]] = []

    def _master(self, number: int, kept: Sequence[Kept]) -> _Mastered:
        master = Master(self._store, kept, self._speed, AAC.rate, self._closed)
        return _encode(master, self._store.partial / f"{number}.aac", AAC, {}, None)

    def _join(self, number: int, chapter: _Mastered) -> float:
        start = self._file.samples
        self._chapters.append((self._book.chapters[number - 1].title, start))
        self._file.append_aac(chapter.file)
        chapter.file.unlink()
        return (self._file.samples - start) / M4B.rate

    def publish(self) -> None:
        self._file.finish(self._chapters)
        _move(self._partial, self.path)

    def close(self) -> None:
        super().close()
        self._file.close()


class Mp3Folder(Output):
    def __init__(self, path: Path, book: Book, store: Store, speed: float) -> None:
        super().__init__(path, book, store, speed)
        self._partial = store.partial / "mp3"
        self._partial.mkdir()
        self._written: list[WrittenFile] = []

    def _master(self, number: int, kept: Sequence[Kept]) -> _Mastered:
        title, count = self._book.chapters[number - 1].title, len(self._book.chapters)
        words = _NOT_IN_A_NAME.sub(" ", title).encode()[:_MAX_TITLE_BYTES].decode(errors="ignore").strip(" .")
        path = self._partial / (f"{number:0{max(2, len(str(count)))}} {words}".rstrip() + ".mp3")
        master = Master(self._store, kept, self._speed, ACX_MP3.rate, self._closed)
        master.fit_to_acx()
        tags = self._tags | {"title": title, "track": f"{number}/{count}"}
        return _encode(master, path, ACX_MP3, tags, self._book.cover)

    def _join(self, number: int, chapter: _Mastered) -> float:
        self._written.append(WrittenFile(chapter.file.name, number, _digest(chapter.file)))
        return chapter.seconds

    def publish(self) -> None:
        """An mp3 of an earlier run goes if its chapter has a new file or is gone, unless the user has changed it."""
        index, names = self._store.index, {file.name for file in self._written}
        numbers, older = {file.chapter for file in self._written}, index.written
        index.written = [*older, *self._written]  # So that a kill leaves no file of ours unlisted.
        self._store.save_index()
        if self.path.exists():
            for file in self._written:
                _move(self._partial / file.name, self.path / file.name)
        else:
            for file in self._written:
                _sync(self._partial / file.name)
            shutil.move(self._partial, self.path.resolve())
        index.written = [*self._written]
        present = {path.name: path for path in self.path.iterdir() if path.is_file() and path.name not in names}
        for file in older:
            if not (path := present.pop(file.name, None)):
                continue
            if file.chapter not in numbers and file.chapter <= len(self._book.chapters):
                index.written.append(file)
            # Where letter case is ignored, an old name may now be that of a new file.
            elif _digest(path) == file.sha256 and not any(path.samefile(self.path / name) for name in names):
                path.unlink()
        self._store.save_index()


def _encode(master: Master, path: Path, kind: Kind, tags: Mapping[str, str], cover: Cover | None) -> _Mastered:
    with closing(TaggedFile(path, kind, tags, cover)) as file:
        for samples in master.render():
            file.write(samples)
        file.finish()
    return _Mastered(path, master.spans, file.samples / kind.rate)


def _move(new: Path, path: Path) -> None:
    """A link may lead to another disk, where moving is copying. So the older file goes only when that is done."""
    path = path.resolve()
    beside = path.with_name(f".{path.name}.partial")
    try:
        shutil.move(new, beside)
        _sync(beside)
        with suppress(OSError):  # There may be no older file, and not every file system has modes.
            shutil.copymode(path, beside)
        beside.replace(path)
    finally:
        beside.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
