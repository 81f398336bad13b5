"""What `book` prints: the listing of --dry_run, and the pieces that need a listen."""

import textwrap
from collections.abc import Iterator, Sequence

import regex

from workerpool.book.document import Book, Chapter
from workerpool.book.judging import doubt
from workerpool.book.outputs import Mp3Folder, Output
from workerpool.text.duration import usual_seconds

_CONTROL = regex.compile(r"[\p{Control}\p{Surrogate}]")  # A book's text must not steer the terminal.


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def printable(text: str) -> str:
    return _CONTROL.sub(" ", text)


def quoted(text: str) -> str:
    """Its first words, as --redo takes them."""
    words = textwrap.wrap(text, 60)
    return f'"{printable(words[0])}{"..." * (len(words) > 1)}"'


def speech_seconds(chapters: Sequence[Chapter]) -> float:
    return sum(usual_seconds(piece.text) for chapter in chapters for piece in chapter.pieces)


def length(chapters: Sequence[Chapter], tempo: float) -> float:
    """Expected seconds, with the pauses."""
    return (speech_seconds(chapters) + sum(piece.pause for chapter in chapters for piece in chapter.pieces)) / tempo


def listing(book: Book, numbers: list[int], tempo: float, speed: float | None) -> Iterator[str]:
    """`speed` is the seconds of speech that the last run made in a second."""
    chapters = [book.chapters[number - 1] for number in numbers]
    yield book.title + f", by {book.author}" * bool(book.author) + (" (with a cover)" if book.cover else " (no cover)")
    if len(book.speakers) > 1:
        yield "Speakers: " + ", ".join(f"{each.label} ({each.voice or 'a spare voice'})" for each in book.speakers)
    yield ""
    yield f"{'#':>5} {'Words':>9} {'Length':>9}  Chapter"
    for number, chapter in zip(numbers, chapters, strict=True):
        yield f"{number:>5} {_size([chapter], tempo)}  {chapter.title}"
    yield f"{'All':>5} {_size(chapters, tempo)}  in {sum(len(chapter.pieces) for chapter in chapters):,} pieces"
    if book.skipped:
        yield from ("", "Not spoken:")
    for each in book.skipped:
        sample = f", such as {quoted(each.sample)}" if each.sample.strip() else ""
        yield f"  {each.reason}: {_count(each.count, 'place')}, {_count(each.words, 'word')}{sample}"
    yield ""
    seconds = speech_seconds(chapters)
    if speed:
        yield f"Making it takes about {clock(seconds / speed)}, at the last run's {speed:.3g} times real time."
    else:
        yield f"Making it takes about {clock(seconds / 2)} at 2 times real time, or {clock(seconds / 100)} at 100."
        yield "For this machine's figure, make one chapter with --chapters, then ask again with the same -o."


def doubtful(output: Output) -> list[str]:
    """A line for each, with its time in the file that holds it."""
    in_files = isinstance(output, Mp3Folder)
    return [
        f"{clock(int(each.start - each.chapter_start * in_files))} {'in ' * in_files}chapter {each.chapter}: "
        f"{quoted(each.kept.piece.text)} {problem}"
        for each in output.placed
        if (problem := doubt(each.kept.take, each.kept.recipe.text))
    ]


def _size(chapters: Sequence[Chapter], tempo: float) -> str:
    words = sum(len(piece.text.split()) for chapter in chapters for piece in chapter.pieces)
    return f"{words:>9,} {clock(length(chapters, tempo)):>9}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
