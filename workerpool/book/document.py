"""A book as plain data, ready to speak."""

import msgspec

from workerpool.text.script import Speaker


class Piece(msgspec.Struct, frozen=True):
    """A heading, a paragraph or a part of a long one: one request, in one voice.

    The text is one cleaned line with no label. Send it with `normalize=False`, so that nothing in it is read as markup.
    """

    text: str
    speaker: int  # An index into `Book.speakers`.
    pause: float  # Seconds of silence after it.


class Chapter(msgspec.Struct, frozen=True):
    title: str  # As a player shows it. The spoken heading is among the pieces.
    pieces: list[Piece]  # Never empty.


class Cover(msgspec.Struct, frozen=True):
    data: bytes
    media_type: str  # image/jpeg or image/png.


class Skipped(msgspec.Struct, frozen=True):
    """All that is left unspoken for one reason."""

    reason: str  # Such as "page numbers".
    count: int  # In how many places.
    words: int
    sample: str  # How the first of them starts.


class Book(msgspec.Struct, frozen=True):
    title: str
    author: str  # Empty if unknown, as is the language.
    language: str
    cover: Cover | None
    speakers: list[Speaker]  # Prose has one. Those whose voice is None each need a spare voice of their own.
    chapters: list[Chapter]  # Never empty.
    skipped: list[Skipped]
    warnings: list[str]
