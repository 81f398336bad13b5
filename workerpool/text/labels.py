"""Which lines open a turn, and whose."""

import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import regex

from workerpool.errors import InvalidRequest
from workerpool.text.cleaning import visible

Who = int | str  # A speaker's number, or a name in the form that `_folded` gives.
Voices = list[str] | Mapping[Who, str]

_MAX_NAME_CHARS = 100
_DIGITS = r"[0-9\uff10-\uff19]{1,9}"
_HEAD = regex.compile(
    rf"""
    (?:[\s\p{{Default_Ignorable_Code_Point}}]++ | [-*+•>]\s | \#{{1,6}}\s){{0,20}}+ (?P<bold>[*_]{{0,3}}+)
    (?: \[ \s*+ (?:s|speaker)? \s*+ (?P<number>{_DIGITS}) \s*+ \] (?!\() (?:(?P=bold)\s*+[:\uff1a])?
      | (?P<name>[^:\uff1a]++) [:\uff1a] (?!//) )
    (?P=bold)?
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_NUMBERED = regex.compile(r"speaker[ _]?#?([0-9]{1,9})")
_NUMBERED_KEY = regex.compile(r"(?:speaker|s)?[ _]?#?([0-9]{1,9})")
_LIKE_A_NAME = regex.compile(r"(?=\p{L}.{0,39}$)(?:[\w.'\u2019()&·・-]++ ?){1,4}")
# The model's prompt is made of these, and it would obey one that it met inside a turn.
_PROMPT_COLON = regex.compile(
    r":(?<=(?:Speaker|^(?i:speaker)) ?\d{1,9} ?:)|:$(?<=(?:Voice input|Text input|Speech output):)"
)
_DISARMED = str.maketrans(":\uff1a[]", ",,()")


class Label(NamedTuple):
    who: Who
    shown: str
    end: int  # Where the spoken text starts in the line.


def who_is(key: str) -> Who:
    """The speaker that a key of a voice mapping stands for."""
    name = _folded(_tidy(key.strip().rstrip(":\uff1a")))
    return int(number[1]) if (number := _NUMBERED_KEY.fullmatch(name)) else name


def find_labels(lines: list[str], voices: Voices) -> list[Label | None]:
    """Each line's label, if it has one under these voices."""
    labels = [_possible_label(line, voices) for line in lines]
    if isinstance(voices, Mapping):
        names = set(voices)
    elif len(voices) > 1 and not any(label and isinstance(label.who, int) for label in labels):
        names = _leading_names([label for label in labels if label], len(voices))
    else:
        names = set()
    return [label if label and (isinstance(label.who, int) or label.who in names) else None for label in labels]


def label_of(line: str, voices: Voices) -> Label | None:
    """The label that a line has whatever the other lines are: a number, or a mapped name."""
    label = _possible_label(line, voices)
    mapped = label and isinstance(voices, Mapping) and label.who in voices
    return label if label and (mapped or isinstance(label.who, int)) else None


def may_become_label(start: str, voices: Voices) -> bool:
    """Whether a line that starts with these whole words, and has no label yet, could get one from later words."""
    if ":" in start or "\uff1a" in start:
        return False
    head = _HEAD.match(start + ":")
    if not head:  # There are only marks so far.
        return True
    if head["number"] or len(shown := _tidy(head["name"])) > _MAX_NAME_CHARS:
        return False
    name, mapped = _folded(shown), voices if isinstance(voices, Mapping) else ()
    if _NUMBERED_KEY.fullmatch(name, partial=True):
        return True
    return any(isinstance(who, str) and who.startswith(name) for who in mapped)


def disarm_start(text: str, voices: Voices) -> str:
    """Keep text from starting with a label: `[2]` becomes `(2)`, and `Guest:` becomes `Guest,`."""
    if label := label_of(text, voices):
        return text[: label.end].translate(_DISARMED) + text[label.end :]
    return text


def disarm_turn(text: str) -> str:
    """Keep the model from reading a label inside a cleaned turn: `Speaker 2:` becomes `Speaker 2,`."""
    return _PROMPT_COLON.sub(",", text) if ":" in text else text


def _possible_label(line: str, voices: Voices) -> Label | None:
    if not (":" in line or "\uff1a" in line or "]" in line) or not (head := _HEAD.match(line)):
        return None
    end = head.end()
    if head["number"]:
        is_label = len(voices) > 1 or "speaker" in head[0].lower()
        return _numbered(int(head["number"]), end) if is_label else None
    shown = _tidy(head["name"])
    name = _folded(shown)
    if number := _NUMBERED.fullmatch(name):
        return _numbered(int(number[1]), end)
    if not name or (head["name"][-1].isdigit() and line[end : end + 1].isdigit()):  # A time or a score: 9:15.
        return None
    if isinstance(voices, Mapping) and (who := who_is(shown)) in voices:
        return _numbered(who, end) if isinstance(who, int) else Label(who, shown, end)
    return Label(name, shown, end)


def _numbered(number: int, end: int) -> Label:
    return Label(number, f"Speaker {number}", end)


def _tidy(name: str) -> str:
    return " ".join(visible(name).split()).strip("*_[] ")


def _folded(name: str) -> str:
    # Normalising takes quadratic time on a long run of combining marks.
    return unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'") if len(name) <= _MAX_NAME_CHARS else ""


def _leading_names(labels: list[Label], count: int) -> set[Who]:
    """The `count` names that start the most lines, or none if the text is no dialogue."""
    labels = [label for label in labels if _LIKE_A_NAME.fullmatch(label.shown)]
    ranked = Counter(label.who for label in labels).most_common(count + 8)
    if len(ranked) < 2:
        return set()
    if len(ranked) < count or (len(ranked) > count and ranked[count - 1][1] == ranked[count][1]):
        shown = {label.who: label.shown for label in reversed(labels)}
        candidates = ", ".join(f"{shown[who]!r} ({lines})" for who, lines in ranked[:12])
        raise InvalidRequest(
            f"Cannot tell which names the {count} voices are for. These start lines: {candidates}. "
            'Give voice as an object from name to voice, or use "Speaker 1:" labels.',
            param="voice",
        )
    return {who for who, _ in ranked[:count]}
