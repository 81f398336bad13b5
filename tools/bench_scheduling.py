"""How live streams fare beside other work, through HTTP.

    python -m tools.bench_scheduling [--model random-realtime] [--device cuda] [--scenarios slots capacity ...]

By default the model is scaled down until two cores are faster than real time. `--model random` is the 1.5B's size.
It exits with 1 if `slots` or `capacity` misses its threshold.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import random
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from statistics import median

import aiohttp
import numpy as np
import soundfile

from tools.bench import random_model
from tools.daemon import Daemon
from workerpool.loadtest.client import Client, poisson_arrivals
from workerpool.loadtest.playback import play
from workerpool.loadtest.settings import BUFFER_MS
from workerpool.loadtest.texts import STANDARD_SECONDS, standard_texts

TEXTS = standard_texts()
LONG_SCRIPT = " ".join(itertools.islice(TEXTS, 270))  # About 8,000 tokens.
SLOTS = 4  # For the scenario of that name: twice its batch.
MOST_SLOWDOWN = 2  # Of a new listener's first audio, at p95, when every slot is taken.
SLOWEST_REFUSAL = 0.25  # Seconds.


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


async def slots(daemon: Daemon, probes: int) -> bool:
    """A new listener's first audio on an idle worker, and with every slot taken. True if it misses its threshold."""
    draw = random.Random(0)

    async def first_audio() -> list[float]:
        times = []
        for _ in range(probes):
            await asyncio.sleep(draw.uniform(0.1, 0.4))
            record = await asyncio.wait_for(client.speak(next(TEXTS), max_seconds=0.3), 30)
            assert record.ttfb, record.error
            times.append(1000 * record.ttfb)
        return times

    async def unread() -> None:
        """Its opening silence fills the socket's buffers, so the server pauses it at once."""
        body = {"text": "[pause 30s]" * 30 + next(TEXTS), "stream": True, "format": "pcm", "max_seconds": 3600}
        async with session.post(f"{daemon.url}/tts", json=body) as reply:
            assert reply.status == 200, await reply.text()
            await asyncio.Future()

    def bulk(count: int, **options: object) -> list[Coroutine]:
        return [others.speak(next(TEXTS), max_seconds=3600, **options) for _ in range(count)]

    def are_far_ahead() -> bool:
        records = others.records
        return len(records) == SLOTS and all(r.audio_seconds > time.perf_counter() - began + 10 for r in records)

    def are_active(count: int) -> Callable[[], bool]:
        return lambda: daemon.health()["active"] >= count

    loads = {
        "streams that nobody reads": (lambda: [unread() for _ in range(SLOTS)], are_active(SLOTS)),
        # Slow playback lets even a slow machine get far ahead of it.
        "downloads with no priority": (lambda: bulk(SLOTS, speed=0.25), are_far_ahead),
        "batch work and unread streams": (
            lambda: [unread() for _ in range(SLOTS)] + bulk(SLOTS, priority="batch"),
            are_active(SLOTS + SLOTS // 2),
        ),
    }
    timeout = aiohttp.ClientTimeout()
    async with (
        Client(daemon.url) as client,
        Client(daemon.url) as others,
        aiohttp.ClientSession(timeout=timeout) as session,
    ):
        await client.speak(next(TEXTS), max_seconds=1)
        alone, missed = await first_audio(), False
        print(f"  first audio alone: p50 {median(alone):.0f} ms, p95 {p95(alone):.0f} ms", flush=True)
        for name, (calls, is_settled) in loads.items():
            began, others.records = time.perf_counter(), []
            async with beside(*calls()):
                while not is_settled():
                    assert time.perf_counter() - began < 60, f"this machine is too slow for {name}"
                    await asyncio.sleep(0.5)
                times = await first_audio()
            ratio = p95(times) / p95(alone)
            missed |= ratio > MOST_SLOWDOWN
            print(
                f"  with every slot taken by {name}: p50 {median(times):.0f} ms, p95 {p95(times):.0f} ms,",
                f"{ratio:.2f} times as long: {verdict(ratio <= MOST_SLOWDOWN)} (at most {MOST_SLOWDOWN})",
                flush=True,
            )
            await asyncio.sleep(1)  # For the server to see the hang-ups.
    return missed


async def capacity(daemon: Daemon, apart: float, seconds: float) -> bool:
    """Live listeners arrive until twice as many have come as are held. True if it misses its threshold."""
    async with Client(daemon.url) as client:
        await client.speak(next(TEXTS), max_seconds=2)
        began, records, calls = time.perf_counter(), client.records, []
        records.clear()
        while not calls or 2 * sum(bool(record.error) for record in records) < len(calls):
            calls.append(asyncio.create_task(client.speak(next(TEXTS), began, max_seconds=3600, priority="live")))
            await asyncio.sleep(apart)
        await asyncio.sleep(seconds)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
    refused = [record.ended - record.sent for record in records if record.status == 429] or [math.inf]
    admitted = [record for record in records if record.status != 429]
    playbacks = [play(record.chunks, BUFFER_MS / 1000, open_until=record.ended) for record in admitted]
    # One that failed or never began has not been held either.
    underruns = sum(len(p.stalls) if p and not r.error else 1 for r, p in zip(admitted, playbacks, strict=True))
    is_met = bool(admitted) and not underruns and max(refused) <= SLOWEST_REFUSAL
    print(
        f"  of {len(records)} live listeners, {len(admitted)} were admitted and had {underruns} underruns in",
        f"{seconds:g} s; the slowest 429 took {1000 * max(refused):.0f} ms: {verdict(is_met)}",
        f"(some admitted, no underrun, at most {1000 * SLOWEST_REFUSAL:.0f} ms)",
        flush=True,
    )
    return not is_met


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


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
    scenarios = ["slots", "capacity", "intake", "saturation", "prefill", "wait"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="as the server takes it; its weights must be random")
    parser.add_argument("--quantize")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scenarios", nargs="+", choices=scenarios, default=scenarios)
    parser.add_argument("--patience", type=float, default=600, help="seconds to watch one intake for")
    parser.add_argument("--streams", type=int, default=30)
    parser.add_argument("--rate", type=float, default=0.4, help="live streams a second: few enough to serve alone")
    parser.add_argument("--probes", type=int, default=30, help="new listeners to time beside each load")
    parser.add_argument("--apart", type=float, default=0.25, help="seconds between the listeners that fill a worker")
    parser.add_argument("--seconds", type=float, default=30, help="how long they then listen")
    args = parser.parse_args()
    model = args.model or random_model("small", "--small")
    common = ["--device", args.device, *(["--quantize", args.quantize] if args.quantize else [])]
    runs = {
        "slots": [(("--batch_per_worker", SLOTS // 2, "--reader_timeout", 600), lambda d: slots(d, args.probes))],
        "capacity": [((), lambda daemon: capacity(daemon, args.apart, args.seconds))],
        "intake": [((), lambda daemon: intake(daemon, args.patience))],
        "saturation": [((), lambda daemon: saturation(daemon, args.streams, args.rate))],
        "prefill": [(("--prefill_workers", 1), lambda daemon: intake(daemon, args.patience))],
        "wait": [(("--max_wait_ms", wait), burst) for wait in (0, 5, 20)],
    }
    missed = False
    with tempfile.TemporaryDirectory() as voices:
        soundfile.write(Path(voices, "new.wav"), np.random.default_rng(0).uniform(-0.2, 0.2, 30 * 24_000), 24_000)
        for scenario in args.scenarios:
            voice_flags = ("--voices", voices) if scenario in ("intake", "prefill") else ()
            for flags, measure in runs[scenario]:
                print(scenario, *flags, flush=True)
                with Daemon(*common, *voice_flags, *flags, model=model, compiled=True) as daemon:
                    missed |= bool(asyncio.run(measure(daemon)))
    sys.exit(missed)


if __name__ == "__main__":
    main()
