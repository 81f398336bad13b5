"""A condition variable that both threads and coroutines can wait on."""

import asyncio
import collections
import contextlib
import threading
from collections.abc import Callable

# A new request needs about ten iterations of the event loop. Waking a whole batch of readers in one would delay it.
WAKES_PER_ITERATION = 3


class Condition:
    def __init__(self, lock: "threading.RLock | None" = None) -> None:
        self.lock = lock or threading.RLock()
        self._threads = threading.Condition(self.lock)
        self._coroutines: list[tuple[LoopWaker, asyncio.Future[None]]] = []

    @property
    def is_awaited(self) -> bool:
        return bool(self._coroutines)

    def wait_for(self, predicate: Callable[[], bool]) -> None:
        with self.lock:
            self._threads.wait_for(predicate)

    async def async_wait_for(self, predicate: Callable[[], bool]) -> None:
        waker = LoopWaker.of_running_loop()
        while True:
            with self.lock:
                if predicate():
                    return
                self._coroutines.append((waker, future := waker.loop.create_future()))
            await future

    def notify_all(self, *, urgent: bool) -> None:
        """Call it with the lock held. Urgent coroutines wake before others on their loop."""
        self._threads.notify_all()
        while self._coroutines:
            waker, future = self._coroutines.pop()
            waker.wake(future, urgent=urgent)


class LoopWaker:
    """Completes an event loop's futures from another thread, a few in each iteration."""

    _local = threading.local()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._lock = threading.Lock()
        self._pending: collections.deque[asyncio.Future[None]] = collections.deque()

    @classmethod
    def of_running_loop(cls) -> "LoopWaker":
        loop = asyncio.get_running_loop()
        waker: LoopWaker | None = getattr(cls._local, "waker", None)
        if waker is None or waker.loop is not loop:
            waker = cls._local.waker = cls(loop)
        return waker

    def wake(self, future: asyncio.Future[None], *, urgent: bool) -> None:
        with self._lock:
            scheduled = bool(self._pending)
            (self._pending.appendleft if urgent else self._pending.append)(future)
        if not scheduled:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(self._wake_some)

    def _wake_some(self) -> None:
        with self._lock:
            for _ in range(min(WAKES_PER_ITERATION, len(self._pending))):
                if not (future := self._pending.popleft()).done():
                    future.set_result(None)
            if self._pending:
                self.loop.call_soon(self._wake_some)
