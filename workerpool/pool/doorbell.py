"""Wakes readers on an event loop from another thread, a few at a time."""

import asyncio
import collections
import contextlib
import threading

# A new request needs about ten turns of the loop. Were a whole batch of frames written in one, each could be long.
WAKES_A_TURN = 3


class Doorbell:
    _local = threading.local()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._lock = threading.Lock()
        self._rung: collections.deque[asyncio.Future[None]] = collections.deque()

    @classmethod
    def of_running_loop(cls) -> "Doorbell":
        loop = asyncio.get_running_loop()
        bell: Doorbell | None = getattr(cls._local, "bell", None)
        if bell is None or bell.loop is not loop:
            bell = cls._local.bell = cls(loop)
        return bell

    def ring(self, sleeper: asyncio.Future[None], *, urgent: bool) -> None:
        with self._lock:
            answering = bool(self._rung)
            (self._rung.appendleft if urgent else self._rung.append)(sleeper)
        if not answering:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        with self._lock:
            for _ in range(min(WAKES_A_TURN, len(self._rung))):
                if not (sleeper := self._rung.popleft()).done():
                    sleeper.set_result(None)
            if self._rung:
                self.loop.call_soon(self._answer)
