"""A stream in the format that it asked for.

The first chunk, which may be empty, comes when the first audio exists. A stream whose speech is cut after that is
finished before the error is raised, since the encoder may still hold the last word.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from workerpool.audio import StreamEncoder
from workerpool.errors import CutSpeech
from workerpool.pool.request import Request

T = TypeVar("T")


def encoded(request: Request) -> Iterator[bytes]:
    encoder = StreamEncoder(request.prepared.encoding)
    try:
        yield from map(encoder.feed, request)
    except CutSpeech:
        if request.samples:
            yield encoder.finish()
        raise
    yield encoder.finish()


async def encoded_async(request: Request, in_thread: Callable[..., Awaitable[Any]]) -> AsyncIterator[bytes]:
    """`in_thread` calls a function off the event loop, as `asyncio.to_thread` does."""
    encoding = request.prepared.encoding

    async def run(function: Callable[..., T], *args: object) -> T:
        return function(*args) if encoding.is_cheap else await in_thread(function, *args)

    encoder = await run(StreamEncoder, encoding)
    try:
        async for pcm in request:
            yield await run(encoder.feed, pcm)
    except CutSpeech:
        if request.samples:
            yield await run(encoder.finish)
        raise
    yield await run(encoder.finish)
