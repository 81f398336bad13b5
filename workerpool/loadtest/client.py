"""The measuring client: it sends streamed requests, and notes when each piece of audio came."""

import asyncio
import itertools
import random
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import aiohttp
import msgspec

from workerpool.loadtest.calling import CONNECT_SECONDS, TIMEOUT, base_address, complaint, key_headers
from workerpool.units import SAMPLE_BYTES, SAMPLE_RATE


class Record(msgspec.Struct):
    """One request. Times are seconds since its rung began."""

    text: str
    sent: float
    ended: float = 0.0  # Zero until it ends.
    abandoned: bool = False  # The client hung up, which is not an error.
    status: int | None = None
    error: str | None = None
    request_id: str | None = None
    queue_seconds: float | None = None
    prefill_seconds: float | None = None
    chunks: list[tuple[float, float]] = []  # When it came, and its seconds of audio.

    @property
    def audio_seconds(self) -> float:
        return sum(seconds for _, seconds in self.chunks)

    @property
    def ttfb(self) -> float | None:
        return self.chunks[0][0] - self.sent if self.chunks else None


def poisson_arrivals(rate: float, count: int, seed: int = 0) -> list[float]:
    """When to send each request, starting at 0."""
    draw = random.Random(seed)
    return list(itertools.accumulate((draw.expovariate(rate) for _ in range(count - 1)), initial=0.0))


class Client:
    """Use it with `async with`. Each request has a connection of its own, as separate callers would."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = base_address(url)
        self.began = 0.0  # The perf_counter() at which the latest rung began.
        self.records: list[Record] = []  # That rung's requests so far, finished or not.
        self._api_key = api_key

    async def __aenter__(self) -> Self:
        headers, connector = key_headers(self._api_key), aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(connector=connector, headers=headers, timeout=TIMEOUT)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> bytes:
        timeout = aiohttp.ClientTimeout(total=CONNECT_SECONDS)
        async with self._session.get(self.url + path, timeout=timeout, allow_redirects=False) as response:
            return await response.read()

    async def send(
        self,
        texts: Sequence[str],
        arrivals: Sequence[float] | None = None,
        audio: Sequence[bytearray] | None = None,
        **options: Any,
    ) -> list[Record]:
        """One rung: each text at its arrival time, or all at once. `audio` has a buffer for each one's PCM."""
        began = self.began = time.perf_counter()
        self.records = []
        async with asyncio.TaskGroup() as group:
            tasks = []
            for index, text in enumerate(texts):
                if arrivals:
                    await asyncio.sleep(began + arrivals[index] - time.perf_counter())
                tasks.append(group.create_task(self.speak(text, began, audio[index] if audio else None, **options)))
        return [task.result() for task in tasks]

    async def speak(
        self, text: str, began: float | None = None, audio: bytearray | None = None, **options: Any
    ) -> Record:
        """One request with these /tts options, timed from the perf_counter() `began`. A failure is in the record."""
        began = time.perf_counter() if began is None else began
        record = Record(text, sent=time.perf_counter() - began)
        self.records.append(record)
        body = {**options, "text": text, "stream": True, "format": "pcm"}
        try:
            async with self._session.post(self.url + "/tts", json=body, allow_redirects=False) as response:
                record.status, record.request_id = response.status, response.headers.get("X-Request-Id")
                if response.status == 200:
                    await self._listen(response, record, began, audio)
                else:
                    record.error = (
                        f"{response.status}: {await complaint(response) or response.reason or 'no reason given'}"
                    )
        except TimeoutError:
            record.error = "The server stopped answering."
        except aiohttp.ClientError as error:
            record.error = "The stream was cut." if record.status == 200 else f"The connection failed: {error}"
        except asyncio.CancelledError:
            record.ended, record.abandoned = time.perf_counter() - began, True
            raise
        if record.error and self._api_key:  # A proxy may quote the request, and records end up in reports.
            record.error = record.error.replace(self._api_key, "[key]")
        record.ended = time.perf_counter() - began
        return record

    async def _listen(
        self, response: aiohttp.ClientResponse, record: Record, began: float, audio: bytearray | None
    ) -> None:
        record.queue_seconds = _seconds(response.headers, "X-Queue-Ms")
        record.prefill_seconds = _seconds(response.headers, "X-Prefill-Ms")
        async for pcm in response.content.iter_any():
            seconds = len(pcm) / (SAMPLE_RATE * SAMPLE_BYTES)
            record.chunks.append((time.perf_counter() - began, seconds))
            if audio is not None:
                audio += pcm
        if not record.chunks:
            record.error = "The reply held no audio."


def _seconds(headers: Mapping[str, str], name: str) -> float | None:
    try:
        return float(headers[name]) / 1000
    except (KeyError, ValueError):
        return None
