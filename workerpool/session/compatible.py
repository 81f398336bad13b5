"""The rules that every protocol of another vendor shares."""

from collections.abc import Mapping
from typing import Any

from workerpool.errors import STILL_LOADING, InvalidRequest, Unavailable
from workerpool.messages import Capabilities
from workerpool.pool import Prepared
from workerpool.session.service import Service
from workerpool.text import silence_of
from workerpool.text.script import NothingToSay, Passage

SILENCE_SECONDS = 0.1

# Where other speech servers take a voice: as a recording, as an embedding, or by name.
_VOICE_FIELDS = (
    *("ref_audio", "ref_audio_path", "ref_audio_url", "reference_audio", "reference_audio_filename", "references"),
    *("audio_prompt", "audio_prompt_path", "audio_sample", "prompt_audio", "prompt_speech", "prompt_wav"),
    *("speaker_audio", "speaker_wav", "voice_file", "voice_path", "voice_sample", "voice_samples", "voice_url"),
    *("speaker_embedding", "voice_embedding"),
    *("predefined_voice_id", "reference_id", "speaker", "speaker_id", "speakers", "voice_id", "voice_name", "voices"),
)


def refuse_other_voice(fields: Mapping[str, Any]) -> None:
    """Unknown fields are ignored, but ignoring one of these would answer in the wrong voice."""
    for name in _VOICE_FIELDS:
        if fields.get(name) not in (None, "", [], {}, fields.get("voice")):
            raise other_voice(name)


def other_voice(field: str, *, param: str | None = None) -> InvalidRequest:
    advice = "Remove it and choose a voice by its name; POST /v1/audio/voices adds a recording under a name."
    return InvalidRequest(f"This server cannot take a voice from {field}. {advice}", param=param or field)


def adapter_option(name: object, model: Capabilities | None) -> dict[str, Any]:
    """The option that a client's name for the model stands for. Any name but an adapter's means the base."""
    if not isinstance(name, str):
        return {}
    if model is None:  # The adapters are not known yet, so the name of one would pass for the base.
        raise Unavailable(STILL_LOADING)
    return {"lora": name} if name in model.adapters else {}


async def prepare_piece(service: Service, values: Mapping[str, Any]) -> Prepared:
    """Chat clients send a sentence at a time and stop at an error, so a piece with nothing to say is silence."""
    try:
        return await service.prepare(values)
    except NothingToSay:
        if not values["text"].strip():
            raise
    template = await service.template(values)
    return await service.parse(len(values["text"]), silence, template, values["text"])


def silence(template: Prepared, text: str) -> Prepared:
    """For a text with nothing to say: its pause tags, or else a tenth of a second at any speed."""
    options = template.options
    seconds = silence_of(text) if options.normalize else 0
    return template.with_script([Passage([], seconds or SILENCE_SECONDS * options.speed)], [])
