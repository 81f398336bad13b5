"""Who is speaking, from one sentence of a stream to the next."""

from collections.abc import Callable
from typing import Any

from workerpool.text.labels import Label, Who, disarm_start, label_of
from workerpool.text.script import VoiceOption, parse_script, voices_of


class Dialogue:
    """Each sentence is a script of its own, so it must be told what the sentences before it settled."""

    def __init__(self, voice: VoiceOption, spare_voice: Callable[[list[str]], str]) -> None:
        """`spare_voice` names a voice unlike all those that it is given. If it raises, the call can be made again."""
        self._option, self._spare_voice = voice, spare_voice
        self._voices = voices = voices_of(voice)
        self._listed = voices if isinstance(voices, list) else []
        self._cast: dict[Who, str] = dict(enumerate(voices, start=1)) if isinstance(voices, list) else dict(voices)
        self._heard: dict[Who, str] = {}
        self._speaker: Label | None = None

    def options_for(self, sentence: str) -> dict[str, Any]:
        """Its `text` and `voice`. Only the request's own voices decide what a label is."""
        opening = [f"{self._speaker.shown}:"] if self._speaker else []
        lines = [(line, label_of(line, self._voices)) for line in sentence.splitlines()]
        labels = [label for _, label in lines if label]
        for label in labels:
            self.voice_of(label.who)
        self._speaker = labels[-1] if labels else self._speaker
        if self._speaker is None:
            # With the whole list, the parser would guess at names from this one sentence.
            return {"text": sentence, "voice": self._listed[:1]} if self._listed else {"text": sentence}
        # The cast maps numbers, which would make a label of the "1:" in a recipe.
        text = "\n".join([*opening, *(line if label else disarm_start(line, self._cast) for line, label in lines)])
        return {"text": text, "voice": {str(who): name for who, name in self._cast.items()}}

    def voice_of(self, who: Who | None) -> str | None:
        """A speaker keeps the voice given at the first label. With no label, it is the voice of an unlabelled text."""
        if who is None:
            return parse_script("Unlabelled.", self._option).speakers[0].voice
        if who not in self._heard:
            self._heard[who] = self._cast[who] = self._voice_for(who)
        return self._heard[who]

    def _voice_for(self, who: Who) -> str:
        if who == 0 and self._listed and not self._heard:
            self._cast = dict(enumerate(self._listed))
        taken = list(self._heard.values())
        unused = [name for name in self._listed if name not in taken]
        own = self._cast.get(who)
        # A newcomer without a place in the list may already have borrowed this speaker's voice.
        if own and (not self._listed or self._listed.count(own) > taken.count(own)):
            return own
        return unused[0] if unused else self._spare_voice([*taken, *self._cast.values()])
