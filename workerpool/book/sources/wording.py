"""A block's text as it is spoken."""

import regex

from workerpool.book.sources.manuscript import Manuscript, Markup, Reason
from workerpool.text.cleaning import clean, plain_lines, visible, without_emoji
from workerpool.text.joining import join_lines
from workerpool.text.labels import disarm_start, disarm_turn

_NOTE_MARK = regex.compile(
    r"""(?=[*†‡\[¹²³⁰⁴-⁹])
    (?: \*{1,3}+ [^\s*] [^*]{0,999}+ (?<=\S) \*++ (*SKIP)(*FAIL)  # Emphasis.
      | (?<= \p{L}{2} [.,;:!?"'”\u2019)_]{0,4} ) (?: (?:\[(?:\d{1,3}|[A-Z])\])++ | [*†‡]{1,3}+ ) (?![\w(\[])
      | (?<= \p{L} [.,;:!?"”]{1,3} ) [¹²³⁰⁴-⁹]{1,3}
      | (?<= ^\s{0,9} ) (?: \[(?:\d{1,3}|[A-Z])\] (?=\s) | [*†‡] (?=\p{Lu}) ) )""",
    regex.VERBOSE,
)
# What is left of italics that run over several paragraphs, and the stars that stand for words left out.
_STRAY_MARKS = regex.compile(
    r"""(?=[_*])(?:(?<![^\W_])_++|(?<=\d)_(?=\p{L})|_++(?![^\W_])|\*(?: \*)++|(?<=[.!?"] )\*(?!\S))"""
)
_TYPED_DASH = regex.compile(r"(?<!-)--++(?!>)")
_NO_STOP = regex.compile(r"""[\p{L}\p{M}\p{N}][)\]"']{0,4}\Z""", regex.REVERSE)
_BRACES = str.maketrans("{}", "()")


def spoken(book: Manuscript, text: str, *, is_script: bool = False) -> str:
    """One line, without markup."""
    if book.markup is Markup.NONE:
        return join_lines(plain_lines(visible(without_emoji(text))))
    if book.markup is Markup.MARKDOWN or is_script:
        return join_lines(clean(text.split("\n")))
    text = book.without(Reason.NOTE_MARK, _NOTE_MARK, text)
    return join_lines(_TYPED_DASH.sub("—", _STRAY_MARKS.sub("", clean(text.split("\n")))))


def with_stop(text: str) -> str:
    """The model may run on after a text that has no end."""
    return f"{text}." if _NO_STOP.match(text) else text


def disarmed(text: str) -> str:
    """Even with `normalize=false`, the server reads a label at the start, and a JSON script."""
    if "{" in text:
        text = text.translate(_BRACES)
    while (safe := disarm_start(text, [])) != text:
        text = safe
    return disarm_turn(text)
