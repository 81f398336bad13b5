"""Accepted takes as an HTTP reply: a stream, a whole file, or JSON."""

import asyncio
import base64
import contextlib
import functools
import itertools
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, BinaryIO, Literal, cast

import msgspec
from aiohttp import web

from workerpool.errors import EngineError
from workerpool.http.front import CALL, FRONT, Front
from workerpool.pool import Caption, Request
from workerpool.session.service import LONG_TEXT
from workerpool.settings import doc

CHUNK_BYTES = 3 * 2**14  # A multiple of three, so that base64 pieces join.
SPOOL_BYTES = 2**20
LONG_SECONDS = 60


class Take(msgspec.Struct):
    audio: Annotated[bytes, doc("The audio file.")]
    seed: int
    duration: float
    finish_reason: Literal["stop", "length"]
    segments: list[Caption]


class Stats(msgspec.Struct):
    """Over all takes: the earliest start, and the sum of the audio."""

    queue_ms: int | None
    prefill_ms: int | None
    ttfb_ms: int | None
    gen_time: float
    audio_duration: float


class Takes(msgspec.Struct):
    """The reply to `response=json`."""

    request_id: str
    takes: list[Take]
    stats: Stats
    warnings: Annotated[list[str], doc("What may be a mistake in the request.")]


@dataclass(frozen=True)
class _Saved:
    take: Request
    file: BinaryIO
    size: int
    seconds: float

    def chunks(self) -> Iterator[bytes]:
        self.file.seek(0)
        while chunk := self.file.read(CHUNK_BYTES):
            yield chunk


async def send_audio(
    request: web.Request, takes: list[Request], document: Callable[[], msgspec.Struct] | None = None
) -> web.StreamResponse:
    """In the way that the options ask for, or in a JSON `document` whose first field is left empty for the audio."""
    front, prepared = request.app[FRONT], takes[0].prepared
    if prepared.options.stream:
        return await send_stream(request, takes[0], front.encoded(takes[0]), prepared.encoding.content_type)
    with contextlib.ExitStack() as files:
        saved = [await _save(front, take, files) for take in takes]
        stats = _stats(saved)
        if document:
            content_type = "application/json"
            size, chunks = await front.quick.run(_in_document, saved, document)
        elif prepared.options.response == "json":
            content_type = "application/json"
            long = prepared.text_bytes > LONG_TEXT  # The audio is made, so this takes a lane that refuses nobody.
            as_json = functools.partial(_as_json, saved, stats, _warnings(request, takes[0]))
            size, chunks = await front.files.run(as_json) if long else as_json()
        else:
            content_type, size, chunks = prepared.encoding.content_type, saved[0].size, saved[0].chunks()
        headers = _early_headers(request, takes[0], content_type) | {
            "Content-Length": str(size),
            "X-Audio-Duration": f"{saved[0].seconds:.3f}",
            "X-Gen-Time": f"{stats.gen_time:.3f}",
            "X-Finish-Reason": "stop" if all(take.finish_reason == "stop" for take in takes) else "length",
        }
        reply = web.StreamResponse(headers=headers)
        await reply.prepare(request)
        for chunk in chunks:
            await reply.write(chunk)
            await asyncio.sleep(0)  # A fast reader never makes `write` wait, and would keep the loop to itself.
        await reply.write_eof()
        return reply


async def send_stream(
    request: web.Request, take: Request, chunks: AsyncIterator[bytes], content_type: str
) -> web.StreamResponse:
    """The status waits for the first chunk, so that an early failure is still an ordinary error."""
    first = await anext(chunks)
    headers = _early_headers(request, take, content_type)
    headers["X-Accel-Buffering"] = "no"  # Or nginx holds the audio back.
    reply = web.StreamResponse(headers=headers)
    await reply.prepare(request)
    await reply.write(first)
    async for chunk in chunks:
        await reply.write(chunk)
    await reply.write_eof()
    return reply


async def _save(front: Front, take: Request, files: contextlib.ExitStack) -> _Saved:
    await take.wait()
    # Closing the file, as a hang-up does, also stops its encoder at the next write.
    file = cast(BinaryIO, files.enter_context(tempfile.SpooledTemporaryFile(SPOOL_BYTES)))  # noqa: SIM115
    lane = front.quick if take.prepared.encoding.is_cheap and take.duration <= LONG_SECONDS else front.files
    try:
        seconds = await lane.run(take.save, file)
    except OSError as error:
        message = f"The reply could not be spooled to disk: {error.strerror}. Use stream=true."
        raise EngineError(message, retryable=True) from None
    return _Saved(take, file, file.seek(0, 2), seconds)


def _as_json(saved: list[_Saved], stats: Stats, warnings: list[str]) -> tuple[int, Iterable[bytes]]:
    takes = [Take(b"", s.take.seed, s.seconds, s.take.finish_reason, s.take.captions) for s in saved]
    return _filled(Takes(saved[0].take.request_id, takes, stats, warnings), "audio", saved)


def _in_document(saved: list[_Saved], document: Callable[[], msgspec.Struct]) -> tuple[int, Iterable[bytes]]:
    made = document()
    return _filled(made, made.__struct_fields__[0], saved)


def _filled(document: msgspec.Struct, field: str, saved: list[_Saved]) -> tuple[int, Iterable[bytes]]:
    """The document's size and pieces. It is encoded with empty audio, which is then filled in from the files."""
    hollow = msgspec.json.encode(document)
    opening = b'{"%b":"' % field.encode()  # No string holds this, as its quotes would be escaped.
    head, *tails = hollow.split(opening)

    def pieces() -> Iterator[bytes]:
        yield head
        for one, tail in zip(saved, tails, strict=True):
            yield from itertools.chain([opening], map(base64.b64encode, one.chunks()))
            yield from (tail[at : at + CHUNK_BYTES] for at in range(0, len(tail), CHUNK_BYTES))

    return len(hollow) + sum(4 * -(-one.size // 3) for one in saved), pieces()


def _stats(saved: list[_Saved]) -> Stats:
    first = saved[0].take
    ended = max(one.take.times.ended or 0 for one in saved)
    gen_time = ended - (first.times.admitted or ended)
    return Stats(*_stages(first), first.ttfb_ms, round(gen_time, 3), sum(one.seconds for one in saved))


def _warnings(request: web.Request, take: Request) -> list[str]:
    return [*request[CALL].warnings, *take.prepared.warnings]


def _stages(take: Request) -> tuple[int | None, int | None]:
    """Milliseconds in the queue, and in prefill."""

    def between(start: float | None, end: float | None) -> int | None:
        return None if start is None or end is None else round(1000 * (end - start))

    times = take.times
    return between(times.arrived, times.admitted), between(times.admitted, times.prefilled)


def _early_headers(request: web.Request, take: Request, content_type: str) -> dict[str, str]:
    queue_ms, prefill_ms = _stages(take)
    known = {"X-Seed": take.seed, "X-Queue-Ms": queue_ms, "X-Prefill-Ms": prefill_ms, "X-TTFB-Ms": take.ttfb_ms}
    known["X-Warning-Count"] = len(_warnings(request, take))  # Not their words, which quote the caller's text.
    figures = {name: str(value) for name, value in known.items() if value is not None}
    return {"Content-Type": content_type, "Cache-Control": "no-store", **figures}
