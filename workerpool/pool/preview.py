"""Who would say what, in which voice and for how long, without making any audio."""

import contextlib
import math
from collections.abc import Sequence
from typing import Annotated

import msgspec

from workerpool.audio import VoiceLibrary
from workerpool.errors import Unavailable
from workerpool.options import Options
from workerpool.pool.prepared import Prepared, read_script
from workerpool.settings import doc
from workerpool.text.duration import usual_seconds
from workerpool.text.lexicon import Lexicon
from workerpool.text.script import Passage, labels_in


class PreviewTurn(msgspec.Struct, omit_defaults=True):
    speaker: str
    voice: Annotated[str | None, doc("Null only if it is left to a model that is not loaded.")]
    text: Annotated[str, doc("As the model reads it: cleaned, and with the lexicon's pronunciations.")]
    voice_digest: Annotated[str | None, doc("Changes with the voice's content. Absent until a model is loaded.")] = None


class PreviewModel(msgspec.Struct):
    digest: Annotated[str, doc("Changes with the checkpoint's content, the chosen adapter's, and `--quantize`.")]
    cfg_scale: float
    ddpm_steps: int


class Preview(msgspec.Struct, omit_defaults=True):
    turns: list[PreviewTurn]
    warnings: list[str]
    estimated_seconds: Annotated[float, doc("Of one take at an ordinary pace, with its pauses.")]
    model: Annotated[PreviewModel | None, doc("What would make the audio. Absent until a model is loaded.")] = None
    labels: Annotated[list[str], doc("Only if no voice is given: the speakers' labels in the text.")] = []
    names: Annotated[list[str], doc("Only if no voice is given: names that are speakers once `voice` maps them.")] = []


def preview_of(prepared: Prepared) -> Preview:
    voices = [voice.name for voice in prepared.voices]
    preview = _preview(prepared.passages, prepared.labels, voices, prepared.warnings, prepared.options)
    for shown, turn in zip(preview.turns, (t for passage in prepared.passages for t in passage.turns), strict=True):
        shown.voice_digest = prepared.voices[turn.speaker].digest
    preview.model = PreviewModel(prepared.weights_digest, prepared.cfg_scale, prepared.steps)
    return preview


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
    preview = Preview(turns, [*warnings], round(min(seconds, options.max_seconds or math.inf) / options.speed, 1))
    if options.voice is None:
        preview.labels, preview.names = labels_in(options.text, normalize=options.normalize)
    return preview
