"""Reads one heading, such as `CHAPTER IV. The Storm`."""

from typing import NamedTuple

import regex

from workerpool.text.cleaning import has_words

MAX_HEADING_CHARS = 400

_PART = "part|book|volume|vol|act|partie|livre|tome|teil|buch|parte|libro|часть|книга"
_CHAPTER = "chapter|chap|ch|canto|stave|letter|scene|episode|chapitre|kapitel|cap[ií]tulo|capitolo|hoofdstuk|глава"
_ONES = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for words in (_ONES, _ORDINALS) for value, word in enumerate(words.split(), 1)}
_WORD_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_FRAME = " \t\n_*=~"  # As in `=== Chapter 1 ===`.
_ROMAN_VALUES = {"i": 1, "v": 5, "x": 10, "l": 50, "c": 100, "d": 500, "m": 1000}

_ROMAN = r"(?=[IVXLC])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXLC])"
_UNDER_100 = rf"(?:(?:{_TENS.replace(' ', '|')})[\s-])?(?:{'|'.join(_WORD_VALUES)})"
_SPELT = rf"(?i:(?:the\s)?(?:one[\s-]hundred(?:(?:\sand)?[\s-]{_UNDER_100})?|{_UNDER_100}))"
_NUMBERED = regex.compile(
    rf"""
    (?: (?P<word> (?P<part>(?i:{_PART})) | (?i:{_CHAPTER}) ) \.? \s++
        (?P<number> \d{{1,4}} | (?P<roman>(?i:{_ROMAN})) | {_SPELT} ) (?![\w'\u2019]|[.,]\d)
        (?: \s*+ (?:[.:\u2013—]|-(?!\w)|--)++ \s*+ | \s*+ $ | ,? \s++ (?!\p{{Ll}}) )
      | (?P<number> \d{{1,3}} | (?P<roman>{_ROMAN}) ) (?!\.\d)
        (?: [ ]*+ (?:[.:\u2013—\n]|-(?!\w)|--|[ ](?<=[ ][ ]))++ \s*+ | \s*+ $ | (?<=[ ]) [ ] | [ ]{{2,}}+ )
      | (?P<number> (?=\p{{Lu}}) (?!(?i:the)\s) {_SPELT} ) $
      | (?P<han> 第 (?P<number>[\d〇零一二两三四五六七八九十百千]{{1,8}}) (?:[章回]|(?P<part>[卷部])) )
        # With no space, only a short title with no stop tells it from a sentence that starts with these words.
        (?: [\s:\uff1a]++ | $ | (?<!部) (?!的|(?<=回)合) (?=[\w“《「][^\n。，；！？…,.;!?]{{0,29}}$) )
    ) (?P<title>.*)""",  # noqa: RUF001
    regex.VERBOSE | regex.DOTALL,
)
_NAMED = regex.compile(
    r"""(?i: prologue|epilogue|preface|foreword|afterword|introduction|conclusion|interlude|postscript|dedication
           | acknowledge?ments|appendix(?:\s\w{1,4})?|(?:foot|end)?notes(?=\W*$)|author['\u2019]s\s(?:note|preface) )
    (?: \W*$ | [ ]*[.:\u2013—\n]\s*(?!\p{Ll}).{1,60}(?<![.!?])$ )""",
    regex.VERBOSE,
)
_NOT_A_WORD = regex.compile(r"\([^()]*+\)|[\W_]")


class Numbered(NamedTuple):
    word: str  # As in `CHAPTER`. It is empty for `IV. The Storm`.
    is_part: bool
    value: int  # It is 0 for a number in Chinese.
    number: str  # As it is spoken.
    is_roman: bool
    title: str


def numbered(text: str) -> Numbered | None:
    found = _NUMBERED.match(text.strip(_FRAME)) if len(text) <= MAX_HEADING_CHARS else None
    if not found:
        return None
    title = found["title"] if has_words(found["title"]) else ""
    if found["han"]:
        return Numbered(found["han"], bool(found["part"]), 0, "", False, title)
    value, is_roman = _value(found["number"].lower(), bool(found["roman"])), bool(found["roman"])
    number = str(value) if is_roman else found["number"]
    return Numbered(found["word"] or "", bool(found["part"]), value, number, is_roman, title)


def is_named_section(text: str) -> bool:
    """Such as `Epilogue`."""
    return _NAMED.match(text.strip(_FRAME)) is not None


def is_part(text: str) -> bool:
    heading = numbered(text)
    return heading is not None and heading.is_part


def is_chapter(text: str) -> bool:
    """Whether it calls itself one."""
    heading = numbered(text)
    return heading is not None and bool(heading.word) and not heading.is_part


def title_key(text: str) -> str:
    """What stays the same between a contents list and the heading that it names."""
    return _NOT_A_WORD.sub("", text).casefold()


def in_words(text: str, numerals: set[int], bare_word: str = "") -> str:
    """`CHAPTER IV.` as `Chapter 4`. `bare_word` goes before a numeral that stands alone.

    With no word before it, a Roman numeral must be among `numerals`, since `C.` may be an initial.
    """
    heading = numbered(text)
    if not heading or not heading.number or not (heading.word or (heading.is_roman and heading.value in numerals)):
        return text
    word = regex.sub("^Ch(ap)?$", "Chapter", heading.word.capitalize()) or ("" if heading.title else bare_word)
    start = f"{word} {heading.number}".strip()
    if not heading.title:
        return start
    inner = numbered(heading.title) if heading.is_part else None  # As in `BOOK II. CHAPTER I.`
    return f"{start}. {in_words(heading.title, set()) if inner and not inner.is_part else heading.title}"


def _value(number: str, is_roman: bool) -> int:
    if is_roman:
        values = [_ROMAN_VALUES.get(letter, 0) for letter in number]
        return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
    if number.isdecimal():
        return int(number)
    _, hundred, rest = number.rpartition("hundred")
    return 100 * bool(hundred) + sum(_WORD_VALUES.get(word, 0) for word in regex.split(r"[\s-]", rest))
