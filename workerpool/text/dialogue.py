"""Who is speaking, from one sentence of a stream to the next."""

from collections.abc import Callable, Iterable
from typing import Any

from workerpool.errors import InvalidRequest
from workerpool.text.labels import Who, disarm_start
from workerpool.text.script import VoiceOption, cast_of, parse_script, voices_of
from workerpool.text.stream_labels import ListedNames, StreamLabels

_Turn = tuple[Who | None, list[str]]  # A speaker, and the lines that follow the label.


class Dialogue:
    """Each sentence is a script of its own, so it must be told what the sentences before it settled."""

    def __init__(
        self, voice: VoiceOption, spare_voice: Callable[[list[str]], str], names: ListedNames | None = None
    ) -> None:
        """`spare_voice` names a voice unlike all those that it is given. If it raises, the call can be made again."""
        self._option, self._spare_voice = voice, spare_voice
        self._voices = voices_of(voice)
        self._labels = StreamLabels(self._voices, names)
        self._given: dict[Who, str | None] = {}  # By the caller. None stands for a spare voice.
        self._heard: dict[Who, str] = {}
        self._speaker: Who | None = None
        self._unvoiced: list[_Turn] = []  # Of a call that raised. `StreamLabels` must not read them twice.

    def awaits_second_name(self, sentences: Iterable[str]) -> bool:
        """Whether to wait for more of them before `options_for` gets the first."""
        return self._labels.awaits_second_name(line for sentence in sentences for line in sentence.splitlines())

    def options_for(self, sentence: str) -> dict[str, Any]:
        """Its `text` and `voice`. Raises InvalidRequest if there is no telling who says it."""
        self._unvoiced = self._unvoiced or self._turns_of(sentence)
        turns = [(self.voice_of(who) or self._spare_voice([]), lines) for who, lines in self._unvoiced if lines]
        self._unvoiced = []
        # Numbered labels, and a list of only the voices that speak here, leave the parser nothing to guess.
        voices = list(dict.fromkeys(voice for voice, _ in turns))
        script: list[str] = []
        for voice, (first, *others) in turns:
            script += [f"Speaker {voices.index(voice) + 1}: {first}", *(disarm_start(line, voices) for line in others)]
        return {"text": "\n".join(script), "voice": voices}

    def voice_of(self, who: Who | None) -> str | None:
        """A speaker keeps the voice given at the first label. With no label, it is the voice of an unlabelled text."""
        if who is None:
            return parse_script("Unlabelled.", self._option).speakers[0].voice
        if who not in self._heard:
            self._heard[who] = self._voice_for(who)
        return self._heard[who]

    def _turns_of(self, sentence: str) -> list[_Turn]:
        turns: list[_Turn] = [(self._speaker, [])]
        for line in sentence.splitlines():
            if label := self._labels.read(line):
                turns.append((label.who, [line[label.end :]]))
            else:
                turns[-1][1].append(line)
        self._speaker = turns[-1][0]
        return turns

    def _voice_for(self, who: Who) -> str:
        """The voice that the whole script so far would give."""
        speakers = dict.fromkeys([*self._heard, who], "")
        cast, _ = cast_of(speakers, set(speakers), self._voices)
        for earlier, voice in self._heard.items():
            if cast[earlier].voice != self._given[earlier]:
                raise InvalidRequest(
                    f"{_shown(who)} changes who gets which voice, and {_shown(earlier)} already has {voice!r}. "
                    "Give voice as an object from label to voice, or number the speakers from 1 with a voice for each.",
                    param="voice",
                )
        named = self._voices if isinstance(self._voices, list) else self._voices.values()
        self._given[who] = cast[who].voice
        return cast[who].voice or self._spare_voice([*self._heard.values(), *named])


def _shown(who: Who) -> str:
    return f"Speaker {who}" if isinstance(who, int) else repr(who)
