"""Cuts a turn's text into cues that fit a screen, and each cue into its lines."""

import enum
from collections.abc import Iterator

import regex

from workerpool.text.breaks import sentence_ends

LINE_CHARS = 42


class _Break(enum.IntEnum):
    """Where text may be cut, from worst to best."""

    CODE_POINT = 0
    GRAPHEME = 1
    WORD = 2
    CLAUSE = 3
    SENTENCE = 4


_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_BREAKS = {
    _Break.GRAPHEME: regex.compile(r"\X"),
    # French has a space before some marks, which must not start a line.
    _Break.WORD: regex.compile(rf"(?<!«) (?![!?:;»])|(?<={_UNSPACED})(?={_UNSPACED})"),
    _Break.CLAUSE: regex.compile(rf"[,;:،\u2013][\"')]? |—(?=[\w ])|[\uff0c、]|[,;:](?={_UNSPACED})"),
}
# Cleaning has made these marks plain, and no space follows them.
_UNSPACED_STOP = regex.compile(rf"(?<={_UNSPACED})[.!?]+(?={_UNSPACED})")


def lay_out(text: str, label_chars: int = 0) -> Iterator[list[str]]:
    """The one or two lines of each cue. The text has single spaces, and its first `label_chars` are a label."""
    breaks, start = _breaks(text, label_chars), 0
    while start < len(text):
        end = _cue_end(text, breaks, start)
        yield _lines(text, breaks, start, end)
        start = end


def _breaks(text: str, label_chars: int) -> list[_Break]:
    """How good a cut before each character is. A space stays with the text before it."""
    breaks = [_Break.CODE_POINT] * len(text) + [_Break.SENTENCE]
    found = {kind: [match.end() for match in pattern.finditer(text)] for kind, pattern in _BREAKS.items()}
    found[_Break.SENTENCE] = [*sentence_ends(text), *(match.end() for match in _UNSPACED_STOP.finditer(text))]
    for kind, places in found.items():
        for at in places:
            at += text.startswith(" ", at)
            breaks[at] = max(breaks[at], min(kind, _Break.WORD) if at <= label_chars else kind)
    return breaks


def _cue_end(text: str, breaks: list[_Break], start: int) -> int:
    limit = _line_end(text, breaks, _line_end(text, breaks, start))
    # A cue of one short clause, such as "Well,", would be gone before it is read.
    for kind, shortest in (_Break.SENTENCE, 1), (_Break.CLAUSE, LINE_CHARS // 2):
        if end := max((at for at in range(start + shortest, limit + 1) if breaks[at] >= kind), default=0):
            return end
    # Halve a clause that needs two cues, so that the second is not a lone word.
    ahead = range(limit, min(len(text), 2 * limit - start) + 1)
    goal = next(((start + at) // 2 for at in ahead if breaks[at] >= _Break.CLAUSE), limit)
    places = [at for at in range(start + LINE_CHARS // 2, limit) if breaks[at] >= _Break.WORD]
    return min([*places, limit], key=lambda at: abs(at - goal))


def _line_end(text: str, breaks: list[_Break], start: int) -> int:
    """Where the longest line ends that cuts no word, if there is such a line."""
    places = range(start + 1, min(start + LINE_CHARS + 1, len(text)) + 1)
    fitting = (at for at in places if _fits(text[start:at]))
    return max(fitting, key=lambda at: (min(breaks[at], _Break.WORD), at), default=start)


def _lines(text: str, breaks: list[_Break], start: int, end: int) -> list[str]:
    if _fits(text[start:end]):
        return [text[start:end].strip()]

    def merit(at: int) -> tuple[_Break, int]:
        shorter = min(at - start, end - at)
        return breaks[at] if shorter > LINE_CHARS // 4 else min(breaks[at], _Break.WORD), shorter

    middle = max((at for at in range(start + 1, end) if _fits(text[start:at]) and _fits(text[at:end])), key=merit)
    return [text[start:middle].strip(), text[middle:end].strip()]


def _fits(line: str) -> bool:
    return len(line.rstrip()) <= LINE_CHARS
