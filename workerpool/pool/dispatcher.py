"""Sends jobs to workers, and acts on what comes back. No threads and no clock: callers lock, and pass the time."""

import logging
from collections.abc import Callable

from workerpool.errors import (
    NO_WORKER_FREE,
    AtCapacity,
    Cancelled,
    EngineError,
    InvalidRequest,
    QueueFull,
    TooLarge,
    TTSError,
    Unavailable,
)
from workerpool.messages import (
    Accepted,
    Admitted,
    Audio,
    Cancel,
    Failed,
    Finished,
    Hold,
    JobEvent,
    Pause,
    Prefilled,
    Refused,
)
from workerpool.options import MAX_TEXT_BYTES
from workerpool.pool import crashes
from workerpool.pool.assignment import Assigner
from workerpool.pool.cutting import check_length
from workerpool.pool.faults import Fault
from workerpool.pool.jobs import JobRecord
from workerpool.pool.listeners import Listener
from workerpool.pool.places import Places
from workerpool.pool.queue import Queue
from workerpool.pool.quota import SpoolQuota
from workerpool.pool.request import Request, Standing
from workerpool.pool.worker import Worker
from workerpool.settings import QUEUE_SECONDS, Settings
from workerpool.text.script import Passage

log = logging.getLogger("workerpool")

# Seconds of unread audio at which a stream is paused, and at which it goes on.
PAUSE_AT, RESUME_AT = 30, 15
MOST_RETAKES = 2  # Of one job.


class Dispatcher:
    def __init__(self, settings: Settings, workers: list[Worker], on_end: Callable[[Request], None]) -> None:
        self.settings, self.workers = settings, workers
        self.requests: dict[Request, None] = {}  # All that have not ended, oldest first.
        self.total_processed = 0
        self.progress_at = 0.0  # When a job, a reader or the loading of a needed worker last moved on.
        self.queue = Queue(settings.max_queue, workers, self.requests)
        self.spool = SpoolQuota(settings)
        self._assigner = Assigner(settings, workers, self.requests)
        self._places = Places(workers, self.requests, self._assigner.choose)
        self._on_end = on_end

    def submit(self, takes: list[Request], now: float, listener: Listener | None = None) -> None:
        """Accept all of a request's takes, or none. A reply that has been accepted is not refused halfway."""
        first = takes[0]
        self.spool.check(takes)
        standing = Standing.HELD if first.is_live else first.standing
        continues_a_reply = listener is not None and listener.first is not None
        if not continues_a_reply and not self.queue.has_room(len(takes), standing, first.owner):
            raise QueueFull(f"The queue is full, with {len(self.queue.waiting)} requests waiting. Try again shortly.")
        if first.standing is not Standing.BATCH:
            try:
                self._places.add(takes, listener, now)
            except AtCapacity:
                self.dispatch(now)  # Looking for a place may have given one to another listener.
                raise
        self.spool.hold(takes)
        for request in takes:
            self.requests[request] = None
            if request.jobs.ending:
                self._end(request, request.jobs.error_at_end(), now)
        self.dispatch(now)

    def dispatch(self, now: float) -> None:
        """Fill the free places and slots."""
        self._places.grant(now)
        for request in self._places.take_changed():
            self._send_standing(request, now)
        while assigned := self._assigner.next():
            request, job, worker = assigned
            if other := worker.giving_way(now):
                self._pause(worker, other, paused=True)
            if job.paused:
                self._pause(worker, job, paused=False)
            else:
                worker.jobs[job.id], job.worker = (request, job), worker.id
                job.listener = request.standing is Standing.HELD
                refusable = request.refusable and worker.decodes
                worker.send(request.jobs.start(job, request.buffered_seconds(now), request.since, refusable=refusable))

    def handle(self, worker: Worker, event: JobEvent, now: float) -> None:
        if event.id not in worker.jobs:  # It was cancelled while this event was on its way.
            return
        request, job = worker.jobs[event.id]
        if not isinstance(event, Accepted):
            self.progress_at = now
        try:
            match event:
                case Accepted():
                    job.accepted = True
                case Admitted():
                    job.admitted = True
                    if worker.decodes:
                        request.refusable = False
                        self._make_patient(request)
                    request.admit(now, to_decode=worker.decodes)
                    self._pause_if_behind(request, now)
                case Prefilled():
                    self._prefilled(worker, request, job, event, now)
                case Audio():
                    request.write(job, event.pcm, now)
                    self.spool.grow(request)
                    self._pause_if_behind(request, now)
                    if crashes.clear_if_past(job):
                        self.dispatch(now)
                case Finished() if fault := request.jobs.fault(job, event):
                    self._retake(request, job, fault, now)
                case Finished():
                    self._job_done(worker, request, job)
                    request.finish_job(job, event, now)
                    self._go_on(request, now)
                case Failed():
                    self._release(job)
                    self.end(request, (InvalidRequest if event.callers_fault else EngineError)(event.reason), now)
                case Refused():
                    self._release(job)
                    reason = "The worker's other listeners leave too little memory for this text. Try again shortly."
                    self.end(request, AtCapacity(reason, param="priority"), now)
        except OSError as error:
            reason = f"The reply could not be spooled to disk: {error.strerror}."
            self.end(request, EngineError(reason, retryable=True), now)
        except TooLarge as refusal:  # It has outgrown the spool.
            self.end(request, refusal.with_traceback(None), now)

    def extend(self, request: Request, tail: list[Passage], now: float, *, final: bool) -> None:
        """More text has come. A job that no worker holds needs no message: it starts with all its text."""
        if request.ended.is_set():
            return
        try:
            if request.text_bytes > MAX_TEXT_BYTES:
                raise TooLarge("The text is over 1 MiB; split it into parts.", param="text")
            if request.prepared.options.max_seconds is None:
                check_length(tail, request.prepared.model)
        except InvalidRequest as error:
            self.end(request, error, now)
            return
        if request.waiting_since is not None and self._waits_for_text(request):
            request.waiting_since = now
        request.extend(tail, now, final=final)
        self._places.changed(request, now, more_text=True)
        for worker, job in self._running(request):
            if message := request.jobs.catch_up(job):
                worker.send(message)
        self._go_on(request, now)

    def reader_changed(self, request: Request, now: float) -> None:
        """The reader has cancelled, or has taken audio from a paused stream."""
        if request.ended.is_set():
            return
        if request.cancel_wanted:
            self.end(request, Cancelled("The request was cancelled."), now)
        elif request.paused_since is not None:
            request.paused_since = self.progress_at = now
            if self._resume_if_caught_up(request, now):
                self.dispatch(now)

    def worker_died(self, worker: Worker, now: float, *, killed: bool) -> None:
        """Run its jobs again, unless a reader already has some of a job's audio, or a job is found to be the cause."""
        lost = list(worker.jobs.values())
        given_up = crashes.blame(lost, self.requests, killed=killed)
        for _, job in lost:
            self._release(job)
        self._places.lose(worker, now)
        for request, job in lost:
            if request.ended.is_set():  # By another of its jobs.
                continue
            if job in given_up:
                self._end(request, given_up[job], now)
            elif request.rewind(job, lost=True):
                self._requeue_if_idle(request, now)
                self._resume_if_caught_up(request, now)
            else:
                self._end(request, Unavailable("The worker died mid-stream. Send the request again."), now)
        self.dispatch(now)

    def tick(self, now: float) -> None:
        """End the requests that have waited too long, and move places to the listeners who now need them."""
        for request in list(self.requests):
            if request.cancel_wanted:
                self.reader_changed(request, now)
            elif error := self._timeout(request, now):
                self.end(request, error, now)
        self._places.review(now)
        self.dispatch(now)

    def postpone(self, seconds: float, now: float) -> None:
        """The front stood still for this long, so extend every timeout by it."""
        self.progress_at = min(now, self.progress_at + seconds)
        for request in self.requests:
            if request.waiting_since is not None:
                request.waiting_since = min(now, request.waiting_since + seconds)
            if request.paused_since is not None:
                request.paused_since = min(now, request.paused_since + seconds)

    def end(self, request: Request, error: TTSError | None, now: float) -> None:
        self._end(request, error, now)
        self.dispatch(now)

    def _end(self, request: Request, error: TTSError | None, now: float) -> None:
        for worker, job in self._running(request):
            self._release(job)
            worker.send(Cancel(job.id))
        del self.requests[request]
        self.total_processed += error is None
        request.end(error, now, self._on_end)
        self._places.changed(request, now)

    def _timeout(self, request: Request, now: float) -> TTSError | None:
        """The error for a request that has waited too long for its reader or for a worker."""
        if request.paused_since is not None:
            limit = self.settings.reader_timeout
            if now - request.paused_since > limit and not request.in_session:
                return Cancelled(f"The stream was dropped, as nobody read it for {limit:g} s.")
            return None
        limit = self.settings.queue_timeout or QUEUE_SECONDS
        if not request.waiting_since or now - request.waiting_since <= limit or self._waits_for_text(request):
            return None
        if not request.patient:
            return Unavailable(f"{NO_WORKER_FREE} within {limit:g} s. Try again later.")
        if now - self.progress_at > (limit := max(limit, 2 * self.settings.worker_timeout)):
            return Unavailable(f"The workers made no progress for {limit:g} s.")
        return None

    def _send_standing(self, request: Request, now: float) -> None:
        """Tell its workers if it has gained or lost a listener's place."""
        is_held = request.standing is Standing.HELD
        for worker, job in self._running(request):
            if job.listener != is_held:
                job.listener = is_held
                worker.send(Hold(job.id, is_held, request.buffered_seconds(now)))

    def _go_on(self, request: Request, now: float) -> None:
        """After a job has finished or text has come: end the request if it is complete, and fill the free slots."""
        if request.jobs.ending:
            self._end(request, request.jobs.error_at_end(), now)
        else:
            self._pause_if_behind(request, now)
        self.dispatch(now)

    def _retake(self, request: Request, job: JobRecord, fault: Fault, now: float) -> None:
        """Make a failed generation again with another seed, unless the reader already has some of it."""
        self._release(job)
        error = request.jobs.error(job, fault)
        if not request.rewind(job, lost=False) or job.retakes == MOST_RETAKES:
            self.end(request, error, now)
            return
        log.warning("request=%s %s It is made again.", request.request_id, error.summary)
        job.retakes += 1
        request.retakes += 1
        self._resume_if_caught_up(request, now)
        self.dispatch(now)

    def _make_patient(self, begun: Request) -> None:
        """Lift the queue timeout from it and its other takes, which may be waiting for its slot."""
        if not begun.patient:
            for request in self.requests if begun.prepared.options.n > 1 else [begun]:
                request.patient |= request.prepared is begun.prepared

    def _prefilled(self, worker: Worker, request: Request, job: JobRecord, event: Prefilled, now: float) -> None:
        if request.times.prefilled is None or request.times.first_audio is None:
            request.times.prefilled = now
        request.prompt_tokens += event.prompt_tokens - job.prompt_tokens  # A job may be prefilled more than once.
        job.prefilled, job.prompt_tokens, job.kv = True, event.prompt_tokens, event.kv
        if not worker.decodes:
            self._job_done(worker, request, job)
            if not request.decoding:
                self._requeue_if_idle(request, now)
            self.dispatch(now)

    def _job_done(self, worker: Worker, request: Request, job: JobRecord) -> None:
        self._release(job)
        worker.processed += worker.id not in request.processed_by
        request.processed_by.add(worker.id)

    def _release(self, job: JobRecord) -> None:
        assert job.worker is not None
        del self.workers[job.worker].jobs[job.id]
        job.worker, job.paused, job.accepted, job.admitted = None, False, False, False

    def _requeue_if_idle(self, request: Request, now: float) -> None:
        if not any(job.admitted for job in request.jobs.running):
            request.requeue(now)

    def _pause_if_behind(self, request: Request, now: float) -> None:
        if request.paused_since is None and request.unread_seconds >= PAUSE_AT:
            request.paused_since = now
            for worker, job in self._running(request):
                if worker.decodes and not job.paused:
                    self._pause(worker, job, paused=True)
            self._places.changed(request, now)
            self._resume_if_caught_up(request, now)  # A reader who caught up just before the pause did not report it.
            self.dispatch(now)

    def _resume_if_caught_up(self, request: Request, now: float) -> bool:
        """True if the pause has ended. Its job then waits for a slot like any other."""
        if request.paused_since is None or request.unread_seconds > RESUME_AT:
            return False
        request.paused_since = None
        if request.waiting_since is not None:  # The pause does not count towards its queue timeout.
            request.waiting_since = now
        self._places.changed(request, now)
        return True

    @staticmethod
    def _pause(worker: Worker, job: JobRecord, *, paused: bool) -> None:
        job.paused = paused
        worker.send(Pause(job.id, paused))

    def _running(self, request: Request) -> list[tuple[Worker, JobRecord]]:
        return [(self.workers[job.worker], job) for job in request.jobs.unfinished.values() if job.worker is not None]

    @staticmethod
    def _waits_for_text(request: Request) -> bool:
        """A worker may hold an open job without admitting it, until the caller sends enough text."""
        return any(map(request.jobs.is_open, request.jobs.running))
