"""OpenAI's speech API."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import msgspec
from aiohttp import web

from workerpool.errors import InvalidRequest, TTSError
from workerpool.http.bodies import continue_later
from workerpool.http.errors import problem_of
from workerpool.http.fields import read_json
from workerpool.http.front import CALL, FRONT
from workerpool.http.replies import send_audio, send_stream
from workerpool.messages import Capabilities
from workerpool.options import Options
from workerpool.pool import Request
from workerpool.session.compatible import adapter_option, other_voice, prepare_piece, refuse_other_voice
from workerpool.units import FRAME_SAMPLES

routes = web.RouteTableDef()

THEIR_NAMES = {"text": "input", "format": "response_format"}
STREAM_FORMATS = ("audio", "sse")


def options_of(body: Mapping[str, Any], default_format: str, model: Capabilities | None) -> dict[str, Any]:
    """OpenAI's fields as our options. The ones that mean nothing here are dropped."""
    given = {name: value for name, value in body.items() if value is not None}
    values = {"format": default_format} | {name: given[name] for name in Options.__struct_fields__ if name in given}
    values |= {ours: given[theirs] for ours, theirs in THEIR_NAMES.items() if theirs in given}
    if isinstance(voice := given.get("voice"), dict) and voice.keys() == {"id"}:
        values["voice"] = given["voice"] = voice["id"]
    refuse_other_voice(given)
    return adapter_option(given.get("model"), model) | values


def refuse_voice_in_query(request: web.Request, voice: object = None) -> None:
    """These routes take no options from the query, and ignoring its voice would answer in another one."""
    if any(asked not in ("", voice) for asked in request.query.getall("voice", ())):
        raise other_voice("the query string", param="voice")
    refuse_other_voice({**request.query, "voice": voice})


@contextlib.contextmanager
def in_their_names() -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        if theirs := THEIR_NAMES.get(error.param or ""):
            error.message = error.message.replace(f"value for {error.param}:", f"value for {theirs}:")
            error.param = theirs
        raise


@routes.post("/v1/audio/speech", expect_handler=continue_later)
async def speech(request: web.Request) -> web.StreamResponse:
    front = request.app[FRONT]
    values, stream_format = _speech_of(await read_json(request), front.pool.model)
    refuse_voice_in_query(request, values.get("voice"))
    with in_their_names():
        async with front.speaking(values, request[CALL], functools.partial(prepare_piece, front)) as takes:
            if stream_format == "sse":
                events = _events(takes[0], front.encoded(takes[0]))
                return await send_stream(request, takes[0], events, "text/event-stream")
            return await send_audio(request, takes)


def _speech_of(body: Mapping[str, Any], model: Capabilities | None) -> tuple[dict[str, Any], str]:
    """The options and the `stream_format`. The rest of the body is not kept while the request runs."""
    if (stream_format := body.get("stream_format") or "audio") not in STREAM_FORMATS:
        raise InvalidRequest("Bad value for stream_format: use audio or sse.", param="stream_format")
    values = options_of(body, "mp3", model)
    if stream_format == "sse" or values.get("response") == "json":
        values["stream"] = stream_format == "sse"
    # A streamed FLAC has no length in its header, and libsndfile cannot read such a file.
    values.setdefault("stream", values["format"] != "flac")
    return values, stream_format


async def _events(take: Request, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A stream that is cut short says why, and is then aborted like any other."""
    yield _delta(await anext(chunks))
    try:
        async for chunk in chunks:
            yield _delta(chunk)
    except TTSError as error:
        yield _event("error", error=problem_of(error))
        raise
    yield _done(take)


def _delta(audio: bytes) -> bytes:
    return _event("speech.audio.delta", audio=audio) if audio else b""


def _done(take: Request) -> bytes:
    prompt, frames = take.prompt_tokens, math.ceil(take.samples / FRAME_SAMPLES)
    usage = {"input_tokens": prompt, "output_tokens": frames, "total_tokens": prompt + frames}
    return _event("speech.audio.done", usage=usage, finish_reason=take.finish_reason, segments=take.captions)


def _event(kind: str, **fields: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode({"type": kind, **fields})
