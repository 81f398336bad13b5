"""The command's own workers, or a server, as a book uses them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import msgspec

from workerpool.cli.output import tell
from workerpool.cli.remote import Busy, Remote
from workerpool.cli.speaking import RETRY_SECONDS, Write, running, speak_here, speak_there
from workerpool.errors import TTSError
from workerpool.messages import USUAL_BATCH
from workerpool.options import Options
from workerpool.pool import Pool
from workerpool.pool.preview import Preview

RESTART_SECONDS = 600  # How long a run waits for a server that has gone away.

Show = Callable[[str], None]


class _Worker(msgspec.Struct):
    role: str
    batch: int | None = None


class _Health(msgspec.Struct):
    status: str
    worker_states: list[_Worker]

    @property
    def batch(self) -> int:
        """A worker that is still starting does not know its own."""
        batches = [worker.batch for worker in self.worker_states if worker.role != "prefill"]
        usual = max(filter(None, batches), default=USUAL_BATCH)
        return sum(batch or usual for batch in batches) or usual


@dataclass
class Local:
    pool: Pool

    def ready(self, options: Options, show: Show) -> contextlib.AbstractAsyncContextManager[None]:
        return running(self.pool, options, show)

    async def batch(self) -> int:
        return msgspec.convert(self.pool.health(), _Health, from_attributes=True).batch

    async def preview(self, options: Options) -> Preview:
        return await asyncio.to_thread(self.pool.preview, options)

    async def speak(self, options: Options, write: Write) -> bool:
        return (await speak_here(self.pool, options, write)).ending == "stop"

    async def wait_until_back(self) -> None:
        """The pool restarts its own workers, and keeps requests in its queue meanwhile."""


@dataclass
class Server:
    remote: Remote
    _waiting: asyncio.Lock = field(default_factory=asyncio.Lock)  # One piece polls for all.

    @contextlib.asynccontextmanager
    async def ready(self, options: Options, show: Show) -> AsyncIterator[None]:
        while (await self._health()).status == "loading":
            show("the server is loading")
            await asyncio.sleep(RETRY_SECONDS)
        yield

    async def batch(self) -> int:
        return (await self._health()).batch

    async def preview(self, options: Options) -> Preview:
        while True:
            with contextlib.suppress(Busy):
                return await self.remote.fetch("POST", "/v1/audio/script", Preview, json=msgspec.to_builtins(options))
            await asyncio.sleep(RETRY_SECONDS)

    async def speak(self, options: Options, write: Write) -> bool:
        # Some pieces wait at all times, so a busy server is no news.
        return (await speak_there(self.remote, options, write, tell=lambda _: None)).ending == "stop"

    async def wait_until_back(self) -> None:
        async with self._waiting:
            if await self._is_up():
                return
            tell(f"The server is away; waiting up to {RESTART_SECONDS / 60:.0f} minutes for it.")
            deadline = time.monotonic() + RESTART_SECONDS
            while not await self._is_up():
                if time.monotonic() > deadline:
                    raise TTSError("The server did not come back. See its log.")
                await asyncio.sleep(RETRY_SECONDS)

    async def _is_up(self) -> bool:
        try:
            return (await self._health()).status == "ok"
        except TTSError:
            return False

    async def _health(self) -> _Health:
        return await self.remote.fetch("GET", "/health", _Health)
