"""How many live streams one front process holds, with a stand-in worker that only paces frames.

The stand-in answers at once, so all of the time to first audio is overhead. That time is taken twice: by the client
that holds the streams, whose own event loop is as busy as the front's, and by a probe that does nothing else.
Usage: python tools/bench_front.py [--format pcm|mp3] [--streams 510]
"""

import argparse
import asyncio
import collections
import contextlib
import functools
import gc
import http.client
import json
import os
import queue
import random
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import aiohttp
import numpy as np
import psutil

from workerpool import cli, messages, wire
from workerpool.loadtest.client import Client, Record, poisson_arrivals
from workerpool.loadtest.playback import listeners_held, play
from workerpool.loadtest.settings import BUFFER_MS
from workerpool.pool import Pool
from workerpool.pool.process import ProcessLink
from workerpool.units import FRAME_SAMPLES, FRAME_SECONDS

TEXT = "The ferry left at noon, and nobody on the quay thought to wave until it had almost passed the lighthouse."
FRAMES = 60
SECONDS = FRAMES * FRAME_SECONDS
BATCHES = 8  # Frames come in this many bursts a frame time, as from eight batched workers.
PROBES_A_SECOND = 25
MP3_BYTES_A_SECOND = 96_000 / 8


def be_the_worker() -> None:
    """Every job gets FRAMES frames of its voice's sample, so that encoders have real speech to work on."""
    commands, spoken = queue.SimpleQueue(), {}
    batches = collections.deque({} for _ in range(BATCHES))  # The next one due is first: job id -> frames to come.

    def listen() -> None:
        codec = wire.CommandCodec()
        while packet := wire.read_packet(sys.stdin.buffer):
            commands.put(codec.decode(packet))
        os._exit(0)

    def send(events: list[messages.Event]) -> None:
        wire.write_packet(sys.stdout.buffer, wire.encode(events))

    threading.Thread(target=listen, daemon=True).start()
    model = messages.Capabilities(context=65_536, speakers=4, voices="recordings", steps=10, cfg_scale=1.3)
    send([messages.Ready(os.getpid(), "cpu", "eager", model)])
    due = time.monotonic()
    while True:
        try:
            job = commands.get(timeout=max(0, due - time.monotonic()))
        except queue.Empty:
            batch, events = batches[0], []
            for job_id, frames in list(batch.items()):
                events.append(messages.Audio(job_id, frames.pop(0)))
                if not frames:
                    events.append(messages.Finished(job_id, "stop", []))
                    del batch[job_id]
            send([*events, messages.Stats(rows=len(events))])
            batches.rotate(-1)
            due += FRAME_SECONDS / BATCHES
            continue
        if isinstance(job, messages.Cancel):
            for batch in batches:
                batch.pop(job.id, None)
        elif isinstance(job, messages.Job):
            if (voice := job.voices[0]).digest not in spoken:
                samples = np.resize(np.frombuffer(voice.data, np.float32), (FRAMES, FRAME_SAMPLES))
                spoken[voice.digest] = [(frame * 32767).astype("<i2").tobytes() for frame in samples]
            first, *batches[-1][job.id] = spoken[voice.digest]
            begun = [messages.Accepted(job.id), messages.Admitted(job.id), messages.Prefilled(job.id, 1)]
            send([*begun, messages.Audio(job.id, first)])


def be_the_front(flags: list[str]) -> None:
    """The real command, but for the worker that it starts."""
    launch = functools.partial(ProcessLink, command=[sys.executable, __file__, "worker"])
    with mock.patch("workerpool.cli.serve.Pool", functools.partial(Pool, launch=launch)):
        cli.main(flags)


def be_the_probe(port: int, audio_format: str) -> None:
    """For the seconds given on stdin, call at random and hang up at the first byte of audio. Print each wait in ms."""
    body = json.dumps({"text": TEXT, "stream": True, "format": audio_format}).encode()
    draw, waits = random.Random(0), []
    seconds = float(input())
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/tts", body, {"Content-Type": "application/json"})
            with connection.getresponse() as reply:
                if reply.status != 200 or not reply.read(1):
                    sys.exit(f"The probe got no audio, and status {reply.status}.")
                waits.append(1000 * (time.perf_counter() - began))
        time.sleep(draw.expovariate(PROBES_A_SECOND))
    print(json.dumps(waits))


class Mp3Client(Client):
    """The bit rate is constant, so bytes tell how much audio has come."""

    async def speak(self, text: str, began: float | None = None, audio: None = None) -> Record:
        began = time.perf_counter() if began is None else began
        record = Record(text, sent=time.perf_counter() - began)
        async with self._session.post(self.url + "/tts", json={"text": text, "stream": True, "format": "mp3"}) as reply:
            reply.raise_for_status()
            async for chunk in reply.content.iter_any():
                record.chunks.append((time.perf_counter() - began, len(chunk) / MP3_BYTES_A_SECOND))
        record.ended = time.perf_counter() - began
        return record


def percentiles(waits: list[float]) -> str:
    p50, p95, p99 = np.percentile(waits, [50, 95, 99])
    return f"p50 {p50:.1f}, p95 {p95:.1f}, p99 {p99:.1f} ms of {len(waits)}"


async def measure(client: Client, front: psutil.Process, probe: psutil.Popen, streams: int) -> str:
    """Callers arrive at random, at a rate that keeps `streams` playing. Figures are from after the ramp."""
    async with client:
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                if b'"ok"' in await client.get("/health"):
                    break
            await asyncio.sleep(0.1)
        warming = asyncio.create_task(client.speak(TEXT))
        await asyncio.sleep(1)
        idle_bytes = front.memory_info().rss
        arrivals = poisson_arrivals(streams / SECONDS, 3 * streams)
        sending = asyncio.create_task(client.send([TEXT] * len(arrivals), arrivals))
        await asyncio.sleep(SECONDS)
        front.cpu_percent()
        loaded_seconds = arrivals[-1] - SECONDS
        print(loaded_seconds, file=probe.stdin, flush=True)
        await asyncio.sleep(loaded_seconds)
        cpu, grown = front.cpu_percent(), front.memory_info().rss - idle_bytes
        records, _ = await asyncio.gather(sending, warming)
    playbacks = [play(record.chunks, BUFFER_MS / 1000) for record in records]
    loaded = [record for record in records if record.sent > SECONDS and record.chunks]
    probed, heard = json.load(probe.stdout), [1000 * record.ttfb for record in loaded]
    live = [sum(other.sent <= record.sent < other.ended for other in records) for record in loaded]
    short = sum(bool(record.error) or record.audio_seconds < SECONDS - 1e-6 for record in records)
    stalls = sum(len(playback.stalls) for playback in playbacks if playback)
    mean = np.mean(live)
    return (
        f"{mean:.0f} streams ({min(live)} to {max(live)}), {listeners_held(records, playbacks)} held, "
        f"{stalls} stalls, {short} failed; "
        f"first audio at the probe {percentiles(probed)}, at the client {percentiles(heard)}; "
        f"front {cpu:.0f}% of a core ({cpu / mean:.3f}% a stream), "
        f"{idle_bytes / 2**20:.0f} MiB and {grown / mean / 2**10:.0f} KiB a stream"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", choices=["pcm", "mp3"], default="pcm")
    parser.add_argument("--streams", type=int, default=510, help="On average.")
    args = parser.parse_args()
    gc.disable()  # The client's own pauses would count against the server.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, __file__, "front", f"--port={port}", f"--batch_per_worker={2 * args.streams}"]
    front = psutil.Popen(command, stderr=subprocess.DEVNULL)
    command = [sys.executable, __file__, "probe", str(port), args.format]
    probe = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    client = (Client if args.format == "pcm" else Mp3Client)(f"http://127.0.0.1:{port}")
    try:
        measuring = asyncio.wait_for(measure(client, front, probe, args.streams), 20 * SECONDS)
        print(f"{args.format}:", asyncio.run(measuring))
    finally:
        for process in front, probe:
            process.kill()
            process.wait()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker"]:
            be_the_worker()
        case ["front", *flags]:
            be_the_front(flags)
        case ["probe", port, audio_format]:
            be_the_probe(int(port), audio_format)
        case _:
            main()
