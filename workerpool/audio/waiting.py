"""Waiting for a voice that another thread downloads or decodes."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextvars import ContextVar

_may_wait = ContextVar("may_wait", default=True)


class Loading(Exception):
    """Raised only under `without_waiting`. Ask again once `finished` is done."""

    def __init__(self, finished: Future[None]) -> None:
        self.finished = finished


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """For a shared thread, in which waiting for one voice would hold up requests for the others."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def shared_future() -> Future[None]:
    """One that a caller who hangs up cannot cancel for the others."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


def wait_for(finished: Future[None]) -> None:
    if not finished.done() and not _may_wait.get():
        raise Loading(finished)
    finished.result()
