"""Where `say` gets its speech: from workers of its own, or from a server. Both give the model's PCM as it is made."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Literal

import aiohttp
import msgspec

from workerpool.cli.remote import Busy, Remote
from workerpool.errors import EngineError, TTSError, Unavailable
from workerpool.options import Options
from workerpool.pool import Pool
from workerpool.pool.jobs import Caption, Ending

POLL_SECONDS = 0.05
RETRY_SECONDS = 1

Write = Callable[[bytes], None]


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    captions: list[Caption]
    seed: int


async def speak_here(pool: Pool, options: Options, write: Write, tell: Callable[[str], None]) -> Outcome:
    for name in options.voice_names:  # A misspelt name is found before the model loads.
        with contextlib.suppress(Unavailable):  # Whether this voice can be used depends on the model.
            pool.library.get(name)
    pool.start()
    try:
        while not pool.wait_ready(timeout=0):
            tell(pool.health().worker_states[0].loading or "starting")
            await asyncio.sleep(POLL_SECONDS)
        [request] = pool.submit(await asyncio.to_thread(pool.prepare, options), patient=True)
        async for pcm in request:
            write(pcm)
        assert request.ending
        return Outcome(request.ending, request.captions, request.seed)
    finally:
        pool.stop()


class _Problem(msgspec.Struct):
    message: str


class _Event(msgspec.Struct):
    type: str
    audio: bytes = b""
    finish_reason: Literal["stop", "length"] = "stop"
    segments: list[Caption] = []
    error: _Problem | None = None


async def speak_there(remote: Remote, options: Options, write: Write, tell: Callable[[str], None]) -> Outcome:
    """By server-sent events: the one HTTP reply that both streams and says how it ended."""
    body = msgspec.to_builtins(options) | {"stream_format": "sse"}
    if isinstance(options.voice, dict):  # As a string, a speaker called "id" is not taken for OpenAI's {"id": NAME}.
        body["voice"] = msgspec.json.encode(options.voice).decode()
    told = False
    while True:
        try:
            async with remote.call("POST", "/v1/audio/speech", json=body) as reply:
                done = await _listen(reply, write)
            ending: Ending = "stop" if done.finish_reason == "stop" else "limit"
            return Outcome(ending, done.segments, int(reply.headers.get("X-Seed", options.seed)))
        except Busy:
            if not told:
                tell("The server is busy; waiting for it.")
                told = True
            await asyncio.sleep(RETRY_SECONDS)


async def _listen(reply: aiohttp.ClientResponse, write: Write) -> _Event:
    """Returns the closing event."""
    done = None
    async for event in _events(reply):
        if event.error:
            raise EngineError(event.error.message)
        if event.type == "speech.audio.done":
            done = event
        elif event.audio:
            write(event.audio)
    if not done:
        raise TTSError("The server's reply ended early. See its log, and check --url.")
    return done


async def _events(reply: aiohttp.ClientResponse) -> AsyncIterator[_Event]:
    """aiohttp's own line reader would refuse the closing event of a long script."""
    rest = b""
    async for chunk in reply.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield msgspec.json.decode(line.removeprefix(b"data:"), type=_Event)
