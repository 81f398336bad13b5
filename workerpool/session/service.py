"""The pool as every protocol uses it, with the slow parts kept off the event loop."""

import asyncio
import contextlib
import logging
import os
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from workerpool.errors import TTSError, Unavailable
from workerpool.keys import Account
from workerpool.options import Options
from workerpool.pool import Listener, Pool, Prepared, Request, new_request_id
from workerpool.pool.streams import encoded_async
from workerpool.session.downloads import run_with_voices
from workerpool.session.lane import Lane
from workerpool.text.lexicon import Lexicon

log = logging.getLogger("workerpool")

T = TypeVar("T")
LONG_TEXT = 16_384  # Characters or bytes: a few milliseconds of parsing.


@dataclass
class Call:
    """One HTTP request, or one sentence or incremental reply on a socket."""

    account: Account
    traceparent: str | None = None
    id: str = field(default_factory=new_request_id)
    arrived: float = field(default_factory=time.monotonic)
    accepted: bool = False  # From then on the pool logs and counts it.
    warnings: list[str] = field(default_factory=list)  # From reading its body.

    @property
    def headers(self) -> dict[str, str]:
        """Those of every reply."""
        return {"X-Request-Id": self.id, "X-Content-Type-Options": "nosniff"}

    def submit(
        self, prepared: Prepared, *, in_session: bool = False, listener: Listener | None = None
    ) -> list[Request]:
        """Queue its takes now, or raise."""
        takes = self.account.submit(
            prepared, self.id, self.arrived, self.traceparent, in_session=in_session, listener=listener
        )
        self.accepted = True
        return takes

    def refuse(self, error: TTSError) -> None:
        """Log and count it, unless it has reached the queue."""
        if not self.accepted:
            self.account.refused(self.id, error)

    def another(self) -> "Call":
        """A new call by the same caller."""
        return replace(self, id=new_request_id(), arrived=time.monotonic(), accepted=False, warnings=[])


class Service:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.draining: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.unfinished = 0  # Accepted work whose reply is not yet written: what a drain waits for.
        self.sends = 0  # How often a slow client has taken more of its reply: progress, to a drain.
        self.quick = Lane("requests", threads=8)
        self.streams = Lane("streams", threads=os.cpu_count() or 1)
        # Parsing holds the GIL, so a second thread would only take it from the event loop.
        self._scripts = Lane("long texts", threads=1, backlog=max(16, pool.settings.max_queue))

    def close(self) -> None:
        for lane in self.quick, self.streams, self._scripts:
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

    async def template(self, values: Mapping[str, Any]) -> Prepared:
        """The options, tried on one word. That finds a mistake in them, and loads their voices."""
        return await self.prepare({**values, "text": "Ready."})

    async def _with_options(self, values: Mapping[str, Any], function: Callable[[Options], T]) -> T:
        lane = self._scripts if size_of(values) > LONG_TEXT else self.quick
        return await run_with_voices(lane, lambda: function(Options.checked(values, self.pool.library.names)))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self.unfinished += 1
        try:
            yield
        finally:
            self.unfinished -= 1

    def encoded(self, take: Request) -> AsyncIterator[bytes]:
        return encoded_async(take, self.streams.run)


def explain(error: Exception, request_id: str) -> TTSError:
    """The error as the caller is told it."""
    if isinstance(error, TTSError):
        return error
    # The exception's own message may quote the user's text.
    trace = "".join(traceback.format_tb(error.__traceback__))
    log.error("request=%s met an unexpected %s\n%s", request_id, type(error).__name__, trace)
    return TTSError(f"The server met a fault of its own. Its log has the details under request {request_id}.")


def size_of(values: Mapping[str, Any]) -> int:
    """Roughly the options' characters."""
    return sum(map(_size, values.values()))


def _size(value: object) -> int:
    if isinstance(value, dict) and len(value) <= LONG_TEXT:
        return sum(len(key) + (len(item) if isinstance(item, str) else 1) for key, item in value.items())
    return len(value) if isinstance(value, str | list | dict) else 0
