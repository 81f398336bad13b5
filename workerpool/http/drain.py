"""Lets accepted work finish before a stop, and counts what does not."""

import math
from asyncio import sleep
from collections.abc import Callable
from time import monotonic

from workerpool.errors import TTSError, Unavailable
from workerpool.http.front import Front
from workerpool.pool import Request

POLL_SECONDS = 0.02


class WorkCut(TTSError):
    """The server has stopped, and some accepted work was not finished or not sent."""

    code = Unavailable.code


class Drain:
    """Creating it refuses new work."""

    def __init__(self, front: Front) -> None:
        self._front, self._limit = front, front.http.drain_timeout or math.inf
        self._deadline = monotonic() + self._limit
        self._patience = 2 * front.pool.settings.worker_timeout  # A frozen worker is replaced in half of that.
        self._lost = set[str]()
        self._failure: WorkCut | None = None
        front.pool.observers.append(self._ended)
        front.pool.drain()
        front.draining.set_result(None)

    async def wait_for(self, unfinished: Callable[[], int]) -> None:
        """Until nothing is unfinished, progress stops, or the time is up."""
        stalled, progress = 0.0, None
        while not self._failure and (count := unfinished()):
            if monotonic() > self._deadline:
                self._cut(count, f"--drain_timeout ({self._limit:g} s) ran out")
            elif stalled > self._patience:
                self._cut(count, f"nothing made progress for {self._patience:g} s")
            await sleep(POLL_SECONDS)
            before, progress = progress, (self._front.pool.progress_at, self._front.sends)
            # Counted in polls, so that a pause of this process is not taken for a stall.
            stalled = 0 if progress != before or self._front.files.busy else stalled + POLL_SECONDS

    def check(self) -> None:
        if self._lost and not self._failure:
            self._cut(0, "no worker was there to finish them")
        if self._failure:
            raise self._failure

    def _cut(self, count: int, cause: str) -> None:
        self._failure = WorkCut(f"The drain cut {count + len(self._lost)} of the accepted requests: {cause}.")

    def _ended(self, request: Request) -> None:
        if isinstance(request.error, Unavailable):
            self._lost.add(request.request_id)
