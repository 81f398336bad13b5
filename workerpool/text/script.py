"""From a request's text and voices to who says what, and where the pauses go."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from workerpool.errors import InvalidRequest
from workerpool.messages import Turn
from workerpool.text.breaks import split_turn
from workerpool.text.cleaning import clean, has_words
from workerpool.text.joining import join_lines
from workerpool.text.labels import Form, Label, Voices, Who, disarm_turn, possible_label, who_is
from workerpool.text.markup import without_markup
from workerpool.text.pauses import PAUSE_TAG, pause_seconds
from workerpool.text.speakers import find_labels, key_of, labels_and_names, may_be_speaker

VoiceOption = str | list[str] | dict[str, str] | None

MAX_SPEAKERS = 4
MAX_SILENCE_HOURS = 12


class NothingToSay(InvalidRequest):
    """The text has no word in it."""


class Passage(msgspec.Struct, frozen=True):
    """Turns with no pause between them, then silence. Either may be absent."""

    turns: list[Turn]
    pause: float = 0.0


class Speaker(msgspec.Struct, frozen=True):
    label: str  # As a subtitle shows it.
    voice: str | None  # None when the request left this speaker without one.


class Script(msgspec.Struct, frozen=True):
    speakers: list[Speaker]  # Only those who speak; `Turn.speaker` is an index into this.
    passages: list[Passage]
    warnings: list[str] = []  # Sentences for the caller, about what may be a mistake.


class _Block(NamedTuple):
    """A label and the lines up to the next one."""

    who: Who
    shown: str
    lines: list[str]


def parse_script(text: str, voice: VoiceOption, *, normalize: bool = True, split_turns: bool = True) -> Script:
    """Raises InvalidRequest if there is nothing to say, or no telling who says it."""
    voices = voices_of(voice)
    lines = without_markup(text, voices, normalize=normalize).split("\n")
    labels, warnings = find_labels(lines, voices)
    blocks = _blocks(lines, labels, voices)
    read = functools.partial(_spoken, split_turns=split_turns) if normalize else _as_typed
    parts = [(block.who, part) for block in blocks for part in read(block.lines)]
    if not any(isinstance(part, str) and has_words(part) for _, part in parts):
        raise NothingToSay("There is nothing to say: give text with at least one letter or digit.", param="text")

    shown = {block.who: block.shown for block in reversed(blocks)}
    speaking = {who for who, part in parts if isinstance(part, str)}
    if len(speaking) > MAX_SPEAKERS:
        raise InvalidRequest(
            f"The script has {len(speaking)} speakers and the model takes {MAX_SPEAKERS}; merge some or split it.",
            param="text",
        )
    cast, unused = cast_of({block.who: shown[block.who] for block in blocks}, speaking, voices)
    return Script(list(cast.values()), _passages(parts, list(cast)), unused + warnings)


def cast_of(labelled: dict[Who, str], speaking: set[Who], voices: Voices) -> tuple[dict[Who, Speaker], list[str]]:
    """Those who speak, and warnings. `labelled` has each label as it is shown, in order of first appearance."""
    cast: list[Who] = [*sorted(who for who in speaking if isinstance(who, int))]
    cast += (who for who in labelled if isinstance(who, str) and who in speaking)
    chosen = voices if isinstance(voices, Mapping) else _deal(voices, list(labelled), cast)
    speakers = {who: Speaker(labelled[who], chosen.get(who) or None) for who in cast}
    return speakers, _unused(voices, cast, list(speakers.values()))


def first_speaker(labels: list[Label | None], voices: Voices) -> tuple[Who, str]:
    """Who says the text above the first label, and how that speaker is shown."""
    if first := next(filter(None, labels), None):
        return first.who, first.shown
    # With no label to go by, a mapping of names lends its first voice.
    named = isinstance(voices, Mapping) and 1 not in voices
    return next((who for who in voices if isinstance(who, str)), 1) if named else 1, "Speaker 1"


def labels_in(text: str, *, normalize: bool) -> tuple[list[str], list[str]]:
    """A text's labels, and the names that would be labels if `voice` mapped them."""
    return labels_and_names(without_markup(text, [], normalize=normalize).split("\n"))


def is_speakable(text: str, voices: Voices | None = None) -> bool:
    """Whether a stream's text has anything to say, apart from pause tags and labels."""
    if not has_words(text):
        return False
    if has_words(text[0]) and not text[0].isdigit() and ":" not in text and "\uff1a" not in text:
        return True
    lines = text.splitlines()
    blocks = _blocks(lines, [_likely_label(line, voices or []) for line in lines], [])
    return any(has_words(PAUSE_TAG.sub("", clean(block.lines))) for block in blocks)


def silence_of(text: str) -> float:
    """The seconds that a text's pause tags add up to. Raises InvalidRequest for a bad one."""
    return sum(map(pause_seconds, PAUSE_TAG.finditer(clean(text.splitlines()))))


def voices_of(voice: VoiceOption) -> Voices:
    return _by_speaker(voice) if isinstance(voice, dict) else [voice] if isinstance(voice, str) else voice or []


def _by_speaker(mapping: dict[str, str]) -> dict[Who, str]:
    voices: dict[Who, str] = {}
    for key, voice in mapping.items():
        if not (who := who_is(key)) and who != 0:
            raise InvalidRequest(f"{key[:50]!r} cannot be a label; use a name of 1 to 100 characters.", param="voice")
        if voices.setdefault(who, voice) != voice:
            raise InvalidRequest(f"voice gives the speaker {key[:50]!r} two voices; keep one.", param="voice")
    return voices


def _likely_label(line: str, voices: Voices) -> Label | None:
    if not (label := possible_label(line, voices)):
        return None
    takes_names = isinstance(voices, list) and len(voices) > 1 and label.form is Form.COLON
    return label if label.is_certain(voices) or (takes_names and may_be_speaker(label, 1)) else None


def _unused(voices: Voices, cast: list[Who], speakers: list[Speaker]) -> list[str]:
    """A warning for each voice that has nothing to say."""
    if isinstance(voices, Mapping):
        unused = [f"{voice!r} (for {key_of(who)!r})" for who, voice in voices.items() if who not in cast]
    else:
        heard = {speaker.voice for speaker in speakers}
        unused = [repr(voice) for voice in dict.fromkeys(voices) if voice and voice not in heard]
    return [f"The voice {voice} has no lines." for voice in unused]


def _blocks(lines: list[str], labels: list[Label | None], voices: Voices) -> list[_Block]:
    blocks = [_Block(*first_speaker(labels, voices), [])]
    for line, label in zip(lines, labels, strict=True):
        if label:
            blocks.append(_Block(label.who, label.shown, [line[label.end :]]))
        else:
            blocks[-1].lines.append(line)
    return blocks


def _as_typed(lines: list[str]) -> Iterator[str | float]:
    if text := "\n".join(lines).strip():
        yield text


def _spoken(lines: list[str], *, split_turns: bool) -> Iterator[str | float]:
    """The texts of a block's turns, and its pauses in seconds."""
    text, start = clean(lines), 0
    for tag in PAUSE_TAG.finditer(text):
        yield from _turns(text[start : tag.start()], split_turns)
        yield pause_seconds(tag)
        start = tag.end()
    yield from _turns(text[start:], split_turns)


def _turns(text: str, split: bool) -> Iterator[str]:
    text = join_lines(text)
    return map(disarm_turn, filter(has_words, split_turn(text) if split else [text]))


def _deal(voices: list[str], labelled: list[Who], cast: list[Who]) -> dict[Who, str]:
    """Give out a list of voices. A speaker whose turns are all empty still holds a place, if the list has room."""
    if isinstance(cast[0], str):
        return dict(zip(labelled, voices, strict=False))
    by_number: dict[Who, str] = dict(enumerate(voices, start=0 if 0 in labelled else 1))
    return by_number if all(who in by_number for who in cast) else dict(zip(cast, voices, strict=False))


def _passages(parts: list[tuple[Who, str | float]], cast: list[Who]) -> list[Passage]:
    passages: list[Passage] = []
    turns: list[Turn] = []
    for who, part in parts:
        if isinstance(part, str):
            turns.append(Turn(cast.index(who), part))
        elif turns:
            passages.append(Passage(turns, part))
            turns = []
        elif passages:
            passages[-1] = msgspec.structs.replace(passages[-1], pause=passages[-1].pause + part)
        elif part:
            passages.append(Passage([], part))
    if sum(passage.pause for passage in passages) > MAX_SILENCE_HOURS * 3600:
        raise InvalidRequest(f"The pauses add up to over {MAX_SILENCE_HOURS} hours; split the script.", param="text")
    return [*passages, Passage(turns)] if turns else passages
