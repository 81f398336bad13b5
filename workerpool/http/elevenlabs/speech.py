"""Whole, streamed and timed speech over HTTP."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
from aiohttp import web

from workerpool.errors import InvalidRequest, TooLarge
from workerpool.http.bodies import continue_later
from workerpool.http.elevenlabs.alignment import Aligner, Character, Timed, by_sentence
from workerpool.http.elevenlabs.options import SPEECH_PATH, encoding_of, options_of, refuse_voice_fields
from workerpool.http.elevenlabs.voices import voice_option
from workerpool.http.fields import read_json
from workerpool.http.front import CALL, FRONT, Front
from workerpool.http.replies import CHUNK_BYTES, send_audio, send_stream
from workerpool.pool import Prepared, Request
from workerpool.session.compatible import prepare_piece

routes = web.RouteTableDef()

MAX_TIMED_CHARACTERS = 40_000  # Each takes some 40 bytes of a reply that is built in memory.
LINE_CHARACTERS = 2_000  # Pipecat fails on a line of over 512 KiB.


class Alignment(msgspec.Struct):
    characters: list[str]
    character_start_times_seconds: list[float]
    character_end_times_seconds: list[float]


class TimedSpeech(msgspec.Struct):
    """`alignment` is of the text as it was sent, and `normalized_alignment` of the cleaned text."""

    audio_base64: bytes
    alignment: Alignment | None
    normalized_alignment: Alignment | None


@routes.post(SPEECH_PATH, expect_handler=continue_later)
async def whole(request: web.Request) -> web.StreamResponse:
    async with _speaking(request, stream=False, timed=False) as (take, _):
        return await send_audio(request, [take])


@routes.post(f"{SPEECH_PATH}/stream", expect_handler=continue_later)
async def streamed(request: web.Request) -> web.StreamResponse:
    async with _speaking(request, stream=True, timed=False) as (take, _):
        return await send_audio(request, [take])


@routes.post(f"{SPEECH_PATH}/with-timestamps", expect_handler=continue_later)
async def whole_and_timed(request: web.Request) -> web.StreamResponse:
    async with _speaking(request, stream=False, timed=True) as (take, text):

        def document() -> TimedSpeech:
            sent, cleaned = Aligner(text, take.prepared).advance(take.spans, _seconds(take))
            return TimedSpeech(b"", _alignment(sent), _alignment(cleaned))

        return await send_audio(request, [take], document)


@routes.post(f"{SPEECH_PATH}/stream/with-timestamps", expect_handler=continue_later)
async def streamed_and_timed(request: web.Request) -> web.StreamResponse:
    async with _speaking(request, stream=True, timed=True) as (take, text):
        return await send_stream(request, take, _timed_lines(request.app[FRONT], take, text), "application/x-ndjson")


@contextlib.asynccontextmanager
async def _speaking(request: web.Request, *, stream: bool, timed: bool) -> AsyncIterator[tuple[Request, str]]:
    """The queued take, and its text as it was sent."""
    front, body = request.app[FRONT], await read_json(request)
    if not isinstance(text := body.get("text"), str):
        raise InvalidRequest("Give the text to speak, as a string.", param="text")
    if timed and len(text) > MAX_TIMED_CHARACTERS:
        raise TooLarge(f"Timed speech takes {MAX_TIMED_CHARACTERS:,} characters; split the text.", param="text")
    refuse_voice_fields(request, request.query)
    fields = dict(request.query) | body
    encoding, values = encoding_of(fields), options_of(request, fields)
    del body, fields  # They may be large, and the request may wait for long.
    values |= {"text": text, "voice": await voice_option(request), "stream": stream}
    values |= {"format": encoding.format, "sample_rate": encoding.rate}

    async def prepare(values: Mapping[str, Any]) -> Prepared:
        prepared = await prepare_piece(front, values)
        prepared = replace(prepared, encoding=replace(prepared.encoding, bit_rate=encoding.bit_rate))
        return await front.quick.run(by_sentence, prepared) if timed else prepared

    async with front.speaking(values, request[CALL], prepare) as [take]:
        yield take, text


async def _timed_lines(front: Front, take: Request, text: str) -> AsyncIterator[bytes]:
    """Audio leaves as it is made. A sentence's times follow once its length is known."""
    aligner = await front.quick.run(Aligner, text, take.prepared)
    async for audio in front.encoded(take):
        timed: Timed = [], []
        if len(take.spans) > aligner.sentence_count:
            timed = await front.quick.run(aligner.advance, take.spans)
        yield b"".join(_lines(audio, *timed))
    yield b"".join(_lines(b"", *await front.quick.run(aligner.advance, take.spans, _seconds(take))))


def _lines(audio: bytes, sent: list[Character], cleaned: list[Character]) -> Iterator[bytes]:
    for number in itertools.count():
        characters = slice(number * LINE_CHARACTERS, (number + 1) * LINE_CHARACTERS)
        piece = audio[number * CHUNK_BYTES : (number + 1) * CHUNK_BYTES]
        line = TimedSpeech(piece, _alignment(sent[characters]), _alignment(cleaned[characters]))
        if not (piece or line.alignment or line.normalized_alignment):
            return
        # Python's `splitlines`, which the SDK reads by, also ends a line at these three characters.
        encoded = msgspec.json.encode(line)
        for separator in "\x85\u2028\u2029":
            encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
        yield encoded + b"\n"


def _alignment(characters: list[Character]) -> Alignment | None:
    starts, ends = [round(one.start, 3) for one in characters], [round(one.end, 3) for one in characters]
    return Alignment([one.text for one in characters], starts, ends) if characters else None


def _seconds(take: Request) -> float:
    return take.duration / take.prepared.options.speed
