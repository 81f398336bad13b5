"""Makes one line of a turn's cleaned lines: a blank line ends a sentence, and a broken word is joined."""

import regex

_NO_STOP = r"""(?<=[\p{L}\p{M}\p{N}\p{Sc}%+#°][)\]"'»]{0,4})"""
_PARAGRAPH_END = regex.compile(rf"(?=[ \n]){_NO_STOP} *+\n *+\n")
# In "pre- and post-war", the hyphen ends its word.
_BREAK = regex.compile(r"[-\u2010](?<=\p{L}.) *+\n *+(?!(?:and|or|und|oder)(?!\S))(?=[\p{L}\p{N}])")
# Only a dictionary could tell every compound from a broken word. Either way, all the letters are spoken.
_COMPOUND = regex.compile(
    r"""
      (?<= \b(?i:well|ill|self|half|all|non|ex|co|anti|semi|cross|high|low|long|short|full|old|one|two|three|four|five
                 |first|second|third|twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety|\p{L})
         | [-\u2010]\s{0,9}\p{L}{1,30} )
    | . \s++ (?: \P{Ll} | \p{L}{1,30}+[-\u2010] )
    """,
    regex.VERBOSE,
)
_OPEN_END = regex.compile(rf"(?:\p{{L}}[-\u2010]\s*|{_NO_STOP} *\n\s*)\Z", regex.REVERSE)


def join_lines(text: str) -> str:
    if "\n" in text:
        text = _BREAK.sub(lambda end: end[0][0] if _COMPOUND.match(end.string, end.start()) else "", text)
        text = _PARAGRAPH_END.sub(". ", text.rstrip())
    return " ".join(text.split())


def may_change(text: str) -> bool:
    """Whether the next line could add a stop to the last word of this text, or join it to another."""
    return _OPEN_END.match(text) is not None
