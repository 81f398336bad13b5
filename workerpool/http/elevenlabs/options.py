"""ElevenLabs' fields as our options."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from workerpool.audio import Encoding
from workerpool.errors import InvalidRequest
from workerpool.http.elevenlabs.voices import VOICE_ID
from workerpool.http.front import FRONT
from workerpool.session.compatible import adapter_option, other_voice, refuse_other_voice

SPEECH_PATH = f"/v1/text-to-speech/{VOICE_ID}"
OUR_OPTIONS = ("seed", "cfg_scale", "ddpm_steps", "solver", "lora", "priority", "lexicon")

DEFAULT_FORMAT = "mp3_44100_128"
_RATES = (8_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_KILOBITS = (32, 64, 96, 128, 192)
_LOSSY = [
    ("mp3", 22_050, 32),
    ("mp3", 24_000, 48),
    *(("mp3", 44_100, kilobits) for kilobits in _KILOBITS),
    *(("opus", 48_000, kilobits) for kilobits in _KILOBITS),
]
OUTPUT_FORMATS = {
    **{f"{name}_{rate}": Encoding(name, rate) for name in ("pcm", "wav") for rate in _RATES},
    **{f"{name}_{rate}_{kilobits}": Encoding(name, rate, bit_rate=1000 * kilobits) for name, rate, kilobits in _LOSSY},
    "mp3_44100": Encoding("mp3", 44_100, bit_rate=128_000),  # LiveKit offers it.
    "ulaw_8000": Encoding("mulaw"),
    "alaw_8000": Encoding("alaw"),
}


def encoding_of(fields: Mapping[str, Any]) -> Encoding:
    name = fields.get("output_format") or DEFAULT_FORMAT
    if not isinstance(name, str) or name not in OUTPUT_FORMATS:
        raise InvalidRequest(f"Bad value for output_format: use {', '.join(OUTPUT_FORMATS)}.", param="output_format")
    return OUTPUT_FORMATS[name]


def options_of(request: web.Request, fields: Mapping[str, Any]) -> dict[str, Any]:
    """From a query, a body or a socket's message. The fields that mean nothing here are dropped."""
    refuse_voice_fields(request, fields)
    values = adapter_option(fields.get("model_id"), request.app[FRONT].pool.model)
    values |= {name: fields[name] for name in OUR_OPTIONS if fields.get(name) is not None}
    if not isinstance(settings := fields.get("voice_settings") or {}, dict):
        raise InvalidRequest("Bad value for voice_settings: send an object.", param="voice_settings")
    return values if settings.get("speed") is None else values | {"speed": settings["speed"]}


def refuse_voice_fields(request: web.Request, fields: Mapping[str, Any]) -> None:
    """Only the path names the voice."""
    voice_id = request.match_info["voice_id"]
    if fields.get("voice") not in (None, "", voice_id):
        raise other_voice("voice")
    refuse_other_voice({**fields, "voice": voice_id})
