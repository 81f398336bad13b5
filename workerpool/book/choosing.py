"""The chapters that --chapters names, and the pieces that --redo names."""

import unicodedata
from collections.abc import Iterable, Sequence

import regex

from workerpool.book.document import Chapter, Piece
from workerpool.errors import SetupError

_RANGE = regex.compile(r"\s*([0-9]{1,9})\s*(?:([-\u2013])\s*([0-9]{1,9})?\s*)?")
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"  # Each such letter counts as a word.
_WORD = regex.compile(rf"{_UNSPACED}|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+", regex.V1)


def chapter_numbers(ranges: str | None, count: int) -> list[int]:
    """From a text such as `1-3,7,10-`. They count from 1, and come in the book's order."""
    numbers: set[int] = set()
    for part in (ranges or "1-").split(","):
        if not (match := _RANGE.fullmatch(part)):
            raise SetupError(f"--chapters: {part!r} is not a number or a range; write them as in 1-3,7,10-")
        first = int(match[1])
        last = int(match[3] or count) if match[2] else first
        if not 1 <= first <= last <= count:
            raise SetupError(f"--chapters: {part.strip()!r} is not within 1-{count}; --dry_run lists the chapters")
        numbers.update(range(first, last + 1))
    return sorted(numbers)


def pieces_holding(phrases: Iterable[str], chapters: Sequence[Chapter]) -> set[Piece]:
    """Case and punctuation do not count. A phrase must be in one text only, or be the whole of one."""
    chosen: set[Piece] = set()
    for phrase in phrases:
        wanted = _words(phrase)
        found = [(chapter, piece) for chapter in chapters for piece in chapter.pieces if wanted in _words(piece.text)]
        found = [(chapter, piece) for chapter, piece in found if wanted == _words(piece.text)] or found
        if not found:
            raise SetupError(
                f"--redo: no piece of the chosen chapters holds {phrase!r}; give whole words from one sentence."
            )
        if (count := len({_words(piece.text) for _, piece in found})) > 1:
            titles = ", ".join(list(dict.fromkeys(repr(chapter.title) for chapter, _ in found))[:3])
            raise SetupError(f"--redo: {count} pieces hold {phrase!r}, as in {titles}; give more words, or --chapters.")
        chosen.update(piece for _, piece in found)
    return chosen


def _words(text: str) -> str:
    return f" {' '.join(_WORD.findall(unicodedata.normalize('NFKC', text).casefold()))} "
