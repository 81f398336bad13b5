"""What the reader of any format gives: metadata and a flat list of blocks."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple

import regex

from workerpool.book.document import Cover, Skipped
from workerpool.text.cleaning import has_words

_SAMPLE_CHARS = 60
_ENDS_A_SENTENCE = regex.compile(r"""[.!?…:。\uff01\uff1f।؟]["'”\u2019»)\]_*」』]{0,4}\s*\Z""", regex.REVERSE)


class Kind(Enum):
    CHAPTER = auto()  # A chapter starts here. The text is its title, which is not spoken.
    HEADING = auto()
    PARAGRAPH = auto()
    SCENE_BREAK = auto()


class Block(NamedTuple):
    kind: Kind
    text: str = ""  # It keeps its line ends.
    level: int = 0  # Of a heading, from 1. It is 0 where the format has no levels.
    is_link: bool = False  # Its words lead to another place in the book.
    is_set_apart: bool = False  # Several blank lines stand above it.
    opens_file: bool = False


class Markup(Enum):
    """The marks that may be left in a block's text."""

    NONE = auto()
    TYPED = auto()  # Such as `_italics_` and `--`.
    MARKDOWN = auto()


class Reason(StrEnum):
    LICENCE = "licence and imprint"
    CONTENTS = "contents list"
    PAGE_NUMBER = "page numbers"
    LINE_NUMBER = "line numbers"
    NOTE_MARK = "note marks"
    PICTURE = "pictures"
    HIDDEN = "hidden text"
    ADDRESS = "link addresses"


@dataclass
class Manuscript:
    markup: Markup
    title: str = ""
    author: str = ""
    language: str = ""
    cover: Cover | None = None
    blocks: list[Block] = field(default_factory=list)
    skipped: dict[Reason, Skipped] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def skip(self, reason: Reason, text: str) -> None:
        """Record one place that is left unspoken."""
        words = text.split()
        so_far = self.skipped.get(reason) or Skipped(reason.value, 0, 0, "")
        sample = so_far.sample or " ".join(words[:_SAMPLE_CHARS])[:_SAMPLE_CHARS]
        self.skipped[reason] = Skipped(
            reason.value, so_far.count + 1, so_far.words + sum(map(has_words, words)), sample
        )

    def skip_blocks(self, reason: Reason, blocks: list[Block]) -> None:
        if text := " ".join(block.text for block in blocks if block.kind is not Kind.CHAPTER).strip():
            self.skip(reason, text)

    def without(self, reason: Reason, pattern: regex.Pattern[str], text: str) -> str:
        """The text without the pattern's matches, each of which is recorded."""

        def record(match: regex.Match[str]) -> str:
            self.skip(reason, match[0])
            start, end = match.span()
            return " " if text[start - 1 : start].isalnum() and text[end : end + 1].isalnum() else ""

        return pattern.sub(record, text)


def ends_a_sentence(text: str) -> bool:
    return _ENDS_A_SENTENCE.match(text) is not None
