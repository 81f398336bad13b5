"""Threads for one kind of blocking work, so that it holds up only its own kind."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from workerpool.errors import QueueFull

T = TypeVar("T")


class Lane:
    def __init__(self, name: str, threads: int, backlog: int | None = None) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._room = None if backlog is None else asyncio.Semaphore(threads + backlog)
        self._name = name
        self.busy = 0  # Calls that are waiting or running.

    async def run(self, function: Callable[..., T], *args: object) -> T:
        if self._room and self._room.locked():
            raise QueueFull(f"Too many {self._name} are waiting to be read. Try again shortly.")
        async with self._room or contextlib.nullcontext():
            self.busy += 1
            try:
                return await asyncio.get_running_loop().run_in_executor(self._executor, function, *args)
            finally:
                self.busy -= 1

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
