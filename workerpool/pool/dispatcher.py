"""The queue, and the life of each request in it. No threads and no clock: callers lock, and pass the time."""

import bisect
from collections.abc import Callable

import msgspec

from workerpool.errors import Cancelled, EngineError, InvalidRequest, QueueFull, TTSError, Unavailable
from workerpool.messages import Accepted, Admitted, Audio, Cancel, Failed, Finished, Pause, Prefilled
from workerpool.pool.request import Request, State
from workerpool.pool.worker import Worker
from workerpool.settings import Settings
from workerpool.units import SAMPLE_RATE

# Seconds of unread audio at which a stream is paused, and at which it goes on.
PAUSE_AT, RESUME_AT = 30, 15
# Samples past the point at which its worker died that clear a request of having caused it.
CLEARED_AFTER = 5 * SAMPLE_RATE

JobEvent = Accepted | Admitted | Prefilled | Audio | Finished | Failed


class Dispatcher:
    def __init__(self, settings: Settings, workers: list[Worker], on_end: Callable[[Request], None]) -> None:
        self.settings, self.workers = settings, workers
        self.queue: list[Request] = []  # Oldest first.
        self.total_processed = 0
        self._on_end = on_end
        self._last_served = -1

    @property
    def requests(self) -> list[Request]:
        return self.queue + [request for worker in self.workers for request in worker.requests.values()]

    def submit(self, takes: list[Request]) -> None:
        """Accept all of a request's takes, or none. An idle pool refuses nothing: a retry would fare no better."""
        live = takes[0].job.live
        free = sum(worker.free_slots(live=live) for worker in self.workers if worker.speaks)
        spoken_for = sum(request.job.live == live for request in self.queue)  # They wait for a prefill worker, say.
        must_wait = len(takes) - max(0, free - spoken_for)
        if must_wait > 0 and len(self.queue) + must_wait > self.settings.max_queue and self.requests:
            raise QueueFull(f"The queue is full, with {len(self.queue)} requests waiting. Try again shortly.")
        self.queue += takes
        self.dispatch()

    def dispatch(self) -> None:
        """Hand the oldest requests that fit to the workers."""
        full: set[bool] = set()  # The kinds, live or whole, that no worker has room for.
        for request in list(self.queue):
            if request.job.live in full:
                continue
            if worker := self._choose(request):
                self.queue.remove(request)
                worker.requests[request.job.id] = request
                worker.unacknowledged.add(request.job.id)
                worker.send(request.job)
            elif not any(worker.free_slots(live=request.job.live) for worker in self.workers):
                full.add(request.job.live)

    def handle(self, worker: Worker, event: JobEvent, now: float) -> None:
        request = worker.requests.get(event.id)
        if request is None:  # It was cancelled while this event was on its way.
            return
        match event:
            case Accepted():
                worker.unacknowledged.discard(event.id)
            case Admitted():
                request.state, request.waiting_since = State.RUNNING, None
                request.times.admitted = request.times.admitted or now
            case Prefilled():
                request.times.prefilled, request.prompt_tokens = now, event.prompt_tokens
                request.job = msgspec.structs.replace(request.job, kv=event.kv)
                if not worker.speaks:
                    worker.processed += 1
                    del worker.requests[event.id]
                    self._requeue(request, now)
                    self.dispatch()
            case Audio():
                try:
                    request.collect(event.pcm, now)
                except OSError as error:
                    self.end(request, EngineError(f"The reply could not be spooled to disk: {error.strerror}."), now)
                    return
                if request.paused_since is None and request.unread_seconds >= PAUSE_AT:
                    request.paused_since = now
                    worker.send(Pause(event.id, paused=True))
                    self.heed_reader(request, now)  # One who caught up just now did not know to say so.
                if request.crashes and request.samples > request.crashed_at + CLEARED_AFTER:
                    request.crashes, request.suspect = 0, False
                    self.dispatch()
            case Finished():
                worker.processed += 1
                self.total_processed += 1
                self.end(request, event, now)
            case Failed():
                self.end(request, (InvalidRequest if event.callers_fault else EngineError)(event.reason), now)

    def heed_reader(self, request: Request, now: float) -> None:
        """The reader has cancelled, or has taken audio from a paused stream."""
        if request.ended.is_set():
            return
        if request.cancel_wanted:
            self.end(request, Cancelled("The request was cancelled."), now)
        elif request.paused_since is not None and (worker := self._holder(request)):
            request.paused_since = now if request.unread_seconds > RESUME_AT else None
            if request.paused_since is None:
                worker.send(Pause(request.job.id, paused=False))

    def lose(self, worker: Worker, now: float, *, killed: bool) -> None:
        """The worker is gone. Run again whatever its callers have heard nothing of, but for one that killed two.

        Suspects run apart, which is slow. When a worker is `killed` from outside, it takes a second death to make one.
        """
        lost, worker.requests = worker.requests, {}
        present = [request for request in lost.values() if request.job.id not in worker.unacknowledged]
        in_both = [request for request in present if request.crashes]
        given_up = [request for request in in_both if request.suspect or len(in_both) == 1]
        guilty = [request for request in given_up if request.suspect or not killed]
        for request in present:
            request.crashes += 1
            request.crashed_at = max(request.crashed_at, request.samples)  # It only grows, so reruns come to an end.
            request.suspect = request.crashes > 1 or not killed
        for request in lost.values():
            if request in guilty:
                self._finish(request, EngineError("Two workers died while making this request. Try another text."), now)
            elif request in given_up:
                self._finish(request, Unavailable("Two workers died under this request. Send it again."), now)
            elif request.rewind():
                self._requeue(request, now)
            else:
                self._finish(request, Unavailable("The worker died mid-stream. Send the request again."), now)
        worker.unacknowledged.clear()
        self.dispatch()

    def expire(self, now: float) -> None:
        waited, unread = self.settings.queue_timeout, self.settings.reader_timeout
        for request in self.requests:
            if request.cancel_wanted:
                self.heed_reader(request, now)
            elif request.waiting_since is not None and now - request.waiting_since > waited:
                self.end(request, Unavailable(f"No worker was free within {waited:g} s. Try again later."), now)
            elif request.paused_since is not None and now - request.paused_since > unread:
                self.end(request, Cancelled(f"The stream was dropped, as nobody read it for {unread:g} s."), now)

    def end(self, request: Request, outcome: Finished | TTSError, now: float) -> None:
        if worker := self._holder(request):
            del worker.requests[request.job.id]
            worker.unacknowledged.discard(request.job.id)
            if not isinstance(outcome, Finished):
                worker.send(Cancel(request.job.id))
            self.dispatch()
        else:
            self.queue.remove(request)
        self._finish(request, outcome, now)

    def _finish(self, request: Request, outcome: Finished | TTSError, now: float) -> None:
        request.end(outcome, now, self._on_end)

    def _requeue(self, request: Request, now: float) -> None:
        request.state = State.QUEUED
        if request.waiting_since is None:  # One that never began keeps its deadline, however many workers it meets.
            request.waiting_since = now
        bisect.insort(self.queue, request, key=lambda queued: queued.job.id)

    def _holder(self, request: Request) -> Worker | None:
        return next((worker for worker in self.workers if request.job.id in worker.requests), None)

    def _choose(self, request: Request) -> Worker | None:
        to_prefill = self._goes_to_prefill(request)
        able = [
            worker
            for worker in self.workers
            if worker.speaks != to_prefill
            and worker.free_slots(live=request.job.live)
            # Suspects never meet, so the one that causes crashes fails alone.
            and not (request.suspect and any(other.suspect for other in worker.requests.values()))
        ]
        # Prefilled KV waits in this process, so prefill runs at most a batch ahead of the decode workers.
        if not able or (to_prefill and sum(bool(r.job.kv) for r in self.queue) >= self.settings.batch_per_worker):
            return None
        able.sort(key=lambda worker: worker.id <= self._last_served)  # Equals take turns.
        chosen = able[0] if self.settings.policy == "round_robin" else min(able, key=lambda w: len(w.requests))
        if not to_prefill:
            self._last_served = chosen.id
        return chosen

    def _goes_to_prefill(self, request: Request) -> bool:
        return (
            request.times.prefilled is None
            and request.order.text_bytes >= self.settings.prefill_min_bytes
            and any(not worker.speaks and worker.state == "ready" for worker in self.workers)
        )
