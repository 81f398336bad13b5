"""Who would say what, in which voice and for how long, without making any audio."""

import contextlib
import math
from collections.abc import Sequence
from typing import Annotated

import msgspec
import regex

from workerpool.audio import VoiceLibrary
from workerpool.errors import Unavailable
from workerpool.options import Options
from workerpool.pool.prepared import Prepared, read_script
from workerpool.settings import doc
from workerpool.text.lexicon import Lexicon
from workerpool.text.script import Passage

LETTERS_A_SECOND = 15

_SYLLABLE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\d]")


class PreviewTurn(msgspec.Struct):
    speaker: str
    voice: Annotated[str | None, doc("Null only if it is left to a model that is not loaded.")]
    text: Annotated[str, doc("As the model reads it: cleaned, and with the lexicon's pronunciations.")]


class Preview(msgspec.Struct):
    turns: list[PreviewTurn]
    warnings: list[str]
    estimated_seconds: Annotated[float, doc("Of one take at an ordinary pace, with its pauses.")]


def usual_seconds(text: str) -> float:
    """Roughly how long a text takes to say."""
    return (len(text) + 1 + 2 * len(_SYLLABLE.findall(text))) / LETTERS_A_SECOND


def preview_of(prepared: Prepared) -> Preview:
    voices = [voice.name for voice in prepared.voices]
    return _preview(prepared.passages, prepared.labels, voices, prepared.warnings, prepared.options)


def preview_without_model(options: Options, library: VoiceLibrary, lexicon: Lexicon) -> Preview:
    """Turns are cut, and spare voices chosen, as for a model that takes recordings and several speakers."""
    script = read_script(options, lexicon.with_entries(options.lexicon), None)
    voices = [speaker.voice for speaker in script.speakers]
    if not any(voices):
        voices[0] = library.default_name
    # The library cannot give one of the Realtime model's own voices until that model is loaded.
    for name in options.voice_names:
        with contextlib.suppress(Unavailable):
            library.get(name)
    with contextlib.suppress(Unavailable):
        voices = [voice.name for voice in library.cast([speaker.voice for speaker in script.speakers])]
    return _preview(script.passages, [speaker.label for speaker in script.speakers], voices, script.warnings, options)


def _preview(
    passages: list[Passage], labels: list[str], voices: Sequence[str | None], warnings: list[str], options: Options
) -> Preview:
    turns = [PreviewTurn(labels[t.speaker], voices[t.speaker], t.text) for passage in passages for t in passage.turns]
    seconds = sum(usual_seconds(turn.text) for turn in turns) + sum(passage.pause for passage in passages)
    return Preview(turns, [*warnings], round(min(seconds, options.max_seconds or math.inf) / options.speed, 1))
