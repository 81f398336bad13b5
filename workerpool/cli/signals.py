"""Lets a long command stop cleanly."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def until_signalled(work: Coroutine[Any, Any, T]) -> T | signal.Signals:
    """A signal stops the work between two writes, never inside one. A second signal ends the process."""
    task, caught = asyncio.create_task(work), []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)

    def on_signal(number: int, _: object) -> None:
        caught.append(signal.Signals(number))
        signal.signal(number, signal.SIG_DFL)
        task.get_loop().call_soon_threadsafe(task.cancel)

    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        return await task
    except asyncio.CancelledError:
        return caught[0]
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
