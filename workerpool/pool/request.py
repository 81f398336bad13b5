"""One take of a request, from the queue to its single ending, and the audio that its reader has yet to take."""

import asyncio
import contextlib
import enum
import tempfile
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import IO, BinaryIO, Literal

import msgspec

from workerpool.audio import FileEncoder
from workerpool.errors import Cancelled, RanAway, TTSError
from workerpool.messages import Finished, Job
from workerpool.pool.doorbell import Doorbell
from workerpool.pool.order import Order
from workerpool.units import FRAME_SAMPLES, SAMPLE_BYTES, SAMPLE_RATE

SECOND = SAMPLE_RATE * SAMPLE_BYTES
TAKE_BYTES = SECOND - SECOND % (FRAME_SAMPLES * SAMPLE_BYTES)  # A reader who stops early has whole frames.
SPOOL_BYTES = 60 * SECOND  # A longer whole reply waits on disk.


class State(enum.Enum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass
class Times:
    """When each stage was reached, on the pool's monotonic clock."""

    arrived: float
    admitted: float | None = None
    prefilled: float | None = None
    first_audio: float | None = None
    ended: float | None = None


@dataclass(frozen=True)
class Caption:
    """Seconds in the delivered audio. Who says what is known only when the model's marks match the turns."""

    start: float
    end: float
    speaker: str | None
    text: str | None


class Request:
    """A live request is read with `for` or `async for`. A whole one is awaited with `wait`, then saved.

    The reader's methods are safe from any thread. Those under "For the dispatcher" run under the pool's lock.
    """

    def __init__(
        self, order: Order, job: Job, request_id: str, arrived: float, notify: Callable[["Request"], None]
    ) -> None:
        self.order, self.job, self.request_id = order, job, request_id
        self.traceparent: str | None = None
        self.state = State.QUEUED
        self.times = Times(arrived)
        self.error: TTSError | None = None
        self.finished: Finished | None = None
        self.ended = threading.Event()
        self.prompt_tokens = 0
        self.samples = 0
        self.crashes = 0
        self.crashed_at = 0  # The most samples that it had when a worker died.
        self.suspect = False  # Of causing a crash.
        self.cancel_wanted = False
        self.waiting_since: float | None = arrived  # None while a worker is working on it.
        self.paused_since: float | None = None
        self._notify = notify  # Tells the pool that the reader has cancelled or caught up.
        self._lock = threading.RLock()  # Taken bare, which is quicker than through the condition.
        self._changed = threading.Condition(self._lock)
        self._sleepers: list[tuple[Doorbell, asyncio.Future[None]]] = []
        self._unread = bytearray()
        self._heard = False
        self._open_spool()

    # For the reader

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        return "stop" if self.finished and self.finished.ending == "stop" else "length"

    @property
    def duration(self) -> float:
        """Seconds of audio made so far, before `speed` applies."""
        return self.samples / SAMPLE_RATE

    @property
    def ttfb_ms(self) -> int | None:
        first = self.times.first_audio
        return None if first is None else round(1000 * (first - self.times.arrived))

    @property
    def gen_time(self) -> float | None:
        """Seconds from leaving the queue to the end."""
        admitted, ended = self.times.admitted, self.times.ended
        return None if admitted is None or ended is None else ended - admitted

    @property
    def captions(self) -> list[Caption]:
        rate = SAMPLE_RATE * self.order.options.speed
        captions = []
        for segment in self.finished.segments if self.finished else ():
            turn = None if segment.turn is None else self.order.turns[segment.turn]
            speaker = self.order.script.speakers[turn.speaker].label if turn else None
            captions.append(Caption(segment.start / rate, segment.end / rate, speaker, turn.text if turn else None))
        return captions

    def cancel(self) -> None:
        """Free the request's place. It does nothing to a request that has ended."""
        self.cancel_wanted = True
        self._notify(self)

    def __iter__(self) -> Iterator[bytes]:
        """The model's PCM as it is made. A failure, or the run-away guard, is raised after the last of it."""
        while True:
            with self._lock:
                self._changed.wait_for(self._readable)
            if (pcm := self.take()) is None:
                return
            if pcm:  # A rewind can take back the audio that woke us.
                yield pcm

    async def __aiter__(self) -> AsyncIterator[bytes]:
        bell = Doorbell.of_running_loop()
        while True:
            if sleeper := self._sleeper(bell, until=self._readable):
                await sleeper
            if (pcm := self.take()) is None:
                return
            if pcm:
                yield pcm

    def take(self) -> bytes | None:
        """Up to a second of unread PCM, without waiting. None after the last of it."""
        with self._lock:
            pcm = bytes(self._unread[:TAKE_BYTES])
            del self._unread[:TAKE_BYTES]
            self._heard |= bool(pcm)
            ended = self.ended.is_set()
        if pcm and self.paused_since is not None:
            self._notify(self)
        if ended and not pcm:
            if self.error:
                raise self.error
            if self.finished and self.finished.ending == "guard":
                raise RanAway("The model ran past its length limit, so the audio may be cut short. Try another seed.")
            return None
        return pcm

    async def wait(self) -> None:
        """Return when the request is done, or raise its error."""
        while sleeper := self._sleeper(Doorbell.of_running_loop(), until=self.ended.is_set):
            await sleeper
        if self.error:
            raise self.error

    def save(self, file: BinaryIO) -> float:
        """Move a whole request that is done into a file, and return its seconds. It blocks, in constant memory."""
        encoder = FileEncoder(self.order.encoding, file)
        self._spool.seek(0)
        while pcm := self._spool.read(10 * SECOND):
            encoder.write(pcm)
        seconds = encoder.close()
        self._close_spool()  # Or each long result that a caller keeps would hold a file open.
        return seconds

    def _readable(self) -> bool:
        return bool(self._unread) or self.ended.is_set()

    def _sleeper(self, bell: Doorbell, until: Callable[[], bool]) -> asyncio.Future[None] | None:
        """A future for the next change, or None if there is no need to wait."""
        with self._lock:
            if until():
                return None
            self._sleepers.append((bell, sleeper := bell.loop.create_future()))
        return sleeper

    # For the dispatcher

    @property
    def unread_seconds(self) -> float:
        return len(self._unread) / SECOND

    def collect(self, pcm: bytes, now: float) -> None:
        if self.times.first_audio is None:
            self.times.first_audio = now
        self.samples += len(pcm) // SAMPLE_BYTES
        if self.job.live:
            with self._lock:
                self._unread += pcm
                self._wake()
        else:
            self._spool.write(pcm)

    def rewind(self) -> bool:
        """Forget the audio so far, in order to run again. False if the reader already has some of it."""
        with self._lock:
            if self._heard:
                return False
            self._unread.clear()
        self._close_spool()
        self._open_spool()
        self.job = msgspec.structs.replace(self.job, kv=None)
        self.samples, self.times, self.paused_since = 0, Times(self.times.arrived), None
        return True

    def end(self, outcome: Finished | TTSError, now: float, record: Callable[["Request"], None]) -> None:
        """`record` runs before the reader is told, so whoever has a reply finds it in the log and the metrics."""
        assert not self.ended.is_set(), "a request ends once"
        with self._lock:
            if isinstance(outcome, Finished):
                self.state, self.finished = State.DONE, outcome
            elif isinstance(outcome, Cancelled):
                self.state, self.error = State.CANCELLED, outcome
                self._unread.clear()
            else:
                self.state, self.error = State.FAILED, outcome
            self.times.ended, self.paused_since = now, None
        record(self)
        with self._lock:
            self.ended.set()
            self._wake()
        self.job = msgspec.structs.replace(self.job, kv=None)
        if self.error:
            self._close_spool()

    def _open_spool(self) -> None:
        self._spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115 - it lives as long as the request
        self._close_spool = weakref.finalize(self, _discard, self._spool)

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._sleepers:
            bell, sleeper = self._sleepers.pop()
            bell.ring(sleeper, urgent=not self._heard)


def _discard(spool: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing flushes, and the disk may be full.
        spool.close()
