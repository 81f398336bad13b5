"""Who is speaking, from one sentence of a WebSocket to the next."""

from typing import Any

from workerpool.audio import VoiceLibrary
from workerpool.options import Options
from workerpool.text.labels import Label, Who, find_labels, who_is


class Dialogue:
    """Each sentence is a script of its own, so it must be told what the sentences before it settled."""

    def __init__(self, options: Options, library: VoiceLibrary) -> None:
        self._library = library
        voice = options.voice
        self._listed = [voice] if isinstance(voice, str) else voice if isinstance(voice, list) else []
        self._cast: dict[Who, str] = dict(enumerate(self._listed, start=1))
        if isinstance(voice, dict):
            self._cast = {who_is(label): name for label, name in voice.items()}
        self._heard: dict[Who, str] = {}
        self._speaker: Label | None = None

    def options_for(self, sentence: str) -> dict[str, Any]:
        """Its `text` and, once there has been a label, its `voice`."""
        text = f"{self._speaker.shown}:\n{sentence}" if self._speaker else sentence
        for label in filter(None, find_labels(sentence.splitlines(), self._cast)):
            self._speaker = label
            if label.who not in self._heard:
                self._heard[label.who] = self._cast[label.who] = self._voice_for(label.who)
        if self._speaker is None:
            return {"text": text}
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
        return unused[0] if unused else self._library.cast([*taken, *self._cast.values(), None])[-1].name
