"""Who is speaking, from one sentence of a stream to the next."""

from collections.abc import Callable
from typing import Any

from workerpool.text.labels import Label, Who, disarm_start, label_of
from workerpool.text.script import VoiceOption, voices_of


class Dialogue:
    """Each sentence is a script of its own, so it must be told what the sentences before it settled."""

    def __init__(self, voice: VoiceOption, spare_voice: Callable[[list[str]], str]) -> None:
        """`spare_voice` names a voice that differs from all those that it is given."""
        self._spare_voice = spare_voice
        self._voices = voices = voices_of(voice)
        self._listed = voices if isinstance(voices, list) else []
        self._cast: dict[Who, str] = dict(enumerate(voices, start=1)) if isinstance(voices, list) else dict(voices)
        self._heard: dict[Who, str] = {}
        self._speaker: Label | None = None

    def options_for(self, sentence: str) -> dict[str, Any]:
        """Its `text` and `voice`. Only the request's own voices decide what a label is."""
        opening = [f"{self._speaker.shown}:"] if self._speaker else []
        lines = [(line, label_of(line, self._voices)) for line in sentence.splitlines()]
        for label in (label for _, label in lines if label):
            self._speaker = label
            if label.who not in self._heard:
                self._heard[label.who] = self._cast[label.who] = self._voice_for(label.who)
        if self._speaker is None:
            # With the whole list, the parser would guess at names from this one sentence.
            return {"text": sentence, "voice": self._listed[:1]} if self._listed else {"text": sentence}
        # The cast maps numbers, which would make a label of the "1:" in a recipe.
        text = "\n".join([*opening, *(line if label else disarm_start(line, self._cast) for line, label in lines)])
        return {"text": text, "voice": {str(who): name for who, name in self._cast.items()}}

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
