"""The text under one label, as it arrives: cleaned, or as typed.

Both classes take a line's whole words with `add_words` and its last part with `end_line`, and `take` gives what
has settled since.
"""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from workerpool.text.cleaning import INLINE_MARKS, Paragraphs, clean_line, has_words, is_heading, plain_lines
from workerpool.text.incremental.patterns import PatternBuffer
from workerpool.text.joining import join_lines, may_change
from workerpool.text.labels import disarm_turn
from workerpool.text.pauses import PAUSE_TAG, pause_seconds

_LINE_TAIL = regex.compile(r"\s[\s#]*\Z", regex.REVERSE)  # What the cleaner may drop if the line ends here.
_RECENT_CHARS = 40  # More than `disarm_turn` looks back.


class Words(NamedTuple):
    text: str
    continues: bool  # They follow the last words after one space. Otherwise they start a turn.


class CleanedTurns:
    def __init__(self) -> None:
        self._stand_in = ""  # For the line's earlier words: one word, after a heading's mark if they had one.
        self._lines: list[str] = []
        self._paragraphs = Paragraphs()
        self._typed: list[str] = []  # The line's earlier words, as they came.
        self._marks = [(PatternBuffer(pattern), pattern, kept) for _, pattern, kept in INLINE_MARKS]
        self._pauses = PatternBuffer(PAUSE_TAG)
        self._unsaid = self._recent = ""  # Of this turn: its cleaned text that is held, and its last that was taken.

    @property
    def held(self) -> int:
        """How many characters are in doubt."""
        return sum(len(buffer.held) for buffer, _, _ in self._marks) + len(self._pauses.held) + len(self._unsaid)

    def add_words(self, text: str) -> str | None:
        """Returns the end of the text, to be given again. None means that the start of the line is in doubt."""
        cleaned = self._clean(text + "x")[:-1]  # The "x" stands for the rest of the line.
        if not self._stand_in:
            if not has_words(cleaned) or cleaned.startswith("|"):  # It may be a rule, more marks or a table's row.
                return None
            self._stand_in = "# x" if is_heading(text) else "x"
            cleaned = self._paragraphs.gap_before(text + "x") + cleaned
        self._typed.append(text)
        end = tail.start() if (tail := _LINE_TAIL.search(cleaned)) else len(cleaned)
        self._lines.append(cleaned[:end])
        return cleaned[end:]

    def end_line(self, text: str) -> None:
        gap = "" if self._stand_in else self._paragraphs.gap_before(text)
        self._lines += [gap, self._clean(text), "\n"]
        self._paragraphs.end_line("".join(self._typed) + text)
        self._stand_in, self._typed = "", []

    def take(self, *, final: bool) -> Iterator[Words | float]:
        """Words, and pauses in seconds. After the `final` ones, the next label's text can be added."""
        text, self._lines = "".join(self._lines), []
        for buffer, pattern, kept in self._marks:
            text = pattern.sub(kept, buffer.settled(text, final=final))
        text = plain_lines(text)
        text, start = self._pauses.settled(text and f" {text}", final=final), 0
        for tag in PAUSE_TAG.finditer(text):
            yield from self._words(text[start : tag.start()], final=True)
            yield pause_seconds(tag)
            start = tag.end()
        yield from self._words(text[start:], final=final)
        if final:
            self._paragraphs = Paragraphs()

    def _clean(self, text: str) -> str:
        return clean_line(self._stand_in + text)[1:] if self._stand_in else clean_line(text)

    def _words(self, text: str, *, final: bool) -> Iterator[Words]:
        self._unsaid += text
        text = self._recent + self._unsaid
        turn, rest = join_lines(text), text[len(text.rstrip()) :]
        if not final and may_change(text):
            end = max(turn.rfind(" "), len(self._recent))
            turn, rest = turn[:end], turn[end:] + rest
        words = turn[len(self._recent) :].strip()
        if words and (self._recent or has_words(words)):  # A turn with no word at all is left out.
            disarmed = disarm_turn(turn)
            if final or disarm_turn(turn + " ").startswith(disarmed):  # Some colons change only at a turn's end.
                yield Words(disarmed[-len(words) :], continues=bool(self._recent))
                self._unsaid, self._recent = rest, disarmed[-_RECENT_CHARS:].lstrip()
        if final:
            self._unsaid = self._recent = ""


class TypedTurns:
    """For `normalize=false`. Words are joined again by one space, so the text is divided only at a space."""

    def __init__(self) -> None:
        self.held = 0
        self._parts: list[str] = []
        self._in_line = self._continues = False

    def add_words(self, text: str) -> str | None:
        if not (self._in_line or has_words(text)):
            return None
        self._parts.append(text)
        self._in_line = True
        return ""

    def end_line(self, text: str) -> None:
        self._parts.append(text + "\n")
        self._in_line = False

    def take(self, *, final: bool) -> Iterator[Words]:
        text = "".join(self._parts)
        text = text if self._continues else " " + text.lstrip()
        words = (text if final else text[: text.rfind(" ")]).rstrip()
        if words and (final or (text[len(words)] == " " and (self._continues or has_words(words)))):
            yield Words(words[1:], self._continues)
            text, self._continues = text[len(words) :], True
        if final:
            text, self._continues = "", False
        self._parts, self.held = [text], len(text)
