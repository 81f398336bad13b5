"""The one path from a route's options to the queue, with its slow parts kept off the event loop."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any

from aiohttp import web

from workerpool.errors import QueueFull, TTSError
from workerpool.http.budget import BodyBudget
from workerpool.http.settings import HttpSettings
from workerpool.options import Options
from workerpool.pool import Pool, Prepared, Request
from workerpool.pool.preview import Preview, preview_of
from workerpool.session.lane import Lane
from workerpool.session.service import Call, Service

__all__ = ["CALL", "FRONT", "Call", "Front"]

log = logging.getLogger("workerpool")


class Front(Service):
    def __init__(self, pool: Pool, http: HttpSettings) -> None:
        super().__init__(pool)
        self.http = http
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

    def refuse(self, call: Call, error: TTSError) -> None:
        """Log and count a call that never reached the queue. The message stays out: it may quote the text."""
        if not call.accepted:
            self.pool.metrics.refused(error.code)
            option = f" option={error.param}" if error.param in Options.__struct_fields__ else ""
            log.info("request=%s outcome=refused status=%d code=%s%s", call.id, error.status, error.code, option)


FRONT = web.AppKey("front", Front)
CALL = web.RequestKey("call", Call)
