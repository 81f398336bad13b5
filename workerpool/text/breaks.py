"""Where text may be cut: at sentences, else at clauses, words or grapheme clusters."""

from collections.abc import Iterator

import regex

# About half a minute of English. The model hurries through much longer turns.
MAX_TURN_CHARS = 500

LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # Those of str.splitlines.
_CLOSER = r"[\"'”\u2019»)\]*_`」』\uff09]"
_FULL_STOP = r"[。｡\uff01\uff1f।॥]"
_NEVER_LAST = (
    r"\b(?:Mrs?|Ms|Mx|Drs?|Dra|Prof|Sra?|Srta|Mme|Mlle|St|Mt|Rev|Hon|Gen|Col|Capt|Lt|Sgt|Gov|Sen|Rep|Pres"
    r"|(?i:vs|cf|e\.g|i\.e|z\.b|bzw|dr|mrs?)|(?!I)\p{Lu}|\p{Lu}\.I|डॉ)\."
    r"|^[\s#>*]{0,9}\d{1,3}\."  # The number of a list item.
)
_MAYBE_LAST = (
    r"\b(?:(?i:etc|inc|ltd|co|corp|jr|approx|ca|dept|est|fig|vol|ch|pp?|al|ave|ft|oz|lbs?|min|\p{L}\.\p{L}|ph\.d)"
    r"|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec|No)\.|\.\.|…|[!?][\"'”\u2019»)]"
)
# A match is the one character that proves a sentence complete. The pattern only ever looks back from there, so
# text that comes later cannot change a match. The sentence ends before that character, or after it if it is a `stop`.
_SENTENCE_END = regex.compile(
    rf"""
      [{regex.escape(LINE_ENDS)}] (?<![:\uff1a][*_\s]{{0,6}}.) (?<!\p{{L}}[-\u2010\u00ad][ ]?.)
    | \s (?<=[.!?؟۔։።]{_CLOSER}{{0,4}}.) (?<!(?:{_NEVER_LAST}|{_MAYBE_LAST})[*_]{{0,3}}.)
    | [^\s\p{{Ll}}\d.] (?<=\s.) (?<=(?:{_MAYBE_LAST})[*_]{{0,3}}\s{{1,4}}.) (?<!(?:{_NEVER_LAST})\s{{1,4}}.)
    | (?P<stop> {_FULL_STOP} (?<![“「『\uff08][^”」』\uff09]{{0,200}}) | [”」』\uff09] (?<={_FULL_STOP}.) )
    | (?<={_FULL_STOP}) [\w\s]
    """,  # noqa: RUF001
    regex.VERBOSE | regex.DOTALL,
)
_TRAILING_CLOSERS = regex.compile(rf"{_CLOSER}{{1,4}}(?=\s)")
# Searched from the right. A colon is no break: the words before it might read as a label.
_LESSER_BREAKS = [
    regex.compile(pattern, regex.REVERSE) for pattern in (r"[,;،\u2013]\s|\s-\s|[—\uff0c、]", r"(?<=\S)\s")
]
_GRAPHEME = regex.compile(r"\X")


def sentence_ends(text: str, start: int = 0) -> Iterator[int]:
    """Each place where a sentence ends, as proved by a character at `start` or later."""
    for proof in _SENTENCE_END.finditer(text, start):
        yield proof.end() if proof["stop"] else proof.start()


def last_lesser_break(text: str) -> int:
    """The best place to cut a run-on. Its last grapheme cluster may be incomplete, and stays behind."""
    for pattern in _LESSER_BREAKS:
        if found := pattern.search(text, len(text) // 4, len(text) - 1):
            return found.end()
    return len(text) - len(_GRAPHEME.findall(text)[-1]) or len(text) - 1


def split_turn(text: str) -> Iterator[str]:
    """A cleaned turn, in pieces of at most MAX_TURN_CHARS."""
    start = 0
    while len(text) - start > MAX_TURN_CHARS:
        window = text[start : start + MAX_TURN_CHARS + 1]
        end = max(sentence_ends(window[:-1]), default=0) or last_lesser_break(window)
        if closers := _TRAILING_CLOSERS.match(window, end):
            end = closers.end()
        yield window[:end].strip()
        start += end
    yield text[start:].strip()
