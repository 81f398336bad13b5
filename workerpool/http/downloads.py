"""Waits for a voice's download on the event loop, where it holds up no other request."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from workerpool.audio import Downloading, without_waiting
from workerpool.http.lane import Lane

T = TypeVar("T")


async def run_with_voices(lane: Lane, function: Callable[[], T]) -> T:
    """Run a function that asks the library for voices. It is run again after each download, so keep it pure."""
    while True:
        try:
            return await lane.run(without_waiting()(function))
        except Downloading as download:
            await asyncio.wrap_future(download.finished)
