"""Replaces a pattern in text that may arrive in pieces. Where the pieces were cut makes no difference."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import regex

LOOKBEHIND_CHARS = 120  # No pattern looks back further.
MAX_HELD_CHARS = 2**20
# Text in doubt is read again with each piece. Past this length, it is read again only once it has grown by an
# eighth, which keeps the time linear.
LONG_DOUBT_CHARS = 2000


class Rule(NamedTuple):
    """A match is never empty. A line starts after a line feed, and so does the text."""

    pattern: regex.Pattern[str]
    replace: Callable[[regex.Match[str]], str]


def verbose(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.V1 | regex.VERBOSE)


@functools.cache
def unfinished(pattern: regex.Pattern[str]) -> regex.Pattern[str]:
    """This skips every whole match, so a partial search finds only one that the end of the text cuts short."""
    return regex.compile(f"(?:{pattern.pattern})(*SKIP)(*FAIL)", pattern.flags)


class Rewriter:
    def __init__(self, rule: Rule, *, holds_spaces: bool) -> None:
        """Without `holds_spaces`, a space that may start a match is released, and the match starts after it."""
        self._rule, self._holds_spaces = rule, holds_spaces
        self._before, self._held = "\n", ""
        self._in_doubt = 0

    @property
    def held(self) -> int:
        return len(self._held)

    def feed(self, piece: str, *, final: bool) -> str:
        """The text that later pieces cannot change."""
        if not (self._held or final):  # Most pieces start no match, and one search shows it.
            text = self._before + piece
            first = self._rule.pattern.search(text, len(self._before), partial=True)
            if not first or first.start() == len(text):
                self._before = text[-LOOKBEHIND_CHARS:]
                return piece
        self._held += piece
        is_long = self._in_doubt > max(LONG_DOUBT_CHARS, 8 * (len(self._held) - self._in_doubt))
        if not final and (is_long or not piece):
            return ""
        text, start = self._before + self._held, len(self._before)
        end = len(text) if final or self._in_doubt > MAX_HELD_CHARS else self._settled_end(text, start)
        parts = []
        for match in self._rule.pattern.finditer(text, start):
            if match.start() >= end:
                break
            parts += [text[start : match.start()], self._rule.replace(match)]
            start = match.end()
        self._before = "\n" if final else text[max(0, end - LOOKBEHIND_CHARS) : end]
        self._held, self._in_doubt = text[end:], len(text) - end
        return "".join(parts) + text[start:end]

    def _settled_end(self, text: str, start: int) -> int:
        cut_short = unfinished(self._rule.pattern).search(text, start, partial=True)
        if not cut_short or not (self._holds_spaces or text[cut_short.start() :].strip(" ")):
            return len(text)
        return cut_short.start()
