"""`--test`: run the load test on the server at --url, or on one that is started for it."""

import asyncio
import logging

import msgspec

from workerpool import loadtest
from workerpool.cli.notify import Notifier
from workerpool.cli.serve.daemon import wait_until_ready
from workerpool.http import HttpSettings, serving
from workerpool.pool import Pool
from workerpool.settings import Settings

log = logging.getLogger("workerpool")


async def measure(load: loadtest.LoadSettings, settings: Settings, http: HttpSettings) -> int:
    key = http.api_key[0] if http.api_key else None
    if load.url:
        return await loadtest.run(load, load.url, key, None)
    pool = Pool(settings)
    private = msgspec.structs.replace(http, host="127.0.0.1", port=0, api_keys=None, wyoming_port=None)
    async with serving(pool, private) as url:
        await wait_until_ready(pool, Notifier(), asyncio.Event())
        log.setLevel(logging.WARNING)  # A line for each request would bury the progress display.
        return await loadtest.run(load, url, key, settings)
