"""How long a text takes to say."""

import regex

LETTERS_A_SECOND = 15

_SYLLABLE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\d]")


def usual_seconds(text: str) -> float:
    """Roughly, at an ordinary pace. A digit or a CJK character counts as three letters."""
    return (len(text) + 1 + 2 * len(_SYLLABLE.findall(text))) / LETTERS_A_SECOND
