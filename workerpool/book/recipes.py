"""From a book's pieces to requests, and to what the engine says will decide their audio."""

import unicodedata
from collections.abc import Callable
from typing import Protocol

import msgspec
import regex

from workerpool.book.document import Book, Piece
from workerpool.book.store import Recipe
from workerpool.errors import STILL_LOADING, InvalidRequest, TTSError, Unavailable
from workerpool.options import Options
from workerpool.pool.preview import Preview, PreviewModel
from workerpool.text.script import MAX_SPEAKERS

CHANGED = "The voice, the model or the server's settings changed during the run."

_NOT_A_LETTER = regex.compile(r"[^\p{L}\p{N}]+")


class Engine(Protocol):
    """The command's own workers, or a server."""

    async def batch(self) -> int:
        """The sum of the workers' batches."""

    async def preview(self, options: Options) -> Preview: ...

    async def speak(self, options: Options, write: Callable[[bytes], None]) -> bool:
        """Hands over PCM as it is made. False if the speech was cut at its length limit."""

    async def wait_until_back(self) -> None:
        """After an error that a restart would explain. Raises if the engine stays away."""


async def cast(book: Book, engine: Engine, options: Options) -> list[str]:
    """Each speaker's voice. Those who have none get what /tts would give them."""
    voices = [speaker.voice for speaker in book.speakers]
    if all(voices):
        named = [voice for voice in voices if voice]
        for voice in set(named):  # A misspelt name is found now, and not in the last chapter.
            await engine.preview(msgspec.structs.replace(options, text="Hello.", voice=voice))
        return named
    if len(voices) > MAX_SPEAKERS:
        missing = ", ".join(repr(speaker.label) for speaker in book.speakers if not speaker.voice)
        raise InvalidRequest(f"With over {MAX_SPEAKERS} speakers, --voice must name a voice for each; add {missing}.")
    labels = [f"Speaker {number}" for number in range(1, len(voices) + 1)]
    script = "\n".join(f"{label}: Hello." for label in labels)
    mapping = {label: voice for label, voice in zip(labels, voices, strict=True) if voice}
    preview = await engine.preview(msgspec.structs.replace(options, text=script, voice=mapping or None))
    chosen = {turn.speaker: turn.voice for turn in preview.turns if turn.voice}
    return [chosen[label] for label in labels]


class Recipes:
    def __init__(self, engine: Engine, options: Options, voices: list[str]) -> None:
        self._engine, self._voices = engine, voices
        self._options = msgspec.structs.replace(options, normalize=False, format="pcm", speed=1.0, priority="batch")
        self._model: PreviewModel | None = None
        self._digests: dict[str | None, str] = {}  # Of the voices, by name.
        self._entries = [(_letters(word), word, said) for word, said in (options.lexicon or {}).items()]

    def request(self, piece: Piece) -> Options:
        """The text gets a speaker's label, so that its own first words are never taken for one.

        A large lexicon is slow to check, so only the entries that might match are sent.
        """
        letters = _letters(piece.text)
        lexicon = {word: said for wanted, word, said in self._entries if wanted in letters}
        voice = [self._voices[piece.speaker]]  # In a list, a name may hold a comma.
        return msgspec.structs.replace(self._options, text=f"Speaker 1: {piece.text}", voice=voice, lexicon=lexicon)

    async def recipe(self, request: Options) -> Recipe:
        """Only the engine knows its voices, its weights, its defaults and its own lexicon.

        Raises if a voice or the model is not what it was for an earlier piece, since a book must not mix them.
        """
        preview = await self._engine.preview(request)
        if not (model := preview.model) or not (voice := preview.turns[0].voice_digest):
            raise Unavailable(f"{STILL_LOADING} If this stays so, the server's release is too old for books.")
        self._model = self._model or model
        if model != self._model or voice != self._digests.setdefault(preview.turns[0].voice, voice):
            raise TTSError(CHANGED, retryable=False)
        text = " ".join(turn.text for turn in preview.turns)
        return Recipe(text, voice, model.digest, request.seed, model.cfg_scale, model.ddpm_steps, request.solver)


def _letters(text: str) -> str:
    return _NOT_A_LETTER.sub("", unicodedata.normalize("NFKD", text).casefold())
