"""Where a command gets its speech: from its own workers, or from a server. Both give the model's PCM as it is made."""

import argparse
import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import msgspec

from workerpool.cli.flags import given, refuse_flags, settings_from
from workerpool.cli.remote import Busy, Remote
from workerpool.errors import CutSpeech, EngineError, SetupError, TTSError, Unavailable
from workerpool.options import Options
from workerpool.pool import Caption, Ending, Pool
from workerpool.settings import Settings

POLL_SECONDS = 0.05
RETRY_SECONDS = 1

Write = Callable[[bytes], None]


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    captions: list[Caption]
    seed: int


def speech_flags(args: argparse.Namespace, names: Collection[str], remote: Remote) -> dict[str, Any]:
    """These request options, as given, and the adapter. With --url, the flags of a local engine are refused."""
    values = {name: given(args, name) for name in names}
    if remote.url:
        refuse_flags(args, Settings, "is for a local engine; drop it, or drop --url", skip=(*names, "lexicon", "lora"))
        adapters = getattr(args, "lora", [])  # The variable holds what a server loads, not what a caller chooses.
        if any("=" in name for name in adapters):
            raise SetupError("--lora: with --url, give only the name of one of the server's adapters")
    else:
        adapters = settings_from(args, Settings, skip=(*names, "lexicon")).adapters
    return values | {"lora": only_adapter(adapters)}


def only_adapter(names: Collection[str]) -> str | None:
    """A command speaks with the adapter that it is given."""
    if len(set(names)) > 1:
        raise SetupError("--lora: this command speaks with one adapter; give only that one")
    return next(iter(names), None)


def local_settings(args: argparse.Namespace, skip: Collection[str], **defaults: Any) -> Settings:
    """For workers that serve one caller. Here a lone --voice may be a file."""
    changes = {name: value for name, value in {"reader_timeout": 1e9, **defaults}.items() if given(args, name) is None}
    if os.path.isfile(voice := given(args, "voice") or ""):  # noqa: PTH113 (never raises)
        changes["voice"] = voice
    return msgspec.structs.replace(settings_from(args, Settings, skip=skip), **changes)


def local_options(pool: Pool, values: dict[str, Any]) -> Options:
    """For a pool that has `local_settings`."""
    if pool.settings.voice:
        return msgspec.structs.replace(Options.checked(values | {"voice": None}), voice=pool.library.default_name)
    return Options.checked(values, pool.library.names)


@contextlib.asynccontextmanager
async def running(pool: Pool, options: Options, tell: Callable[[str], None]) -> AsyncIterator[None]:
    """The pool's workers are warm inside the block, and gone after it."""
    for name in options.voice_names:  # A misspelt name is found before the model loads.
        with contextlib.suppress(Unavailable):  # Whether this voice can be used depends on the model.
            pool.library.get(name)
    pool.start()
    try:
        while not pool.wait_ready(timeout=0):
            tell(pool.health().worker_states[0].loading or "starting")
            await asyncio.sleep(POLL_SECONDS)
        yield
    finally:
        pool.stop()


async def speak_here(pool: Pool, options: Options, write: Write) -> Outcome:
    [request] = pool.submit(await asyncio.to_thread(pool.prepare, options), patient=True)
    async for pcm in request:
        write(pcm)
    assert request.ending
    return Outcome(request.ending, request.captions, request.seed)


class _Problem(msgspec.Struct):
    message: str
    code: str | None = None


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
        if event.error and event.error.code == CutSpeech.code:
            raise CutSpeech(event.error.message)
        if event.error:
            raise EngineError(event.error.message, retryable=event.error.code == Unavailable.code)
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
