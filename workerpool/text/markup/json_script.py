"""Upstream's JSON script: `[{"speaker": "1", "text": "Hello."}]`. It is read a turn at a time, as a stream needs."""

import msgspec
import regex

from workerpool.errors import InvalidRequest
from workerpool.text.markup.rewriting import Rule, verbose

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_MEMBER = rf"\s*+ {_STRING} \s*+ : \s*+ (?: {_STRING} | [\w.+\-]++ ) \s*+"
_OPENS_A_LIST = regex.compile(r"\W{0,99}?(?:json\s{1,99})?\[\s*+\{")
_SPEAKER_KEY = regex.compile(r"""["'\u201c]speaker["'\u201d]\s*+:""", regex.IGNORECASE)
_NAME = regex.compile(r"[^<>\p{Cc}\p{Zl}\p{Zp}]{1,60}")


class _Turn(msgspec.Struct):
    speaker: int | str
    text: str


def _as_lines(item: regex.Match[str]) -> str:
    try:
        turn = msgspec.json.decode(item["object"], type=_Turn)
    except ValueError:
        return item[0]
    speaker = str(turn.speaker).strip()
    if not _NAME.fullmatch(speaker):
        return item[0]
    return f"\n<v {speaker}>" + "\n".join(turn.text.splitlines()) + "\n"


TURNS = Rule(
    verbose(
        rf"""
        (?: \[ \s{{0,99}}+ | (?=\{{) (?<=[\n,][ \t\ufeff]{{0,40}}) )
        (?P<object> \{{ {_MEMBER} (?: , {_MEMBER} ){{1,15}}+ \}} )
        (?: \s{{0,99}}+ , )?+ (?: \s{{0,99}}+ \] )?+"""
    ),
    _as_lines,
)


def check_all_read(text: str, lines: str) -> None:
    """What is left of a broken turn would be read aloud by the speaker before it."""
    if _OPENS_A_LIST.match(text) and (left := _SPEAKER_KEY.search(lines)):
        raise InvalidRequest(
            f"Cannot read the JSON script at {lines[left.start() : left.start() + 60]!r}. "
            'Write each turn as {"speaker": "1", "text": "Hello."}, with no list or object inside it.',
            param="text",
        )
