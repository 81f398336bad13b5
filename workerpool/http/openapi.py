"""GET /openapi.json, from the types that check requests and make replies."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, get_args, get_type_hints

import msgspec
from aiohttp import web

from workerpool.audio.formats import FORMATS
from workerpool.http.elevenlabs.options import DEFAULT_FORMAT, OUR_OPTIONS, OUTPUT_FORMATS
from workerpool.http.elevenlabs.speech import TimedSpeech
from workerpool.http.elevenlabs.voices import ElevenLabsVoice, ElevenLabsVoices
from workerpool.http.errors import Failure, json_reply
from workerpool.http.openai import STREAM_FORMATS, THEIR_NAMES
from workerpool.http.replies import Takes
from workerpool.http.requests import CancelledRequest, LiveRequests
from workerpool.http.voices import UPLOAD_FIELDS, AddedVoice, Voices
from workerpool.options import Options
from workerpool.pool import Health
from workerpool.pool.preview import Preview
from workerpool.version import __version__

routes = web.RouteTableDef()

Schema = dict[str, Any]

_TYPES = (
    *(Options, Takes, Preview, Health, AddedVoice, Voices, Failure),
    *(TimedSpeech, ElevenLabsVoices, LiveRequests, CancelledRequest),
)
_REFERENCE = "#/components/schemas/{name}"
_MODEL: Schema = {"description": "An adapter's name picks it. Any other value means the base model."}
_STRING: Schema = {"type": "string"}
_BINARY: Schema = {"type": "string", "contentMediaType": "application/octet-stream"}
_OBJECT: Schema = {"type": "object"}
_REPLACE: Schema = {"type": "boolean", "default": True, "description": "False makes a taken name a 409."}
_HEADERS = {
    "X-Request-Id": ("string", "Names the request in the server's log."),
    "X-Seed": ("integer", "The seed of the first take."),
    "X-Warning-Count": ("integer", "How many warnings a JSON reply would hold."),
    "X-Queue-Ms": ("integer", "From arrival to the start of work."),
    "X-Prefill-Ms": ("integer", "Spent on the voices and the prompt."),
    "X-TTFB-Ms": ("integer", "From arrival to the first audio made."),
    "X-Audio-Duration": ("number", "Seconds of audio. Whole replies only."),
    "X-Gen-Time": ("number", "Seconds from the start of work to its end. Whole replies only."),
    "X-Finish-Reason": ("string", "`stop`, or `length` if `max_seconds` cut the audio. Whole replies only."),
}


@routes.get("/openapi.json")
async def openapi(_: web.Request) -> web.Response:
    return json_reply(_document())


@functools.cache
def _document() -> Schema:
    _, schemas = msgspec.json.schema_components(_TYPES, ref_template=_REFERENCE)
    fields = schemas["Options"]["properties"]
    schemas["Options"]["additionalProperties"] = False
    schemas["Speech"] = _speech(fields)
    keys = {
        "key": {"type": "http", "scheme": "bearer"},
        "xi-api-key": {"type": "apiKey", "in": "header", "name": "xi-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "workerpool", "version": __version__},
        "security": [*({name: []} for name in keys), {}],
        "paths": _speech_paths(fields) | _elevenlabs_paths(fields) | _other_paths(),
        "components": {"schemas": schemas, "securitySchemes": keys},
    }


def _speech_paths(fields: dict[str, Schema]) -> Schema:
    audio = _audio(get_args(get_type_hints(Options)["format"])) | _json_of(Takes)
    options = _reference("Options")
    forms = dict.fromkeys(("application/json", "application/x-www-form-urlencoded", "multipart/form-data"), options)
    bodies, query = forms | {"text/plain": _STRING}, _query(**fields)
    tts = _operation("Speak a text or a script", audio, bodies, parameters=query)
    script = _operation("Show who would say what, and make no audio", _json_of(Preview), bodies, parameters=query)
    speech = _operation("OpenAI's speech API", audio | {"text/event-stream": _STRING}, _json(_reference("Speech")))
    headers = {name: {"schema": {"type": kind}, "description": text} for name, (kind, text) in _HEADERS.items()}
    tts["responses"]["200"]["headers"] = speech["responses"]["200"]["headers"] = headers
    return {
        "/tts": {"post": tts},
        "/v1/audio/script": {"post": script},
        "/v1/audio/speech": {"post": speech},
        "/v1/audio/speech/stream": _socket("text in as it is written, audio out", "session.config"),
        "/v1/realtime": _socket("OpenAI Realtime, for speech only", "response.create", _query(model=_MODEL)),
    }


def _elevenlabs_paths(fields: dict[str, Schema]) -> Schema:
    ours, voice = {name: fields[name] for name in OUR_OPTIONS}, _in_path("voice_id")
    settings = {"type": ["object", "null"], "properties": {"speed": fields["speed"]}}
    properties = {"text": fields["text"], "model_id": _MODEL, "voice_settings": settings, **ours}
    body = _json(_OBJECT | {"properties": properties, "required": ["text"]})
    parameters = voice + _query(output_format={"enum": list(OUTPUT_FORMATS), "default": DEFAULT_FORMAT})
    audio = _audio(encoding.format for encoding in OUTPUT_FORMATS.values())
    lines = {"application/x-ndjson": _reference(TimedSpeech.__name__)}
    switch = {"type": "boolean", "default": False}
    handshake = parameters + _query(model_id=_MODEL, auto_mode=switch, sync_alignment=switch, **ours)
    filters = _query(search=_STRING, voice_ids={"type": "array", "items": _STRING})
    voices = {"get": _operation("ElevenLabs: list the voices", _json_of(ElevenLabsVoices), parameters=filters)}

    def post(summary: str, reply: dict[str, Schema]) -> Schema:
        return {"post": _operation(f"ElevenLabs: {summary}", reply, body, parameters=parameters)}

    speech = "/v1/text-to-speech/{voice_id}"
    return {
        speech: post("a whole file", audio),
        f"{speech}/stream": post("audio as it is made", audio),
        f"{speech}/with-timestamps": post("a whole file, with each character's time", _json_of(TimedSpeech)),
        f"{speech}/stream/with-timestamps": post("audio and times as they are made, an object a line", lines),
        f"{speech}/stream-input": _socket("ElevenLabs, one text in pieces", "text", handshake),
        f"{speech}/multi-stream-input": _socket("ElevenLabs, several texts", "text and context_id", handshake),
        "/v1/voices": voices,
        "/v2/voices": voices,
        "/v1/voices/{voice_id}": {
            "get": _operation("ElevenLabs: one voice", _json_of(ElevenLabsVoice), parameters=voice)
        },
    }


def _other_paths() -> Schema:
    parts = dict.fromkeys(UPLOAD_FIELDS, _STRING) | {"audio_sample": _BINARY, "replace": _REPLACE}
    upload = {"multipart/form-data": _OBJECT | {"properties": parts, "required": UPLOAD_FIELDS}}
    models = "The model and its adapters, as OpenAI lists them, or as ElevenLabs does if xi-api-key is sent"
    return {
        "/v1/audio/voices": {
            "get": _operation("List the voices", _json_of(Voices)),
            "post": _operation("Add or replace a voice", _json_of(AddedVoice), upload),
        },
        "/v1/audio/voices/{name}": {
            "delete": _operation("Remove a voice", _json(_OBJECT), parameters=_in_path("name"))
        },
        "/v1/models": {"get": _operation(models, _json({"type": ["object", "array"]}))},
        "/v1/audio/models": {"get": _operation("The same, as Open WebUI asks for them", _json(_OBJECT))},
        "/v1/requests": {"get": _operation("The caller's requests that have not ended", _json_of(LiveRequests))},
        "/v1/requests/{id}": {
            "delete": _operation("Cancel a request", _json_of(CancelledRequest), parameters=_in_path("id"))
        },
        "/health": {"get": _operation("The queue and the workers", _json_of(Health), security=[])},
        "/ready": {"get": _operation("200 when a worker can take work, else 503", _json(_OBJECT), security=[])},
        "/metrics": {"get": _operation("Prometheus metrics", {"text/plain": _STRING})},
        "/openapi.json": {"get": _operation("This description", _json(_OBJECT))},
    }


def _speech(options: dict[str, Schema]) -> Schema:
    fields = {THEIR_NAMES.get(name, name): schema for name, schema in options.items()}
    fields["stream"] = {"type": "boolean", "description": "Send audio as it is made. Default: true, except for flac."}
    fields["response_format"] = fields["response_format"] | {"default": "mp3"}
    fields["stream_format"] = {"enum": STREAM_FORMATS, "default": "audio"}
    fields["model"] = _MODEL
    fields["instructions"] = {"description": "Accepted, with no effect."}
    return _OBJECT | {"properties": fields, "required": ["input"]}


def _json(schema: Schema) -> dict[str, Schema]:
    return {"application/json": schema}


def _described(description: str, content: dict[str, Schema]) -> Schema:
    return {"description": description, "content": {kind: {"schema": schema} for kind, schema in content.items()}}


def _operation(summary: str, reply: dict[str, Schema], body: dict[str, Schema] | None = None, **more: Any) -> Schema:
    responses = {"200": _described("Done.", reply), "default": _described("An error.", _json_of(Failure))}
    request = {"requestBody": _described("", body)} if body else {}
    return {"summary": summary, "responses": responses, **request, **more}


def _socket(summary: str, first_message: str, parameters: Sequence[Schema] = ()) -> Schema:
    responses = {
        "101": {"description": f"Send {first_message}."},
        "default": _described("An error.", _json_of(Failure)),
    }
    return {"get": {"summary": f"A WebSocket: {summary}", "responses": responses, "parameters": parameters}}


def _query(**fields: Schema) -> list[Schema]:
    return [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]


def _in_path(name: str) -> list[Schema]:
    return [{"name": name, "in": "path", "required": True, "schema": _STRING}]


def _audio(formats: Iterable[str]) -> dict[str, Schema]:
    return {FORMATS[name].content_type: _BINARY for name in formats}


def _reference(name: str) -> Schema:
    return {"$ref": _REFERENCE.format(name=name)}


def _json_of(kind: type) -> dict[str, Schema]:
    return _json(_reference(kind.__name__))
