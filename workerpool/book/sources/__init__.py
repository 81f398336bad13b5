"""From a file to a `Book`, with no server."""

from pathlib import Path

from workerpool.book.document import Book
from workerpool.text.script import VoiceOption

__all__ = ["read_book"]


def read_book(path: Path, voice: VoiceOption = None, *, encoding: str | None = None) -> Book:
    """`voice` is as in `Options`. Raises InvalidRequest, with one line that names the cause."""
    raise NotImplementedError
