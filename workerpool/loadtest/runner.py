"""One run of the load mode: meet the server, warm it up, climb the ladder, keep the results."""

import asyncio
import itertools
import wave
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import msgspec

from workerpool.errors import SetupError
from workerpool.loadtest.client import Client, poisson_arrivals
from workerpool.loadtest.report import render
from workerpool.loadtest.results import Results, Worker, this_machine
from workerpool.loadtest.rung import describe, ladder, summarise
from workerpool.loadtest.settings import LoadSettings
from workerpool.loadtest.terminal import Terminal
from workerpool.loadtest.texts import STANDARD_SECONDS, ample_seconds, standard_texts
from workerpool.settings import Settings
from workerpool.units import SAMPLE_BYTES, SAMPLE_RATE

WARM_UP_SECONDS = 1.0
POLL_SECONDS = 0.5


class _Health(msgspec.Struct):
    status: str
    worker_states: list[Worker]


async def run_load(load: LoadSettings, url: str, api_key: str | None, settings: Settings | None) -> int:
    terminal = Terminal()
    texts = itertools.repeat(load.text) if load.text else standard_texts()
    max_seconds = load.max_seconds or (ample_seconds(load.text) if load.text else STANDARD_SECONDS)
    plan: list[tuple[int, float | None]] = [(count, None) for count in ladder(1 if load.rate else load.concurrent)]
    if load.rate:
        plan.append((load.arrivals or load.concurrent, load.rate))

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
            load_flags=msgspec.structs.asdict(load) | {"max_seconds": max_seconds, "url": load.url and client.url},
        )
        terminal.conditions(results)

        for count, rate in plan:
            audio = [bytearray() for _ in range(count)] if load.save else None
            arrivals = poisson_arrivals(rate, count) if rate else None
            client.finished, client.audio_seconds = 0, 0.0

            def status(count: int = count, title: str = describe(count, rate)) -> str:
                return f"{title}: {client.finished} of {count} finished, {client.audio_seconds:.1f} s of audio"

            async with terminal.progress(status):
                batch = list(itertools.islice(texts, count))
                records = await client.send(batch, arrivals, audio, max_seconds=max_seconds)
            rung = summarise(records, load.buffer_ms / 1000, results.rungs[0] if results.rungs else None, rate)
            results.add(rung)
            terminal.rung(rung)
            _keep(load, results, audio or [])  # After every rung, so that an interrupted run leaves what it had.

    terminal.results(results)
    for path in filter(None, (load.json, load.report, load.save)):
        terminal.say(f"Wrote {path}")
    return 1 if results.errors else 0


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
            folder = Path(load.save, f"rate-{rung.rate:g}" if rung.rate else f"concurrent-{rung.requests}")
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
