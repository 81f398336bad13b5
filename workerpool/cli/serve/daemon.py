"""The life of the daemon: open the port, load, serve, drain."""

import asyncio
import logging
import signal

from workerpool.cli.notify import Notifier
from workerpool.http import HttpSettings, serving
from workerpool.pool import Pool

log = logging.getLogger("workerpool")

POLL_SECONDS = 0.05


async def serve(pool: Pool, http: HttpSettings, notifier: Notifier) -> None:
    """Serve until a signal, then let the accepted requests finish. A second signal stops at once."""
    signalled = asyncio.Event()

    def on_signal(number: int) -> None:
        if signalled.is_set():
            pool.stop()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        signalled.set()

    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    watchdog = asyncio.create_task(_feed_watchdog(notifier))
    async with serving(pool, http) as url:
        log.info("Listening on %s; loading %s", url, pool.settings.model)
        if await wait_until_ready(pool, notifier, signalled):
            log.info("Ready on %s", url)
            notifier.send(READY=1, STATUS=f"Serving on {url}")
        while not signalled.is_set():
            if pool.failure:
                raise pool.failure
            await asyncio.sleep(POLL_SECONDS)
        log.info("Draining for up to %g s; a second signal stops at once", http.drain_timeout)
        notifier.send(STOPPING=1, STATUS="Draining")
    watchdog.cancel()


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


async def _feed_watchdog(notifier: Notifier) -> None:
    """This runs in the event loop, so that systemd restarts the daemon if the loop is stuck."""
    while notifier.watchdog_seconds:
        notifier.send(WATCHDOG=1)
        await asyncio.sleep(notifier.watchdog_seconds / 3)
