"""Waits for a voice's download or decoding on the event loop, where it holds up no other request."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from workerpool.audio import Loading, without_waiting
from workerpool.session.lane import Lane

T = TypeVar("T")
MAX_WAITS = 32  # A request may name more voices than the cache holds, and then it must wait in its thread.


async def run_with_voices(lane: Lane, function: Callable[[], T]) -> T:
    """Run a function that asks the library for voices. It is run again after each has loaded, so keep it pure."""
    for _ in range(MAX_WAITS):
        try:
            return await lane.run(without_waiting()(function))
        except Loading as loading:
            await asyncio.wrap_future(loading.finished)
    return await lane.run(function)
