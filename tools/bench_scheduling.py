"""How live streams fare beside other work, through HTTP.

    python -m tools.bench_scheduling [--full] [--device cuda] [--scenarios intake saturation prefill wait]

By default the model is scaled down until two cores are faster than real time. --full is the full size.
"""

import argparse
import asyncio
import contextlib
import itertools
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from statistics import median

import aiohttp
import numpy as np
import soundfile

from tests.support import Daemon
from tools.bench import random_model
from workerpool.loadtest.client import Client, poisson_arrivals
from workerpool.loadtest.playback import play
from workerpool.loadtest.texts import STANDARD_SECONDS, standard_texts

TEXTS = standard_texts()
LONG_SCRIPT = " ".join(itertools.islice(TEXTS, 270))  # About 8,000 tokens.


def p95(values: list[float]) -> float:
    return float(np.percentile(values, 95))


@contextlib.asynccontextmanager
async def beside(*calls: Coroutine) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(call) for call in calls]
    yield
    for task in tasks:
        assert not task.done(), task.result()
        task.cancel()


async def intake(daemon: Daemon, patience: float) -> None:
    """Gaps between a running stream's frames: alone, and while a long script or a new voice is taken in."""
    arrivals: list[float] = []

    async def listen() -> None:
        """Each part of the reply is one frame, since the listener is never behind."""
        body = {"text": next(TEXTS), "stream": True, "format": "pcm", "max_seconds": 3600}
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            async for _, whole in (await session.post(f"{daemon.url}/tts", json=body)).content.iter_chunks():
                arrivals.extend([time.perf_counter()] * whole)

    async def gaps_during(work: Coroutine) -> tuple[list[float], bool]:
        first, done = len(arrivals) - 1, False
        with contextlib.suppress(TimeoutError):
            record, done = await asyncio.wait_for(work, patience), True
            assert record is None or not record.error, record.error
        return np.diff(arrivals[first:]).tolist(), done

    async with Client(daemon.url) as client, beside(listen()):
        while len(arrivals) < 5:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for name, text, voice in (("a new 30 s voice", next(TEXTS), "new"), ("8,000 tokens", LONG_SCRIPT, None)):
            alone = median((await gaps_during(asyncio.sleep(3)))[0])
            gaps, done = await gaps_during(client.speak(text, voice=voice, max_seconds=0.14))
            print(
                f"  a frame takes {1000 * alone:.0f} ms alone. During {name}{'' if done else ', unfinished'}",
                f"({sum(gaps):.0f} s): median {median(gaps) / alone:.2f}, p95 {p95(gaps) / alone:.2f},",
                f"worst {max(gaps) / alone:.2f} times that",
                flush=True,
            )


async def saturation(daemon: Daemon, streams: int, rate: float) -> None:
    """Poisson arrivals of live streams, on an idle worker and on one that whole-file requests keep full."""
    finished = 0

    async def whole_files(session: aiohttp.ClientSession, seconds: float) -> None:
        nonlocal finished
        while True:
            async with session.post(f"{daemon.url}/tts", json={"text": next(TEXTS), "max_seconds": seconds}) as reply:
                assert reply.status == 200, await reply.text()
                await reply.read()
            finished += 1

    async with Client(daemon.url) as client, aiohttp.ClientSession() as session:
        await client.speak(next(TEXTS), max_seconds=1)
        for files in (0, 48):
            async with beside(*(whole_files(session, 2 + index / 8) for index in range(files))):
                await asyncio.sleep(files / 10)
                texts = list(itertools.islice(TEXTS, streams))
                records = await client.send(texts, poisson_arrivals(rate, streams), max_seconds=STANDARD_SECONDS)
            assert not any(record.error for record in records)
            stalls = sum(len(play(record.chunks, buffer_seconds=0).stalls) for record in records)
            first = [1000 * record.ttfb for record in records]
            print(
                f"  {streams} streams beside {files} whole-file callers: first audio p50 {median(first):.0f} ms,",
                f"p95 {p95(first):.0f} ms; {stalls} stalls with no buffer; {finished} files finished",
                flush=True,
            )


async def burst(daemon: Daemon) -> None:
    """What --max_wait_ms buys a burst, and costs a lone caller."""
    async with Client(daemon.url) as client:
        await client.speak(next(TEXTS), max_seconds=0.3)
        for count in (1, 8):
            rounds = [await client.send(list(itertools.islice(TEXTS, count)), max_seconds=0.5) for _ in range(9)]
            first = median(1000 * median(record.ttfb for record in records) for records in rounds)
            wall = median(1000 * max(record.ended for record in records) for records in rounds)
            print(f"  {count} at once: first audio {first:.0f} ms, all done in {wall:.0f} ms", flush=True)


def main() -> None:
    scenarios = ["intake", "saturation", "prefill", "wait"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scenarios", nargs="+", choices=scenarios, default=scenarios)
    parser.add_argument("--patience", type=float, default=600, help="seconds to watch one intake for")
    parser.add_argument("--streams", type=int, default=30)
    parser.add_argument("--rate", type=float, default=0.4, help="live streams a second: few enough to serve alone")
    args = parser.parse_args()
    model = random_model("full") if args.full else random_model("small", "--small")
    runs = {
        "intake": [((), lambda daemon: intake(daemon, args.patience))],
        "saturation": [((), lambda daemon: saturation(daemon, args.streams, args.rate))],
        "prefill": [(("--prefill_workers", 1), lambda daemon: intake(daemon, args.patience))],
        "wait": [(("--max_wait_ms", wait), burst) for wait in (0, 5, 20)],
    }
    with tempfile.TemporaryDirectory() as voices:
        soundfile.write(Path(voices, "new.wav"), np.random.default_rng(0).uniform(-0.2, 0.2, 30 * 24_000), 24_000)
        for scenario in args.scenarios:
            for flags, measure in runs[scenario]:
                print(scenario, *flags, flush=True)
                with Daemon("--device", args.device, "--voices", voices, *flags, model=model, compiled=True) as daemon:
                    asyncio.run(measure(daemon))


if __name__ == "__main__":
    main()
