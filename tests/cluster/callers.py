"""Load for the tests that take things away under it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests import parity
from tools import parity_cases

PARITY_DB = 60


class Callers:
    """Each thread runs `call(number)` back to back. Leaving the block raises the first failure."""

    def __init__(self, threads, call):
        self.done = 0
        self._threads, self._call, self._numbers, self._stop = threads, call, itertools.count(), threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(self._threads)
        self._loops = [self._pool.submit(self._loop) for _ in range(self._threads)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for loop in self._loops:
            loop.result()

    def let_finish(self, count):
        wanted = self.done + count
        while self.done < wanted and not self._stop.wait(0.02):
            pass

    def _loop(self):
        try:
            while not self._stop.is_set():
                self._call(next(self._numbers))
                self.done += 1
        finally:
            self._stop.set()


def check_parity(daemon, case, **options):
    reply = daemon.call("/tts", parity_cases.options(case) | options)
    assert reply.status == 200, reply.body
    assert parity.score(case, reply.body) >= PARITY_DB, case["name"]


def check_all_parity(daemon, **options):
    with ThreadPoolExecutor(len(parity_cases.CASES)) as threads:
        list(threads.map(lambda case: check_parity(daemon, case, **options), parity_cases.CASES))


def workers(daemon, role=None):
    return [worker for worker in daemon.health()["worker_states"] if role in (None, worker["role"])]


def processed(daemon, role=None):
    return [worker["processed"] for worker in workers(daemon, role)]
