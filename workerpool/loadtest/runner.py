"""One run of the load mode: meet the server, warm it up, send each load, keep the results."""

import asyncio
import contextlib
import functools
import itertools
import wave
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import msgspec

from workerpool.errors import SetupError
from workerpool.loadtest.client import Client, poisson_arrivals
from workerpool.loadtest.listeners import next_count, run_trial
from workerpool.loadtest.report import render
from workerpool.loadtest.results import Results, Worker, this_machine
from workerpool.loadtest.rung import Rung, describe, ladder, summarise
from workerpool.loadtest.settings import ARRIVAL_SECONDS, CONCURRENT, HEARD_SECONDS, MOST_REQUESTS, LoadSettings
from workerpool.loadtest.terminal import Terminal
from workerpool.loadtest.texts import STANDARD_SECONDS, ample_seconds, long_texts, standard_texts
from workerpool.settings import Settings
from workerpool.units import SAMPLE_BYTES, SAMPLE_RATE

WARM_UP_SECONDS = 1.0
POLL_SECONDS = 0.5
SETTLE_SECONDS = 5  # A server with other callers may never be idle.


class _Health(msgspec.Struct):
    status: str
    worker_states: list[Worker]
    active: int = 0
    queue_size: int = 0


async def run_load(load: LoadSettings, url: str, api_key: str | None, settings: Settings | None) -> int:
    terminal = Terminal()
    max_seconds = load.max_seconds or _default_seconds(load)
    own_texts = long_texts(max_seconds) if load.listeners else standard_texts()
    options: dict[str, object] = {"max_seconds": max_seconds} | ({"priority": load.priority} if load.priority else {})
    texts = itertools.repeat(load.text) if load.text else own_texts
    concurrent = load.concurrent or (None if load.listeners else CONCURRENT)

    async with Client(url, api_key) as client:
        async with terminal.progress(lambda: "Warming up"):
            workers = await _wait_for_workers(client)
            warm_up = await client.speak(next(texts), max_seconds=min(max_seconds, WARM_UP_SECONDS))
        if warm_up.status in (400, 401, 403, 404, 413):
            hint = " Give the server's key with --api_key." if warm_up.status == 401 else ""
            raise SetupError(f"The server refused the test's request with {warm_up.error}{hint}")
        if warm_up.error:
            terminal.say(f"The warm-up failed. {warm_up.error}")
            return 1
        results = Results(
            started=datetime.now(UTC).replace(microsecond=0),
            url=client.url,
            model=settings.model if settings else await _model(client),
            workers=workers,
            machine=this_machine(),
            server_flags=msgspec.structs.asdict(settings) if settings else None,
            load_flags=msgspec.structs.asdict(load)
            | {"concurrent": concurrent, "max_seconds": max_seconds, "url": load.url and client.url},
        )
        terminal.conditions(results)

        for count, rate in _loads(load, concurrent or MOST_REQUESTS, results.rungs):
            audio = [bytearray() for _ in range(count)] if load.save else None
            batch, buffer_seconds = list(itertools.islice(texts, count)), load.buffer_ms / 1000
            alone = results.rungs[0] if results.rungs else None
            client.records = []
            title = describe(count, rate, load.listeners)
            async with terminal.progress(functools.partial(_status, client, title, count)):
                if load.listeners:
                    await _wait_until_idle(client)
                    records, not_held = await run_trial(client, batch, audio, buffer_seconds, **options)
                    rung = summarise(records, buffer_seconds, alone).as_trial(not_held)
                else:
                    arrivals = poisson_arrivals(rate, count) if rate else None
                    records = await client.send(batch, arrivals, audio, **options)
                    rung = summarise(records, buffer_seconds, alone, rate)
            results.add(rung)
            terminal.rung(rung)
            _keep(load, results, audio or [])  # After every rung, so that an interrupted run leaves what it had.

    terminal.results(results)
    for path in filter(None, (load.json, load.report, load.save)):
        terminal.say(f"Wrote {path}")
    failed = [record for rung in results.rungs for record in rung.records if record.error]
    # A search overloads the server on purpose, so there a full queue is an answer and not a fault.
    return int(any(not load.listeners or record.status != 429 for record in failed))


def _default_seconds(load: LoadSettings) -> float:
    if load.listeners:  # Even the first to arrive then plays for HEARD_SECONDS beside the last.
        return HEARD_SECONDS + ARRIVAL_SECONDS
    return ample_seconds(load.text) if load.text else STANDARD_SECONDS


def _loads(load: LoadSettings, top: int, finished: list[Rung]) -> Iterator[tuple[int, float | None]]:
    """Each load's count of requests, and their rate. The search reads `finished` as it grows."""
    if load.listeners:
        while count := next_count({rung.requests: not rung.not_held for rung in finished}, top):
            yield count, None
    elif load.rate:
        yield from [(1, None), (load.arrivals or top, load.rate)]
    else:
        yield from ((count, None) for count in ladder(top))


def _status(client: Client, title: str, count: int) -> str:
    finished = sum(bool(record.ended) for record in client.records)
    seconds = sum(record.audio_seconds for record in client.records)
    return f"{title}: {finished} of {count} finished, {seconds:.1f} s of audio"


async def _wait_until_idle(client: Client) -> None:
    """Let the server drop the streams of a trial that was given up, so that they do not slow the next."""
    with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
        async with asyncio.timeout(SETTLE_SECONDS):
            while True:
                health = msgspec.json.decode(await client.get("/health"), type=_Health)
                if not health.active and not health.queue_size:
                    return
                await asyncio.sleep(POLL_SECONDS)


async def _wait_for_workers(client: Client) -> list[Worker]:
    while True:
        try:
            health = msgspec.json.decode(await client.get("/health"), type=_Health)
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "it timed out"
            raise SetupError(f"No server answers at {client.url} ({cause}). Start one, or correct --url.") from None
        except ValueError:
            raise SetupError(f"{client.url} is not a workerpool server. Give --url with no route.") from None
        if health.status != "loading":
            return health.worker_states
        await asyncio.sleep(POLL_SECONDS)


async def _model(client: Client) -> str:
    try:
        return str(msgspec.json.decode(await client.get("/v1/models"))["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        return "an unknown model"


def _keep(load: LoadSettings, results: Results, audio: list[bytearray]) -> None:
    try:
        if load.save:
            rung = results.rungs[-1]
            kind = "listeners" if rung.trial else "concurrent"
            folder = Path(load.save, f"rate-{rung.rate:g}" if rung.rate else f"{kind}-{rung.requests}")
            for index, pcm in enumerate(audio):
                if pcm:
                    _write_wav(_with_folder(folder / f"{index:03}.wav"), pcm)
        if load.json:
            _with_folder(Path(load.json)).write_bytes(msgspec.json.encode(results) + b"\n")
        if load.report:
            _with_folder(Path(load.report)).write_text(render(results), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"Cannot write {error.filename or 'the results'}: {error.strerror}.") from None


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write_wav(path: Path, pcm: bytearray) -> None:
    with path.open("wb") as file, wave.open(file, "wb") as wav:
        wav.setparams((1, SAMPLE_BYTES, SAMPLE_RATE, 0, "NONE", ""))
        wav.writeframes(pcm)
