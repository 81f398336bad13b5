"""One take of what a caller asked for, from the queue to its single ending. Only this file changes its state."""

import asyncio
import enum
import threading
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal, Protocol

from workerpool.audio import FileEncoder
from workerpool.errors import Cancelled, TTSError
from workerpool.messages import Finished, Voice
from workerpool.options import SEEDS, Options
from workerpool.pool.buffers import SECOND, TAKE_BYTES, Spool, StreamBuffer
from workerpool.pool.condition import Condition
from workerpool.pool.jobs import Ending, JobRecord, Jobs
from workerpool.pool.prepared import Prepared, budgeted_seconds
from workerpool.pool.recording import Caption
from workerpool.text.script import Passage
from workerpool.units import FRAME_SECONDS, SAMPLE_RATE


class State(enum.Enum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


NEXT_STATES = {
    # It is done without running if an opening pause uses up its `max_seconds`.
    State.QUEUED: {State.RUNNING, State.DONE, State.FAILED, State.CANCELLED},
    # It is queued again after its prefill worker is done, or its worker has died.
    State.RUNNING: {State.QUEUED, State.DONE, State.FAILED, State.CANCELLED},
    State.DONE: set(),
    State.FAILED: set(),
    State.CANCELLED: set(),
}


class Standing(enum.IntEnum):
    """A request's claim on a slot, strongest first. HELD and WAITING may take the slot of a weaker stream."""

    HELD = 0  # Its listener has a place on a worker.
    WAITING = 1  # Its listener needs audio and has no place, so it runs as batch work.
    AHEAD = 2  # Its listener needs no audio now.
    BATCH = 3  # Nobody plays it as it comes.


@dataclass
class Times:
    """When each stage was reached, on the pool's monotonic clock."""

    arrived: float
    admitted: float | None = None
    prefilled: float | None = None
    first_audio: float | None = None
    ended: float | None = None


def new_request_id() -> str:
    return uuid.uuid4().hex[:16]


def first_standing(options: Options) -> Standing:
    is_played = options.priority == "live" or (options.stream and options.priority is None)
    return Standing.WAITING if is_played else Standing.BATCH


class RequestPool(Protocol):
    """The pool, as its requests use it. Each method takes the pool's lock."""

    def reader_changed(self, request: "Request") -> None: ...

    def extend(self, request: "Request", tail: list[Passage], *, final: bool) -> None: ...


class Request:
    """A stream is read with `for` or `async for`. A whole file is awaited with `wait`, then saved.

    The caller's methods are safe from any thread. Those under "For the dispatcher" run under the pool's lock.
    """

    def __init__(
        self, prepared: Prepared, take: int, request_id: str, arrived: float, pool: RequestPool, *, final: bool = True
    ) -> None:
        self.prepared, self.request_id = prepared, request_id
        self.seed = (prepared.seed + take) % SEEDS
        self.is_stream = prepared.options.stream
        self.is_live = prepared.options.priority == "live"
        self.standing = first_standing(prepared.options)
        self.since = arrived  # Its age in the queue counts from here. A reply's requests all take that of the first.
        self.refusable = False  # It begins a live reply, and no decode worker has admitted it yet.
        self.place: int | None = None  # The id of the worker that holds its listener.
        self.plays_after = 0.0  # When its listener will have played the reply's earlier requests.
        self.text_bytes = prepared.text_bytes
        self.owner = ""  # The name of the API key that asked for it.
        self.traceparent: str | None = None
        self.state = State.QUEUED
        self.times = Times(arrived)
        self.error: TTSError | None = None
        self.ended = threading.Event()
        self.prompt_tokens = 0
        self.crashes = 0  # Workers that died while they had one of its jobs.
        self.retakes = 0  # Generations that failed and were made again.
        self.spool_share = 0  # Bytes of the spool's quota that it holds.
        self.patient = False  # It waits for as long as the pool makes progress.
        self.in_session = False  # It may be unread because its WebSocket is still sending an earlier sentence.
        self.processed_by: set[int] = set()  # The workers that have finished one of its jobs.
        self.decoding = False  # A decode worker has admitted one of its jobs. It stays true between jobs.
        self.cancel_wanted = False
        self.waiting_since: float | None = arrived  # None unless it is queued.
        self.paused_since: float | None = None
        self._pool = pool
        self._changed = Condition()
        self._appending = threading.Lock()
        self._audio = StreamBuffer() if self.is_stream else Spool()
        self._playback_start = arrived  # When playback would have begun, had it reached this point with no underrun.
        self.jobs = Jobs(prepared, self.seed, self._audio, final=final)

    # For the caller

    @property
    def ending(self) -> Ending | None:
        return self.jobs.ending if self.state is State.DONE else None

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        return "stop" if self.ending == "stop" else "length"

    @property
    def samples(self) -> int:
        return self.jobs.samples

    @property
    def duration(self) -> float:
        """Seconds of audio made so far, before `speed` applies."""
        return self.samples / SAMPLE_RATE

    @property
    def progress(self) -> float:
        """From 0 to 1. It is an estimate from the length of the text, so it stops short of 1 until it is done."""
        if self.state is State.DONE:
            return 1.0
        appended = budgeted_seconds(self.text_bytes - self.prepared.text_bytes)
        expected = self.prepared.speech_seconds + self.prepared.pause_seconds + appended
        expected = min(expected, self.prepared.options.max_seconds or expected)
        return min(0.99, self.duration / max(expected, FRAME_SECONDS))

    @property
    def captions(self) -> list[Caption]:
        return self.jobs.recording.captions

    @property
    def spans(self) -> list[tuple[float, float]]:
        return self.jobs.recording.spans

    @property
    def ttfb_ms(self) -> int | None:
        first = self.times.first_audio
        return None if first is None else round(1000 * (first - self.times.arrived))

    @property
    def gen_time(self) -> float | None:
        """Seconds from leaving the queue to the end."""
        admitted, ended = self.times.admitted, self.times.ended
        return None if admitted is None or ended is None else ended - admitted

    def append(self, passages: list[Passage], voices: list[Voice], *, continues: bool, final: bool) -> None:
        """Add cleaned text to a request that was submitted with `final=False`. It is ignored after the request's end.

        `Turn.speaker` indexes `voices`. If it `continues`, the first turn goes on the last one, after a space.
        """
        with self._appending:
            if self.jobs.final:
                raise ValueError("The request already has all its text.")
            self.text_bytes += sum(len(turn.text.encode()) + 1 for passage in passages for turn in passage.turns)
            # Cutting a long text takes a while, so it is done outside the pool's lock.
            self._pool.extend(self, self.jobs.cut_more(passages, voices, continues=continues), final=final)

    def cancel(self) -> None:
        """Free the request's slots. It does nothing to a request that has ended."""
        self.cancel_wanted = True
        self._pool.reader_changed(self)

    def close(self) -> None:
        """Cancel it, drop its audio, and free its share of the spool, which also covers the file that it saved."""
        self.cancel()
        with self._changed.lock:
            self._drop_audio()

    def __iter__(self) -> Iterator[bytes]:
        """The model's PCM as it is made. A failure is raised after the last of it."""
        while True:
            self._changed.wait_for(self._readable)
            if (pcm := self.take()) is None:
                return
            if pcm:  # A rewind can take back the audio that woke us.
                yield pcm

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            await self._changed.async_wait_for(self._readable)
            if (pcm := self.take()) is None:
                return
            if pcm:
                yield pcm
            if len(pcm) == TAKE_BYTES:  # A long pause is ready all at once, so let other tasks run.
                await asyncio.sleep(0)

    def take(self) -> bytes | None:
        """Up to a second of a stream's unread PCM, without waiting. None after the last of it."""
        with self._changed.lock:
            pcm = stream.take() if (stream := self._stream) else b""
            ended = self.ended.is_set()
        if pcm and self.paused_since is not None:
            self._pool.reader_changed(self)
        if ended and not pcm:
            if self.error:
                raise self.error
            return None
        return pcm

    async def wait(self) -> None:
        """Return when the request is done, or raise its error."""
        await self._changed.async_wait_for(self.ended.is_set)
        if self.error:
            raise self.error

    def save(self, file: BinaryIO) -> float:
        """Move a whole request that is done into a file, and return its seconds. It blocks, in constant memory."""
        assert isinstance(self._audio, Spool)
        encoder = FileEncoder(self.prepared.encoding, file)
        for pcm in self._audio.read():
            encoder.write(pcm)
        seconds = encoder.close()
        self._audio.close()  # Or each long result that a caller keeps would hold a file open.
        return seconds

    @property
    def _stream(self) -> StreamBuffer | None:
        """None until work begins, so that an opening pause is held back and an early failure gets its HTTP status."""
        return self._audio if isinstance(self._audio, StreamBuffer) and self.times.first_audio is not None else None

    def _readable(self) -> bool:
        return bool(self.unread_seconds) or self.ended.is_set()

    # For the dispatcher

    @property
    def unread_seconds(self) -> float:
        return stream.unread / SECOND if (stream := self._stream) else 0

    def buffered_seconds(self, now: float) -> float:
        """The seconds of audio that its listener has yet to play."""
        if self.standing is Standing.BATCH:
            return 0.0
        speed, begun = self.prepared.options.speed, self.times.first_audio is not None
        ends = max(self._playback_start, self.plays_after) + self.duration / speed if begun else self.plays_after
        return max(ends - now, self._audio.unread / SECOND / speed if isinstance(self._audio, StreamBuffer) else 0)

    def admit(self, now: float, *, to_decode: bool) -> None:
        if self.state is State.QUEUED:
            self._move_to(State.RUNNING)
        self.waiting_since, self.times.admitted = None, self.times.admitted or now
        self.decoding |= to_decode
        if to_decode:
            with self._changed.lock:
                self._publish(now, self.duration)

    def requeue(self, now: float) -> None:
        """No worker is working on it any more."""
        if self.state is State.RUNNING:  # One that was only prefilled has not begun, and keeps its deadline.
            self._move_to(State.QUEUED)
            self.waiting_since, self.decoding = now if self.patient else self.times.arrived, False

    def write(self, job: JobRecord, pcm: bytes, now: float) -> None:
        with self._changed.lock:
            before = self.duration
            self.jobs.write(job, pcm)
            self._publish(now, before)

    def finish_job(self, job: JobRecord, event: Finished, now: float) -> None:
        with self._changed.lock:
            before = self.duration
            self.jobs.finish(job, event)
            self._publish(now, before)

    def extend(self, tail: list[Passage], now: float, *, final: bool) -> None:
        with self._changed.lock:
            before = self.duration
            self.jobs.extend(tail, final=final)
            if self.times.first_audio is not None:
                self._publish(now, before)

    def rewind(self, job: JobRecord, *, lost: bool) -> bool:
        """Forget the audio of a job that failed or was `lost` with its worker. False if the reader has some of it."""
        with self._changed.lock:
            if not self.jobs.rewind(job):
                return False
            if not self.samples and not any(other.admitted for other in self.jobs.running):
                self.times = Times(self.times.arrived, admitted=None if lost else self.times.admitted)
        return True

    def end(self, error: TTSError | None, now: float, record: Callable[["Request"], None]) -> None:
        """`record` runs before the reader is told, so whoever has a reply finds it in the log and the metrics."""
        with self._changed.lock:
            self.error, self.times.ended, self.paused_since = error, now, None
            if error is None:
                self.times.admitted = self.times.admitted or now
                self._publish(now, self.duration)
            elif isinstance(error, Cancelled) or not self.is_stream:  # A failed stream's audio can still be read.
                self._drop_audio()
            self._move_to(State.CANCELLED if isinstance(error, Cancelled) else State.FAILED if error else State.DONE)
        self.jobs.unfinished.clear()  # They may hold prefilled KV.
        record(self)
        with self._changed.lock:
            self.ended.set()
            self._wake_reader()

    def _drop_audio(self) -> None:
        self._audio.close()
        self.spool_share = 0

    def _move_to(self, state: State) -> None:
        assert state in NEXT_STATES[self.state], f"a request cannot go from {self.state} to {state}"
        self.state = state

    def _publish(self, now: float, seconds_before: float) -> None:
        """Let the reader have the audio so far. A listener who had played all the earlier audio starts again now."""
        if not self.samples:
            return
        if self.times.first_audio is None:
            self.times.first_audio = self._playback_start = now
        self._playback_start = max(self._playback_start, now - seconds_before / self.prepared.options.speed)
        if self.is_stream:
            self._wake_reader()

    def _wake_reader(self) -> None:
        self._changed.notify_all(urgent=not (self._stream and self._stream.was_read))
