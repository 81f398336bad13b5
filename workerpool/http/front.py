"""The one path from a route's options to the queue, with its slow parts kept off the event loop."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from aiohttp import web

from workerpool.http.budget import BodyBudget
from workerpool.http.settings import HttpSettings
from workerpool.keys import Keyring
from workerpool.pool import Pool, Prepared, Request
from workerpool.pool.preview import Preview, preview_of
from workerpool.session.lane import Lane
from workerpool.session.service import Call, Service

__all__ = ["CALL", "FRONT", "Call", "Front"]


class Front(Service):
    def __init__(self, pool: Pool, http: HttpSettings, keys: Keyring) -> None:
        super().__init__(pool)
        self.http, self.keys = http, keys
        self.bodies = BodyBudget()
        self.files = Lane("files", threads=max(2, (os.cpu_count() or 1) // 4))
        self.uploads = Lane("uploads", threads=2, backlog=16)
        self.compressed = Lane("compressed bodies", threads=1)

    def close(self) -> None:
        super().close()
        for lane in self.files, self.uploads, self.compressed:
            lane.close()

    async def preview(self, values: Mapping[str, Any]) -> Preview:
        """It refuses what `speaking` would, except for want of room."""
        self.check_open()
        with self.working():
            return await self._with_options(values, lambda options: preview_of(self.pool.prepare(options)))

    @contextlib.asynccontextmanager
    async def speaking(
        self,
        values: Mapping[str, Any],
        call: Call,
        prepare: Callable[[Mapping[str, Any]], Awaitable[Prepared]] | None = None,
    ) -> AsyncIterator[list[Request]]:
        """Queue the takes. However the block is left, a hang-up included, none of them runs on."""
        with self.working():
            prepared = await (prepare or self.prepare)(values)
            takes = call.submit(prepared)
            self.bodies.release(call.id)  # From here --max_queue bounds the text.
            try:
                yield takes
            finally:
                for take in takes:
                    take.close()


FRONT = web.AppKey("front", Front)
CALL = web.RequestKey("call", Call)
