"""GET /openapi.json, from the types that check requests and make replies."""

import functools
import importlib.metadata
from typing import Any

import msgspec
from aiohttp import web

from workerpool.audio.formats import FORMATS
from workerpool.http.errors import Failure, json_reply
from workerpool.http.openai import STREAM_FORMATS, THEIR_NAMES
from workerpool.http.replies import Takes
from workerpool.http.voices import UPLOAD_FIELDS, AddedVoice, Voices
from workerpool.options import Options
from workerpool.pool.pool import Health
from workerpool.pool.preview import Preview

routes = web.RouteTableDef()

Schema = dict[str, Any]

_STRING: Schema = {"type": "string"}
_BINARY: Schema = {"type": "string", "contentMediaType": "application/octet-stream"}
_OBJECT: Schema = {"type": "object"}
_REPLACE: Schema = {"type": "boolean", "default": True, "description": "False makes a taken name a 409."}
_HEADERS = {
    "X-Request-Id": ("string", "Names the request in the server's log."),
    "X-Seed": ("integer", "The seed of the first take."),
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
    types = Options, Takes, Preview, Health, AddedVoice, Voices, Failure
    (options, takes, preview, health, voice, voices, failure), schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    fields = schemas["Options"]["properties"]
    schemas["Options"]["additionalProperties"] = False
    schemas["Speech"] = _speech(fields)

    def operation(summary: str, reply: dict[str, Schema], body: dict[str, Schema] | None = None, **more: Any) -> Schema:
        responses = {"200": _described("Done.", reply), "default": _described("An error.", _json(failure))}
        request = {"requestBody": _described("", body)} if body else {}
        return {"summary": summary, "responses": responses, **request, **more}

    audio = {format.content_type: _BINARY for format in FORMATS.values()} | _json(takes)
    forms = dict.fromkeys(("application/json", "application/x-www-form-urlencoded", "multipart/form-data"), options)
    query = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    bodies = forms | {"text/plain": _STRING}
    tts = operation("Speak a text or a script", audio, bodies, parameters=query)
    script = operation("Show who would say what, and make no audio", _json(preview), bodies, parameters=query)
    speech = operation(
        "OpenAI's speech API", audio | {"text/event-stream": _STRING}, _json({"$ref": "#/components/schemas/Speech"})
    )
    headers = {name: {"schema": {"type": kind}, "description": text} for name, (kind, text) in _HEADERS.items()}
    tts["responses"]["200"]["headers"] = speech["responses"]["200"]["headers"] = headers
    socket = operation("A WebSocket: text in as it is written, audio out", {})
    socket["responses"] = {"101": {"description": "Send session.config."}, "default": socket["responses"]["default"]}
    parts = dict.fromkeys(UPLOAD_FIELDS, _STRING) | {"audio_sample": _BINARY, "replace": _REPLACE}
    upload = {"multipart/form-data": _OBJECT | {"properties": parts, "required": UPLOAD_FIELDS}}
    name = {"name": "name", "in": "path", "required": True, "schema": _STRING}
    return {
        "openapi": "3.1.0",
        "info": {"title": "workerpool", "version": _version()},
        "security": [{"key": []}, {}],
        "paths": {
            "/tts": {"post": tts},
            "/v1/audio/script": {"post": script},
            "/v1/audio/speech": {"post": speech},
            "/v1/audio/speech/stream": {"get": socket},
            "/v1/audio/voices": {
                "get": operation("List the voices", _json(voices)),
                "post": operation("Add or replace a voice", _json(voice), upload),
            },
            "/v1/audio/voices/{name}": {"delete": operation("Remove a voice", _json(_OBJECT), parameters=[name])},
            "/v1/models": {"get": operation("The model, as OpenAI lists it", _json(_OBJECT))},
            "/v1/audio/models": {"get": operation("The model, as Open WebUI asks for it", _json(_OBJECT))},
            "/health": {"get": operation("The queue and the workers", _json(health), security=[])},
            "/ready": {"get": operation("200 when a worker can take work, else 503", _json(_OBJECT), security=[])},
            "/metrics": {"get": operation("Prometheus metrics", {"text/plain": _STRING})},
            "/openapi.json": {"get": operation("This description", _json(_OBJECT))},
        },
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _speech(options: dict[str, Schema]) -> Schema:
    fields = {THEIR_NAMES.get(name, name): schema for name, schema in options.items()}
    fields["stream"] = {"type": "boolean", "description": "Send audio as it is made. Default: true, except for flac."}
    fields["response_format"] = fields["response_format"] | {"default": "mp3"}
    fields["stream_format"] = {"enum": STREAM_FORMATS, "default": "audio"}
    fields["model"] = fields["instructions"] = {"description": "Accepted, with no effect."}
    return _OBJECT | {"properties": fields, "required": ["input"]}


def _json(schema: Schema) -> dict[str, Schema]:
    return {"application/json": schema}


def _described(description: str, content: dict[str, Schema]) -> Schema:
    return {"description": description, "content": {kind: {"schema": schema} for kind, schema in content.items()}}


def _version() -> str:
    try:
        return importlib.metadata.version("vibevoice-workerpool")
    except importlib.metadata.PackageNotFoundError:  # Run from a checkout.
        return "unknown"
