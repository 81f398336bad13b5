"""The life of the daemon: open the port, load, serve, drain. Or, with --test, measure it."""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Annotated

import msgspec

from workerpool import loadtest
from workerpool.cli.flags import add_flags, refuse_flags, settings_from, variable_of
from workerpool.cli.notify import Notifier
from workerpool.errors import SetupError
from workerpool.http import HttpSettings, serving
from workerpool.pool import Pool
from workerpool.settings import Settings, doc

log = logging.getLogger("workerpool")

POLL_SECONDS = 0.05
OPEN_FILES = 65_536


class Mode(msgspec.Struct):
    test: Annotated[bool, doc("Measure a server under load, and exit. Without --url it starts its own.")] = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Settings, "engine")
    add_flags(parser, HttpSettings, "HTTP")
    add_flags(parser, Mode, "mode")
    add_flags(parser, loadtest.LoadSettings, "with --test")


def run(args: argparse.Namespace) -> int:
    settings, http = settings_from(args, Settings), _with_credential(settings_from(args, HttpSettings))
    os.environ.pop(variable_of("api_key"), None)  # Workers inherit the environment.
    notifier = Notifier()
    _tune_process()
    if settings_from(args, Mode).test:
        load = settings_from(args, loadtest.LoadSettings)
        if load.url:
            refuse_flags(args, Settings, "cannot change a running server; drop it, or drop --url")
        return asyncio.run(_measure(load, settings, http))
    refuse_flags(args, loadtest.LoadSettings, "is for the load test; add --test, or drop it")
    asyncio.run(_serve(Pool(settings), http, notifier))
    return 0


def _with_credential(http: HttpSettings) -> HttpSettings:
    """systemd's LoadCredential hands over the key as a file."""
    folder = os.environ.pop("CREDENTIALS_DIRECTORY", None)
    if http.api_key or not folder:
        return http
    file = Path(folder, "api_key")
    try:
        key = file.read_text().strip()
    except FileNotFoundError:
        return http
    except (OSError, UnicodeDecodeError):
        key = ""
    if not key:
        raise SetupError(f"{file} is empty or unreadable; put the API key in it")
    return msgspec.structs.replace(http, api_key=key)


def _tune_process() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    logging.getLogger("aiohttp.websocket").setLevel(logging.ERROR)  # It quotes subprotocols, where some put a key.
    # While a thread parses a long script, the event loop waits this long for the GIL after each system call.
    sys.setswitchinterval(0.0005)
    # The collector stops every stream while it runs: spare it the modules, and what lives only for one request.
    gc.freeze()
    gc.set_threshold(20_000)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _serve(pool: Pool, http: HttpSettings, notifier: Notifier) -> None:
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
        if await _load(pool, notifier, signalled):
            log.info("Ready on %s", url)
            notifier.send(READY=1, STATUS=f"Serving on {url}")
        while not signalled.is_set():
            if pool.failure:
                raise pool.failure
            await asyncio.sleep(POLL_SECONDS)
        log.info("Draining for up to %g s; a second signal stops at once", http.drain_timeout)
        notifier.send(STOPPING=1, STATUS="Draining")
    watchdog.cancel()


async def _measure(load: loadtest.LoadSettings, settings: Settings, http: HttpSettings) -> int:
    if load.url:
        return await loadtest.run(load, load.url, http.api_key, None)
    pool = Pool(settings)
    async with serving(pool, msgspec.structs.replace(http, host="127.0.0.1", port=0)) as url:
        await _load(pool, Notifier(), asyncio.Event())
        log.setLevel(logging.WARNING)  # A line for each request would bury the progress display.
        return await loadtest.run(load, url, http.api_key, settings)


async def _load(pool: Pool, notifier: Notifier, give_up: asyncio.Event) -> bool:
    """Report each stage of loading, and return whether every worker got warm."""
    told: set[str] = set()
    while not give_up.is_set():
        if pool.failure:
            raise pool.failure
        if pool.wait_ready(timeout=0):
            return True
        for worker in pool.health().worker_states:
            if worker.loading and worker.loading not in told:
                told.add(worker.loading)
                log.info("Worker %d: %s", worker.id, worker.loading)
                notifier.send(STATUS=f"Worker {worker.id}: {worker.loading}")
        await asyncio.sleep(POLL_SECONDS)
    return False


async def _feed_watchdog(notifier: Notifier) -> None:
    """From the event loop, so that systemd restarts a front whose loop is stuck."""
    while notifier.watchdog_seconds:
        notifier.send(WATCHDOG=1)
        await asyncio.sleep(notifier.watchdog_seconds / 3)
