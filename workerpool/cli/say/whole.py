"""Speech as a whole reply, in which any generation that fails is made again. Its PCM goes into a file."""

import asyncio
import base64
from typing import BinaryIO

import aiohttp
import msgspec

from workerpool.cli.remote import Busy, Remote
from workerpool.cli.speaking import RETRY_SECONDS, Outcome
from workerpool.errors import TTSError
from workerpool.options import Options
from workerpool.pool import Caption, Pool

_AUDIO_START = b'{"audio":"'


class _Take(msgspec.Struct):
    seed: int
    finish_reason: str
    segments: list[Caption]


class _Reply(msgspec.Struct):
    takes: list[_Take]


async def whole_here(pool: Pool, options: Options, pcm: BinaryIO) -> Outcome:
    options = msgspec.structs.replace(options, stream=False)
    [request] = pool.submit(await asyncio.to_thread(pool.prepare, options), patient=True)
    await request.wait()
    await asyncio.to_thread(request.save, pcm)
    assert request.ending
    return Outcome(request.ending, request.captions, request.seed)


async def whole_there(remote: Remote, options: Options, pcm: BinaryIO) -> Outcome:
    body = msgspec.to_builtins(options) | {"stream": False, "response": "json"}
    while True:
        try:
            async with remote.call("POST", "/tts", json=body) as reply:
                [take] = msgspec.json.decode(await _without_audio(reply.content, pcm), type=_Reply).takes
            return Outcome("stop" if take.finish_reason == "stop" else "limit", take.segments, take.seed)
        except Busy:
            await asyncio.sleep(RETRY_SECONDS)


async def _without_audio(content: aiohttp.StreamReader, pcm: BinaryIO) -> bytes:
    """The JSON reply, whose audio is decoded into `pcm` as it comes, since it may be gigabytes."""
    head, rest = await content.readuntil(_AUDIO_START), b""
    while chunk := await content.readany():
        audio, quote, tail = (rest + chunk).partition(b'"')
        end = len(audio) - len(audio) % 4
        pcm.write(base64.b64decode(audio[:end]))
        rest = audio[end:]
        if quote:
            return head + quote + tail + await content.read()
    raise TTSError("The server's reply ended early. See its log, and check --url.")
