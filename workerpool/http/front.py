"""The one path from a route's options to the queue, with its slow parts kept off the event loop."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aiohttp import web

from workerpool.errors import QueueFull, TTSError, Unavailable
from workerpool.http.budget import BodyBudget
from workerpool.http.downloads import run_with_voices
from workerpool.http.lane import Lane
from workerpool.http.settings import HttpSettings
from workerpool.options import Options
from workerpool.pool import Pool, Prepared, Request
from workerpool.pool.pool import new_request_id
from workerpool.pool.preview import Preview, preview_of
from workerpool.pool.streams import encoded_async
from workerpool.text.lexicon import Lexicon

log = logging.getLogger("workerpool")

T = TypeVar("T")
LONG_TEXT = 16_384  # Characters or bytes: a few milliseconds of parsing.


@dataclass
class Call:
    """One HTTP request, or one sentence or incremental reply on a WebSocket."""

    traceparent: str | None = None
    id: str = field(default_factory=new_request_id)
    arrived: float = field(default_factory=time.monotonic)
    accepted: bool = False  # From then on the pool logs and counts it.
    warnings: list[str] = field(default_factory=list)  # From reading its body.

    @property
    def headers(self) -> dict[str, str]:
        """Those of every reply."""
        return {"X-Request-Id": self.id, "X-Content-Type-Options": "nosniff"}


class Front:
    def __init__(self, pool: Pool, http: HttpSettings) -> None:
        self.pool, self.http = pool, http
        self.draining: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.unfinished = 0  # Accepted work whose reply is not yet written: what a drain waits for.
        self.sends = 0  # How often a slow client has taken more of its reply: progress, to a drain.
        self.bodies = BodyBudget()
        cores = os.cpu_count() or 1
        self.quick = Lane("requests", threads=8)
        self.streams = Lane("streams", threads=cores)
        self.files = Lane("files", threads=max(2, cores // 4))
        self.uploads = Lane("uploads", threads=2, backlog=16)
        self.compressed = Lane("compressed bodies", threads=1)
        # Parsing holds the GIL, so a second thread would only take it from the event loop.
        self._scripts = Lane("long texts", threads=1, backlog=max(16, pool.settings.max_queue))

    def close(self) -> None:
        for lane in self.quick, self.streams, self.files, self.uploads, self.compressed, self._scripts:
            lane.close()

    def check_open(self) -> None:
        """For work that does not go through the pool, which makes this check itself."""
        if self.draining.done():
            raise Unavailable("The server is shutting down. Try again shortly.")

    async def parse(self, size: int, function: Callable[..., T], *args: object) -> T:
        """Run a parser, inline if its input is small."""
        return await self._scripts.run(function, *args) if size > LONG_TEXT else function(*args)

    async def prepare(self, values: Mapping[str, Any], lexicon: Lexicon | None = None) -> Prepared:
        return await self._with_options(values, lambda options: self.pool.prepare(options, lexicon))

    async def preview(self, values: Mapping[str, Any]) -> Preview:
        """It refuses what `speaking` would, except for want of room."""
        self.check_open()
        with self.working():
            return await self._with_options(values, lambda options: preview_of(self.pool.prepare(options)))

    async def _with_options(self, values: Mapping[str, Any], function: Callable[[Options], T]) -> T:
        lane = self._scripts if sum(map(_size, values.values())) > LONG_TEXT else self.quick
        return await run_with_voices(lane, lambda: function(Options.checked(values, self.pool.library.names)))

    def submit(self, prepared: Prepared, call: Call, *, in_session: bool = False, final: bool = True) -> list[Request]:
        """A WebSocket's text is accepted work already, so neither a drain nor a long queue ends it."""
        takes = self.pool.submit(
            prepared, call.id, call.arrived, call.traceparent, in_session=in_session, patient=in_session, final=final
        )
        call.accepted = True
        self.bodies.release(call.id)  # From here --max_queue bounds the text.
        return takes

    async def submit_when_room(self, prepared: Prepared, call: Call, *, final: bool = True) -> Request:
        """Queue a WebSocket's sentence or reply, which its client cannot send again."""
        while True:
            with contextlib.suppress(QueueFull):
                return self.submit(prepared, call, in_session=True, final=final)[0]
            await self.pool.wait_for_room()

    @contextlib.asynccontextmanager
    async def speaking(self, values: Mapping[str, Any], call: Call) -> AsyncIterator[list[Request]]:
        """Queue the takes. However the block is left, a hang-up included, none of them runs on."""
        with self.working():
            takes = self.submit(await self.prepare(values), call)
            try:
                yield takes
            finally:
                for take in takes:
                    take.close()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self.unfinished += 1
        try:
            yield
        finally:
            self.unfinished -= 1

    def encoded(self, take: Request) -> AsyncIterator[bytes]:
        return encoded_async(take, self.streams.run)

    def refuse(self, call: Call, error: TTSError) -> None:
        """Log and count a call that never reached the queue. The message stays out: it may quote the text."""
        if not call.accepted:
            self.pool.metrics.refused(error.code)
            option = f" option={error.param}" if error.param in Options.__struct_fields__ else ""
            log.info("request=%s outcome=refused status=%d code=%s%s", call.id, error.status, error.code, option)


def _size(value: object) -> int:
    """Roughly an option's characters."""
    if isinstance(value, dict) and len(value) <= LONG_TEXT:
        return sum(len(key) + (len(item) if isinstance(item, str) else 1) for key, item in value.items())
    return len(value) if isinstance(value, str | list | dict) else 0


FRONT = web.AppKey("front", Front)
CALL = web.RequestKey("call", Call)
