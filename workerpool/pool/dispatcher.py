"""Sends jobs to workers, and acts on what comes back. No threads and no clock: callers lock, and pass the time."""

from collections.abc import Callable

from workerpool.errors import Cancelled, EngineError, InvalidRequest, QueueFull, TooLarge, TTSError, Unavailable
from workerpool.messages import Accepted, Admitted, Audio, Cancel, Failed, Finished, Pause, Prefilled
from workerpool.options import MAX_TEXT_BYTES
from workerpool.pool.cutting import check_length
from workerpool.pool.jobs import JobRecord
from workerpool.pool.placement import Placement
from workerpool.pool.request import Request
from workerpool.pool.worker import Worker
from workerpool.settings import Settings
from workerpool.text.script import Passage
from workerpool.units import SAMPLE_RATE

# Seconds of unread audio at which a stream is paused, and at which it goes on.
PAUSE_AT, RESUME_AT = 30, 15
# A job that gets this many samples past the point at which its worker died is no longer a suspect.
CLEARED_AFTER = 5 * SAMPLE_RATE

JobEvent = Accepted | Admitted | Prefilled | Audio | Finished | Failed


class Dispatcher:
    def __init__(self, settings: Settings, workers: list[Worker], on_end: Callable[[Request], None]) -> None:
        self.settings, self.workers = settings, workers
        self.requests: dict[Request, None] = {}  # All that have not ended, oldest first.
        self.total_processed = 0
        self._placement = Placement(settings, workers, self.requests)
        self._on_end = on_end

    @property
    def queue(self) -> list[Request]:
        """The requests that wait for a slot."""
        return [request for request in self.requests if not request.decoding and not request.jobs.running]

    def submit(self, takes: list[Request], now: float) -> None:
        """Accept all of a request's takes, or none. An idle pool refuses nothing: a retry would fare no better."""
        stream, queue = takes[0].is_stream, self.queue
        free = sum(worker.free_slots(stream=stream) for worker in self.workers if worker.decodes)
        # Queued requests get the free slots first. One may be waiting for a prefill worker while a slot is free.
        ahead = sum(request.is_stream == stream for request in queue)
        must_wait = len(takes) - max(0, free - ahead)
        if must_wait > 0 and len(queue) + must_wait > self.settings.max_queue and self.requests:
            raise QueueFull(f"The queue is full, with {len(queue)} requests waiting. Try again shortly.")
        for request in takes:
            self.requests[request] = None
            if request.jobs.ending:
                self._end(request, None, now)
        self.dispatch(now)

    def dispatch(self, now: float) -> None:
        """Fill the free slots."""
        while placed := self._placement.next():
            request, job, worker = placed
            worker.jobs[job.id], job.worker = (request, job), worker.id
            worker.send(request.jobs.start(job, request.buffered_seconds(now)))
            if request.paused_since is not None and worker.decodes:
                worker.send(Pause(job.id, paused=True))

    def handle(self, worker: Worker, event: JobEvent, now: float) -> None:
        if event.id not in worker.jobs:  # It was cancelled while this event was on its way.
            return
        request, job = worker.jobs[event.id]
        try:
            match event:
                case Accepted():
                    job.accepted = True
                case Admitted():
                    job.admitted = True
                    request.admit(now, to_decode=worker.decodes)
                    self._pause_if_behind(request, now)
                case Prefilled():
                    self._prefilled(worker, request, job, event, now)
                case Audio():
                    request.write(job, event.pcm, now)
                    self._pause_if_behind(request, now)
                    if job.crashes and job.samples > job.crashed_at + CLEARED_AFTER:
                        job.crashes, job.suspect = 0, False
                        self.dispatch(now)
                case Finished():
                    self._job_done(worker, request, job)
                    request.finish_job(job, event, now)
                    self._go_on(request, now)
                case Failed():
                    self._release(job)
                    self.end(request, (InvalidRequest if event.callers_fault else EngineError)(event.reason), now)
        except OSError as error:
            self.end(request, EngineError(f"The reply could not be spooled to disk: {error.strerror}."), now)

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
        elif request.paused_since is not None and request.unread_seconds > RESUME_AT:
            request.paused_since = now
        elif request.paused_since is not None:
            self._set_paused(request, now, paused=False)

    def worker_died(self, worker: Worker, now: float, *, killed: bool) -> None:
        """Run its jobs again, unless a reader already has some of a job's audio, or two workers have died under it.

        A job that was in a crash is a suspect, and suspects run on separate workers to show which one is the cause.
        That is slow, so after a worker is `killed` from outside, only a second death makes its jobs suspects.
        """
        lost = list(worker.jobs.values())
        accepted = [job for _, job in lost if job.accepted]
        crashed_before = [job for job in accepted if job.crashes]
        given_up = [job for job in crashed_before if job.suspect or len(crashed_before) == 1]
        at_fault = [job for job in given_up if job.suspect or not killed]
        for request in {request for request, job in lost if job.accepted}:
            request.crashes += 1
        for job in accepted:
            job.crashes += 1
            job.crashed_at = max(job.crashed_at, job.samples)  # It only grows, so reruns come to an end.
            job.suspect = job.crashes > 1 or not killed
        for _, job in lost:
            self._release(job)
        for request, job in lost:
            if request.ended.is_set():  # By another of its jobs.
                continue
            if job in at_fault:
                self._end(request, EngineError("Two workers died while making this request. Try another text."), now)
            elif job in given_up:
                self._end(request, Unavailable("Two workers died under this request. Send it again."), now)
            elif request.rewind(job):
                self._requeue_if_idle(request, now)
                if request.paused_since is not None and request.unread_seconds <= RESUME_AT:
                    self._set_paused(request, now, paused=False)
            else:
                self._end(request, Unavailable("The worker died mid-stream. Send the request again."), now)
        self.dispatch(now)

    def expire(self, now: float) -> None:
        waited, unread = self.settings.queue_timeout, self.settings.reader_timeout
        for request in list(self.requests):
            if request.cancel_wanted:
                self.reader_changed(request, now)
            elif request.paused_since is not None:
                if now - request.paused_since > unread:
                    self.end(request, Cancelled(f"The stream was dropped, as nobody read it for {unread:g} s."), now)
            elif (since := request.waiting_since) and now - since > waited and not self._waits_for_text(request):
                self.end(request, Unavailable(f"No worker was free within {waited:g} s. Try again later."), now)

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

    def _go_on(self, request: Request, now: float) -> None:
        """After a job has finished or text has come: end the request if it is complete, and fill the free slots."""
        if request.jobs.ending:
            self._end(request, None, now)
        else:
            self._pause_if_behind(request, now)
        self.dispatch(now)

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
        job.worker, job.accepted, job.admitted = None, False, False

    def _requeue_if_idle(self, request: Request, now: float) -> None:
        if not any(job.admitted for job in request.jobs.running):
            request.requeue(now)

    def _pause_if_behind(self, request: Request, now: float) -> None:
        if request.paused_since is None and request.unread_seconds >= PAUSE_AT:
            self._set_paused(request, now, paused=True)
            self.reader_changed(request, now)  # A reader who caught up just before the pause did not report it.

    def _set_paused(self, request: Request, now: float, *, paused: bool) -> None:
        request.paused_since = now if paused else None
        if request.waiting_since is not None:  # A worker need not admit a paused job.
            request.waiting_since = now
        for worker, job in self._running(request):
            if worker.decodes:
                worker.send(Pause(job.id, paused))

    def _running(self, request: Request) -> list[tuple[Worker, JobRecord]]:
        return [(self.workers[job.worker], job) for job in request.jobs.unfinished.values() if job.worker is not None]

    @staticmethod
    def _waits_for_text(request: Request) -> bool:
        """A worker may hold an open job without admitting it, until the caller sends enough text."""
        return any(map(request.jobs.is_open, request.jobs.running))
