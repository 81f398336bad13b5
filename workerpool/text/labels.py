"""Reads the label that one line may start with."""

import html
import unicodedata
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

import regex

from workerpool.text.cleaning import has_words, visible, without_emoji

Who = int | str  # A speaker's number, or a name in the form that `_folded` gives.
Voices = list[str] | Mapping[Who, str]

MAX_LABEL_CHARS = 400
_MAX_NAME_CHARS = 100

_TIME = r"\d{1,2}(?::\d\d){1,2}(?:[.,]\d{1,3})?(?:[ ]?[AaPp][Mm]\b)?"
TIME_STAMP = rf"[\[(]?{_TIME}(?:[ ]?(?:-->|[\-\u2013])[ ]?{_TIME})?[\])]?"
_STYLE_TAG = r"</?(?:[biup]|em|strong|span|div|li|font|h\d)(?:\s[^<>]{0,200}+)?>"
# What may stand before a label: spaces, a bullet, a heading's mark, a list number, a time, an emoji or a tag.
_MARKS = rf"""
    (?: [\s\p{{Default_Ignorable_Code_Point}}]++ | [-*+•\u2013—]\s | >{{1,3}}+ | \#{{1,6}}\s | \d{{1,3}}[.)]\s
      | {_STYLE_TAG} | [*_]{{0,3}}+ {TIME_STAMP} [*_]{{0,3}}+ (?:\s?\|)?
      | \p{{Extended_Pictographic}}(?![:\uff1a]) ){{0,20}}+"""
_LEAD = rf"{_MARKS} (?P<bold>[*_]{{0,3}}+) (?:(?<=[*_])(?!\s){_MARKS})?"
_PARENTHESES = r"[(\uff08][^()\uff08\uff09]{0,200}+[)\uff09]"
_CLOSERS = r"""(?P=bold)? (?: (?: [*_\]"”] | </\w{1,9}> ){1,9}+ (?!\S) )?"""
_FLAGS = regex.VERBOSE | regex.IGNORECASE
_BEFORE_A_NAME = regex.compile(_LEAD, _FLAGS)
_IN_A_TAG = regex.compile(r"[^\S\n]*+<v (?P<name>[^<>]{1,60}+)>")
_IN_BRACKETS = regex.compile(
    rf"""{_LEAD} (?: [\[【] (?P<name>[^\[\]【】]{{1,200}}+) [\]】] | (?P<angle><) (?P<name>[^<>]{{1,60}}+) > ) (?!\()
    (?P<colon> [*_]{{0,3}}+ \s*+ (?: [*_]{{0,3}}+ {_PARENTHESES} [*_]{{0,3}}+ \s*+ )? [:\uff1a] )? {_CLOSERS}""",
    _FLAGS,
)
_BEFORE_A_COLON = regex.compile(
    rf"""{_LEAD} (?P<name> (?: [^:\uff1a(\uff08\[]++ | {_PARENTHESES} | \[(?:{_TIME}\])? )++ )
    [:\uff1a] (?!//) (?!(?<=\d.)\d) {_CLOSERS}  # Not an address, a time or a score.
    """,
    _FLAGS,
)
_NUMBER_BEFORE_A_DIGIT = regex.compile(rf"{_LEAD} (?P<name>speaker\s*+\d{{1,9}}) [:\uff1a] (?=\d)", _FLAGS)
_ASIDE = regex.compile(rf"{_PARENTHESES}|\[[^\[\]]{{0,200}}+\]")
_UNCLOSED = regex.compile(r"[(\uff08](?![^()\uff08\uff09]*+[)\uff09]).*|[\[【](?![^\[\]]*+[\]】]).*|<(?![^<>]*+>).*")
_MAY_REACH_A_COLON = regex.compile(rf"[\s*_]*+(?:{_PARENTHESES}[\s*_]*+)?:")
_STYLE = regex.compile(_STYLE_TAG, regex.IGNORECASE)
_WRAPPING = '*_[]【】"“”„«»「」` '

_NUMBERED = regex.compile(r"speaker[ _]?#?([0-9]{1,9})")
_NUMBERED_KEY = regex.compile(r"(?:speaker|s)?[ _]?#?([0-9]{1,9})")
_LIKE_A_NAME = regex.compile(r"(?=\p{L}.{0,39}$)(?:[\w.'\u2019()&·・-]++ ?){1,4}")
# One word, or several with capitals. Chinese has neither spaces nor capitals, so there a name is short.
_NAME_WORD = r"(?:(?:Dr|Mrs?|Ms|Prof|St|\p{Lu})\.|[\w'\u2019&·・-]++)"
_PROPER_NAME = regex.compile(
    rf"(?=\p{{L}}.{{0,39}}$)(?!\p{{Han}}\w{{5}}){_NAME_WORD}(?: (?:(?!\p{{Ll}}){_NAME_WORD}|de|van|von|the)){{0,3}}"
)
# The model's prompt is made of these, and it would obey one that it met inside a turn.
_PROMPT_COLON = regex.compile(
    r":(?<=(?:Speaker|^(?i:speaker)) ?\d{1,9} ?:)|:$(?<=(?:Voice input|Text input|Speech output):)"
)
_LABEL_SIGN = regex.compile(r"[\[\]【】<>\uff1a]|:(?!(?<=\d:)\d\d)")
_DISARMED = dict(zip(":\uff1a[]【】<>", ",,()()()", strict=True))


class MappedName(str):
    """A key of the voice mapping, folded. A message quotes it as it was typed."""

    typed: str


class Form(Enum):
    COLON = auto()  # Mara:
    BRACKETS = auto()  # [Mara], which may as well be [Music].
    TAG = auto()  # <v Mara>, which is never text.


class Label(NamedTuple):
    who: Who
    shown: str
    end: int  # Where the spoken text starts in the line.
    form: Form
    aside: str = ""  # A name that it has in parentheses, as in `Host (Mara)`.

    def is_certain(self, voices: Voices) -> bool:
        """Whether it is a label whatever the other lines are."""
        return isinstance(self.who, int) or self.form is Form.TAG or _is_mapped(self.who, voices)

    @property
    def is_like_a_name(self) -> bool:
        is_direction = self.form is Form.BRACKETS and self.shown[:1].islower()
        return not is_direction and _LIKE_A_NAME.fullmatch(self.shown) is not None

    @property
    def is_proper_name(self) -> bool:
        return self.is_like_a_name and _PROPER_NAME.fullmatch(self.shown) is not None


def who_is(key: str) -> Who:
    """The speaker that a key of a voice mapping stands for."""
    name = _folded(_tidy(key.strip().rstrip(":\uff1a")))
    if number := _NUMBERED_KEY.fullmatch(name):
        return int(number[1])
    mapped = MappedName(name)
    mapped.typed = key[:_MAX_NAME_CHARS]
    return mapped


def possible_label(line: str, voices: Voices) -> Label | None:
    """What the line starts with, if that is a label or could be one."""
    if not any(sign in line for sign in ":\uff1a]】>"):
        return None
    if tag := _IN_A_TAG.match(line):
        return _read(tag, Form.TAG, voices, numbers=_NUMBERED_KEY)
    line = line[: len(line) - len(line.lstrip()) + MAX_LABEL_CHARS]
    bracketed = _bracketed(line, voices)
    if bracketed and bracketed.is_certain(voices):
        return bracketed
    head = _BEFORE_A_COLON.match(line) or _NUMBER_BEFORE_A_DIGIT.match(line)
    named = _read(head, Form.COLON, voices, numbers=_NUMBERED) if head else None
    if named and named.is_certain(voices):
        return named
    return bracketed if bracketed and (bracketed.is_like_a_name or not named) else named


def label_of(line: str, voices: Voices) -> Label | None:
    """The label that a line has whatever the other lines are."""
    label = possible_label(line, voices)
    return label if label and label.is_certain(voices) else None


def label_in_doubt(start: str, voices: Voices) -> bool:
    """Whether later words could give a label to a line that starts with these whole words, or change its label."""
    if len(start.lstrip()) > MAX_LABEL_CHARS:
        return False
    if label := label_of(start, voices):
        more = _MAY_REACH_A_COLON.match(start, label.end, partial=True)
        return label.form is Form.BRACKETS and bool(more and more.partial)
    if _BEFORE_A_COLON.match(start):
        return False
    lead = _BEFORE_A_NAME.match(start)
    words = _UNCLOSED.sub("", start[lead.end() if lead else 0 :])
    shown = _tidy(_ASIDE.sub(" ", words))
    if not has_words(shown) or _NUMBERED_KEY.fullmatch(_folded(shown), partial=True):
        return True
    if len(voices) > 1 and _PROPER_NAME.fullmatch(shown):
        return True
    names = _folded(shown), _folded(_tidy(words))
    return isinstance(voices, Mapping) and any(isinstance(who, str) and who.startswith(names) for who in voices)


def disarm_start(text: str, voices: Voices) -> str:
    """Keep text from starting with a label: `[2]` becomes `(2)`, and `Guest:` becomes `Guest,`."""
    label = possible_label(text, voices)
    if label and (label.is_certain(voices) or (len(voices) > 1 and label.is_like_a_name)):
        return _LABEL_SIGN.sub(lambda sign: _DISARMED[sign[0]], text[: label.end]) + text[label.end :]
    return text


def disarm_turn(text: str) -> str:
    """Keep the model from reading a label inside a cleaned turn: `Speaker 2:` becomes `Speaker 2,`."""
    return _PROMPT_COLON.sub(",", text) if ":" in text else text


def _bracketed(line: str, voices: Voices) -> Label | None:
    head = _IN_BRACKETS.match(line)
    if not head or head["name"].rstrip().endswith((":", "\uff1a")) or head["name"].lstrip()[:5].lower() == "pause":
        return None
    numbers = _NUMBERED_KEY if len(voices) > 1 and not head["angle"] else _NUMBERED
    label = _read(head, Form.COLON if head["colon"] else Form.BRACKETS, voices, numbers=numbers)
    if label and isinstance(label.who, int) and len(voices) < 2 and "speaker" not in head["name"].lower():
        return None
    return label if label and (not head["angle"] or label.is_certain(voices)) else None


def _read(head: regex.Match[str], form: Form, voices: Voices, *, numbers: regex.Pattern[str]) -> Label | None:
    """In `Host (Mara)`, the speaker is the first that is mapped of the whole, `Host` and `Mara`."""
    whole = _tidy(head["name"])
    name, asides = whole, []
    if _ASIDE.search(head["name"]):
        asides = [_tidy(aside[1:-1]) for aside in _ASIDE.findall(head["name"])]
        name = _tidy(_ASIDE.sub(" ", head["name"])) or asides.pop(0)
    readings = [whole, name] if whole != name else [name]
    if len(voices) > 1 and asides and _PROPER_NAME.fullmatch(name):
        readings += [aside for aside in asides if not aside.isdigit()]
    if isinstance(voices, Mapping):
        for shown in readings:
            if (who := who_is(shown)) in voices:
                return Label(who, f"Speaker {who}" if isinstance(who, int) else shown, head.end(), form)
    for shown in readings:
        if number := (numbers if shown == name else _NUMBERED).fullmatch(_folded(shown)):
            return Label(int(number[1]), f"Speaker {int(number[1])}", head.end(), form)
    aside = next((aside for aside in asides if aside[:1].isupper()), "")
    return Label(who, name, head.end(), form, aside) if (who := _folded(name)) else None


def _is_mapped(who: Who, voices: Voices) -> bool:
    return isinstance(voices, Mapping) and who in voices


def _tidy(name: str) -> str:
    if not name.replace(" ", "").isalnum():
        name = html.unescape(_STYLE.sub("", name[: 2 * MAX_LABEL_CHARS]))
        name = without_emoji(name) if has_words(name) else name
    name = " ".join(visible(name).split()).strip(_WRAPPING)
    return name[1:-1] if len(name) > 2 and name[0] in "'\u2018" and name[-1] in "'\u2019" else name


def _folded(name: str) -> str:
    # Normalising takes quadratic time on a long run of combining marks.
    return unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'") if len(name) <= _MAX_NAME_CHARS else ""
