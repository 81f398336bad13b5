"""The life of the daemon: open the port, load, serve, drain."""

import asyncio
import logging
import os
import signal

from workerpool.cli.notify import Notifier
from workerpool.http import HttpSettings, serving
from workerpool.keys import Keyring
from workerpool.pool import Pool

log = logging.getLogger("workerpool")

POLL_SECONDS = 0.05
EXTEND_EVERY_SECONDS, EXTEND_BY_SECONDS = 5, 60


async def serve(pool: Pool, http: HttpSettings, notifier: Notifier) -> None:
    """Serve until a signal, then let the accepted requests finish, or raise WorkCut. A second signal stops at once."""
    signalled = asyncio.Event()

    def on_signal(number: int) -> None:
        if signalled.is_set():
            pool.stop()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            os._exit(128 + number)  # A container's first process cannot be killed from within.
        signalled.set()

    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    keys = Keyring(pool, http.api_key, http.api_keys)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, keys.reload)
    # The event loop holds tasks only weakly. It cancels these when it ends.
    reports = [asyncio.create_task(_feed_watchdog(notifier))]
    async with serving(pool, http, keys) as url:
        if await wait_until_ready(pool, notifier, signalled):
            log.info("Ready on %s", url)
            notifier.send(READY=1, STATUS=f"Serving on {url}")
        while not signalled.is_set():
            if pool.failure:
                raise pool.failure
            await asyncio.sleep(POLL_SECONDS)
        how_long = f"for up to {http.drain_timeout:g} s" if http.drain_timeout else "while work makes progress"
        log.info("Draining %s; a second signal stops at once", how_long)
        notifier.send(STOPPING=1, STATUS="Draining")
        reports.append(asyncio.create_task(_extend_timeout(notifier)))


async def wait_until_ready(pool: Pool, notifier: Notifier, give_up: asyncio.Event) -> bool:
    """Report each stage of loading, and return True once every worker is ready, or False on `give_up`."""
    reported: set[str] = set()
    while not give_up.is_set():
        if pool.failure:
            raise pool.failure
        if pool.wait_ready(timeout=0):
            return True
        for worker in pool.health().worker_states:
            if worker.loading and worker.loading not in reported:
                reported.add(worker.loading)
                log.info("Worker %d: %s", worker.id, worker.loading)
                notifier.send(STATUS=f"Worker {worker.id}: {worker.loading}")
        await asyncio.sleep(POLL_SECONDS)
    return False


async def _extend_timeout(notifier: Notifier) -> None:
    """The drain ends by itself when work stops making progress, so systemd need not cut it short."""
    while True:
        notifier.send(EXTEND_TIMEOUT_USEC=EXTEND_BY_SECONDS * 10**6)
        await asyncio.sleep(EXTEND_EVERY_SECONDS)


async def _feed_watchdog(notifier: Notifier) -> None:
    """This runs in the event loop, so that systemd restarts the daemon if the loop is stuck."""
    while notifier.watchdog_seconds:
        notifier.send(WATCHDOG=1)
        await asyncio.sleep(notifier.watchdog_seconds / 3)
