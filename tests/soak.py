"""Mixed requests against a real daemon on the readback checkpoint, while a worker is killed again and again.

Among them are hang-ups, bad input, refused and unfinished uploads, damaged voices and compressed bodies.
Every reply is decoded and compared with what was asked. It exits 1 if one is lost or wrong, or if anything grows.
Usage, from the checkout: python -m tests.soak [--requests 10000] [--kill_every 30]
"""

import argparse
import asyncio
import base64
import collections
import contextlib
import gzip
import io
import itertools
import json
import os
import random
import re
import statistics
import string
import sys
import tempfile
import time
import zlib
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import soundfile
from prometheus_client.parser import text_string_to_metric_families

from tests.http.stage import multipart
from tests.support import TONES, Daemon, heard, until
from tools.readback import read, voice_sample

MIX = {"whole": 30, "flac": 5, "takes": 4, "dialogue": 6, "stream": 20, "sse": 5, "socket": 5, "compressed": 4}
MIX |= {"hang_up": 15, "bad": 10, "bad_compressed": 3, "refused_upload": 4, "unfinished_upload": 2, "damaged_voice": 3}
BAD = [
    {"json": {"text": "Hi", "voice": "nobody"}},
    {"json": {"text": " "}},
    {"json": {"text": "Hi", "seed": "x"}},
    {"json": {"txt": "Hi"}},
    {"data": b'{"text": ', "headers": {"Content-Type": "application/json"}},
]
MIB = 2**20
PACK = {"gzip": gzip.compress, "deflate": zlib.compress}
TOO_LARGE = {encoding: pack(b" " * 32 * MIB) for encoding, pack in PACK.items()}
DAMAGED = {"junk.wav": b"Not audio." * 100_000, "cut.flac": b"fLaC\0\0\0\x22" + bytes(20), "empty.mp3": b""}
LOST_AFTER = 120  # Seconds.
NOTICE_SECONDS = 1  # A request can be handed to a worker that is dead, but not yet known to be.
# How far the last quarter of the run may lie above the second. The first is for warming up.
FLAT = {"front MiB": 10, "front files": 8, "front threads": 4, "survivor MiB": 10, "survivor files": 1}


class Wrong(Exception):
    pass


class KilledTwice(Exception):
    """The only cause for which a good request may get an error."""


async def expect_audio(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        message = await reply.text()
        raise KilledTwice if "Two workers died" in message else Wrong(f"{reply.status} {message}")


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise Wrong(f"{got!r:.200} in place of {wanted!r}")


async def expect_refusal(reply: aiohttp.ClientResponse, status: int) -> None:
    expect((reply.status, list(await reply.json())), (status, ["error"]))


def said(pcm: bytes) -> list[tuple[str, str]]:
    names = {hz: name for name, hz in TONES.items()}
    return [(names.get(run.voice, "?"), run.text) for run in read(np.frombuffer(pcm, "<i2") / 32768)]


class Caller:
    """One method for each kind of request. It returns if all was well, and raises if not."""

    def __init__(self, session: aiohttp.ClientSession, number: int) -> None:
        self.session, self.draw = session, random.Random(number)
        self.kind = self.draw.choices(list(MIX), list(MIX.values()))[0]
        self.voice, self.other_voice = "abcd"[number % 4], "bcda"[number % 4]
        # Short, since each byte is a frame. With its voice, it is unlike any of the 10,815 around it.
        self.text = "".join(string.ascii_letters[digit % 52] for digit in divmod(number // 4, 52))
        self.wanted = [(self.voice, self.text)]
        self.pcm = b""

    def post(self, **options: object):
        return self.session.post("/tts", json={"text": self.text, "voice": self.voice, **options})

    async def file(self, **options: object) -> bytes:
        async with self.post(**options) as reply:
            await expect_audio(reply)
            return await reply.read()

    async def whole(self) -> None:
        expect(heard(await self.file()), self.wanted)

    async def flac(self) -> None:
        expect(heard(await self.file(format="flac")), self.wanted)

    async def takes(self) -> None:
        takes = json.loads(await self.file(n=2, response="json"))["takes"]
        expect([heard(base64.b64decode(take["audio"])) for take in takes], [self.wanted] * 2)

    async def dialogue(self) -> None:
        audio = await self.file(text=f"Speaker 1: {self.text}\nSpeaker 2: K", voice=[self.voice, self.other_voice])
        expect(heard(audio), [*self.wanted, (self.other_voice, "K")])

    async def stream(self) -> None:
        async with self.post(stream=True, format="pcm") as reply:
            await expect_audio(reply)
            async for chunk in reply.content.iter_any():
                self.pcm += chunk
        expect(said(self.pcm), self.wanted)

    async def sse(self) -> None:
        body = {"input": self.text, "voice": self.voice, "response_format": "pcm", "stream_format": "sse"}
        async with self.session.post("/v1/audio/speech", json=body) as reply:
            await expect_audio(reply)
            events = [json.loads(line[5:]) for line in (await reply.read()).splitlines() if line.startswith(b"data:")]
        expect(events[-1]["type"], "speech.audio.done")
        expect(said(b"".join(base64.b64decode(event["audio"]) for event in events[:-1])), self.wanted)

    async def socket(self) -> None:
        async with self.session.ws_connect("/v1/audio/speech/stream") as socket:
            await socket.send_json({"type": "session.config", "voice": self.voice})
            for piece in self.text:
                await socket.send_json({"type": "input.text", "text": piece})
            await socket.send_json({"type": "input.done"})
            async for message in socket:
                if message.type is aiohttp.WSMsgType.BINARY:
                    self.pcm += message.data
                elif (event := message.json())["type"] == "error":
                    raise aiohttp.ClientPayloadError(event)
                elif event["type"] == "session.done":
                    return expect(said(self.pcm), self.wanted)
        raise Wrong("the socket closed without a word")

    async def hang_up(self) -> None:
        """Queued, streaming or waiting for a file, as the timing falls."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.draw.uniform(0, 2)):
                await self.file(text=self.text * 20, stream=self.draw.random() < 0.5)

    async def bad(self) -> None:
        async with self.session.post("/tts", **self.draw.choice(BAD)) as reply:
            await expect_refusal(reply, 400)

    def post_packed(self, body: bytes, encoding: str):
        headers = {"Content-Type": "text/plain", "Content-Encoding": encoding}
        return self.session.post("/tts", params={"voice": self.voice}, data=body, headers=headers)

    async def compressed(self) -> None:
        encoding = self.draw.choice(list(PACK))
        async with self.post_packed(PACK[encoding](self.text.encode()), encoding) as reply:
            await expect_audio(reply)
            expect(heard(await reply.read()), self.wanted)

    async def bad_compressed(self) -> None:
        """Cut short, or too large once it is inflated."""
        encoding = self.draw.choice(list(PACK))
        cut = PACK[encoding](self.text.encode() * 20)[: -self.draw.randint(1, 9)]
        body, status = self.draw.choice([(cut, 400), (TOO_LARGE[encoding], 413)])
        async with self.post_packed(body, encoding) as reply:
            await expect_refusal(reply, status)

    def upload(self) -> tuple[bytes, dict[str, str]]:
        name = self.draw.choice([b"new", b"../new"])
        return multipart(name=name, consent=b"Mine.", audio_sample=b"Not audio." * self.draw.randint(1, 200_000))

    async def refused_upload(self) -> None:
        body, headers = self.upload()
        async with self.session.post("/v1/audio/voices", data=io.BytesIO(body), headers=headers) as reply:
            await expect_refusal(reply, 400)

    async def unfinished_upload(self) -> None:
        body, headers = self.upload()

        async def all_but_the_end():
            yield body[:-10]
            await asyncio.Event().wait()

        headers["Content-Length"] = str(len(body))
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(self.draw.uniform(0.1, 2)),
                self.session.post("/v1/audio/voices", data=all_but_the_end(), headers=headers) as reply,
            ):
                raise Wrong(f"{reply.status} before the body's end")

    async def damaged_voice(self) -> None:
        async with self.post(voice=Path(self.draw.choice(list(DAMAGED))).stem) as reply:
            await expect_refusal(reply, 400)


class Soak:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.outcomes: collections.Counter[str] = collections.Counter()
        self.faults: list[str] = []
        self.kills: list[float] = []
        self.samples: list[dict[str, float]] = []

    async def run(self, requests: int, callers: int, kill_every: float, deadline: float) -> None:
        numbers = itertools.takewhile(lambda _: time.monotonic() < deadline, range(requests))
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(LOST_AFTER)
        async with aiohttp.ClientSession(self.daemon.url, connector=connector, timeout=timeout) as session:

            async def call_on() -> None:
                for number in numbers:
                    await self.call(Caller(session, number))

            async with asyncio.TaskGroup() as group:
                chores = [group.create_task(self.kill(kill_every)), group.create_task(self.measure())]
                await asyncio.gather(*(call_on() for _ in range(callers)))
                for chore in chores:
                    chore.cancel()

    async def call(self, caller: Caller) -> None:
        began, outcome = time.monotonic(), caller.kind
        try:
            try:
                await getattr(caller, caller.kind)()
            except aiohttp.ClientPayloadError:
                # Only a kill may cut a stream, and what was heard until then is still the caller's own.
                expect(caller.kind in ("stream", "sse", "socket", "hang_up"), True)
                expect(self.kills_since(began) >= 1, True)
                for voice, text in said(caller.pcm) if caller.pcm else ():
                    expect((voice, text), (caller.voice, caller.text[: len(text)]))
                outcome = "aborted by a kill"
            except KilledTwice:
                expect(self.kills_since(began) >= 2, True)
                outcome = "failed after two kills"
        except (Wrong, aiohttp.ClientError, TimeoutError) as error:
            self.faults.append(f"{caller.kind} {caller.text} {error!r}")
            print(self.faults[-1], file=sys.stderr)
            outcome = "wrong" if isinstance(error, Wrong) else "lost"
        self.outcomes[outcome] += 1
        if self.outcomes.total() % 500 == 0:
            print(f"{time.strftime('%X')} {self.outcomes.total():,} requests", file=sys.stderr)

    def kills_since(self, moment: float) -> int:
        return sum(kill > moment - NOTICE_SECONDS for kill in self.kills)

    async def kill(self, every: float) -> None:
        """Always the first worker, so that the second lives long enough to show a leak."""
        while True:
            await asyncio.sleep(every)
            if pid := (await asyncio.to_thread(self.daemon.health))["worker_states"][0]["pid"]:
                self.kills.append(time.monotonic())
                psutil.Process(pid).kill()

    async def measure(self) -> None:
        front = psutil.Process(self.daemon.process.pid)
        survivor = psutil.Process(self.daemon.health()["worker_states"][1]["pid"])
        while True:
            figures = front.memory_info().rss / 2**20, front.num_fds(), front.num_threads()
            figures += survivor.memory_info().rss / 2**20, survivor.num_fds()
            self.samples.append(dict(zip(FLAT, figures, strict=True)))
            await asyncio.sleep(0.5)

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.daemon.call("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples if sample.name == f"workerpool_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def audit(self) -> None:
        """The server's own account must agree with its callers'."""
        try:
            until(lambda: not any(map(self.metric, ("queue_size", "held_requests", "kv_used_positions"))), seconds=10)
        except AssertionError:
            self.faults.append("A request, a slot or KV is still held")
        ends = collections.Counter(re.findall(r"request=(\S+) outcome=(?!refused)\w+ \S+ seed=(\d+)", self.daemon.log))
        counted = sum(self.metric("requests_total", outcome=outcome) for outcome in ("done", "failed", "cancelled"))
        for what, got, wanted in (
            ("most endings of one take", max(ends.values()), 1),
            ("endings logged and counted", ends.total(), counted),
            ("restarts and kills", self.metric("restarts_total"), len(self.kills)),
            ("tracebacks", self.daemon.log.count("Traceback"), 0),
        ):
            if got != wanted:
                self.faults.append(f"{what}: {got:g}, not {wanted:g}")
        quarter = len(self.samples) // 4
        for name, slack in FLAT.items():
            quarters = [self.samples[index * quarter :][:quarter] for index in range(4)]
            medians = [statistics.median(sample[name] for sample in part) for part in quarters]
            print(f"{name + ', by quarter':28}", *(f"{median:7.1f}" for median in medians))
            if medians[3] > medians[1] + slack:
                self.faults.append(f"{name} grew")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--callers", type=int, default=64)
    parser.add_argument("--kill_every", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--minutes", type=float, default=60, help="Send no more after this long.")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as voices:
        for name, hz in TONES.items():
            soundfile.write(Path(voices, f"{name}.wav"), voice_sample(hz, seconds=1.5), 24000)
        for name, content in DAMAGED.items():
            Path(voices, name).write_bytes(content)
        with Daemon("--voices", voices, "--workers", 2, "--batch_per_worker", 32, "--ddpm_steps", 1) as daemon:
            soak, began = Soak(daemon), time.monotonic()
            asyncio.run(soak.run(args.requests, args.callers, args.kill_every, began + 60 * args.minutes))
            print(f"{soak.outcomes.total():,} requests in {time.monotonic() - began:.0f} s, {len(soak.kills)} kills")
            for outcome, count in soak.outcomes.most_common():
                print(f"{outcome:28} {count:7,}")
            soak.audit()
    print(*soak.faults[:50] or ["None lost, none mixed up, nothing grew."], sep="\n")
    return bool(soak.faults)


if __name__ == "__main__":
    sys.exit(main())
