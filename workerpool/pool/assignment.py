"""Which job gets a free slot, and on which worker."""

import itertools
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from workerpool.pool.jobs import JobRecord
from workerpool.pool.request import Request, Standing
from workerpool.pool.worker import Worker
from workerpool.settings import Settings


class _Needs(NamedTuple):
    """All that decides whether a job can get a slot."""

    standing: Standing
    worker: int | None  # The only one that will do: it has the paused job, or the listener's place.
    reserved: bool  # It may take a slot that is kept for streams: it is a held listener's, or its stream has begun.
    prefill: bool = False  # It goes to a prefill worker.
    extra: bool = False  # Its request already has another job running. For decode, only one on a decode worker counts.
    suspect: bool = False  # Of causing a crash.
    context: int = 0  # The context length that its script was cut for.


class Assigner:
    def __init__(self, settings: Settings, workers: list[Worker], requests: Collection[Request]) -> None:
        self._settings, self._workers, self._requests = settings, workers, requests
        self._last_served = -1
        self._turns, self._last_turn = itertools.count(1), Counter[str]()  # When each owner last got a slot.

    def next(self) -> tuple[Request, JobRecord, Worker] | None:
        """The job that gets a slot next, and where. If that worker has none free, another job must give way."""
        ready = [request for request in self._requests if request.paused_since is None]
        standings = {request.standing for request in ready}
        has_slots = {each for each in standings if any(worker.free_slots(each) > 0 for worker in self._workers)}
        waiting = [(r, job) for r in ready if r.standing in has_slots and (job := r.jobs.next_job())]
        if not waiting:
            return None
        slots = Counter([r.owner for worker in self._workers for r, job in worker.jobs.values() if not job.paused])

        def order(pair: tuple[Request, JobRecord]) -> tuple[float, ...]:
            """First held listeners, then by the owner's slots and last turn, then by the request's jobs and age."""
            request, job = pair
            owner, jobs = request.owner, len(request.jobs.running) - job.paused
            return request.standing is not Standing.HELD, slots[owner], self._last_turn[owner], jobs, request.since

        unmet: set[_Needs] = set()  # No worker can take these, so later jobs with the same needs are skipped.
        for request, job in sorted(waiting, key=order):
            if (needs := self._needs(request, job)) not in unmet:
                if able := self._able(needs):
                    self._last_turn[request.owner] = next(self._turns)
                    return request, job, self.choose(able)
                unmet.add(needs)
        return None

    def _needs(self, request: Request, job: JobRecord) -> _Needs:
        standing, context = request.standing, request.prepared.model.context
        if job.paused:
            return _Needs(standing, job.worker, reserved=True)
        prefill = (
            not job.prefilled
            and not request.jobs.is_open(job)
            and request.text_bytes >= self._settings.prefill_min_bytes
            and any(not worker.decodes and worker.state == "ready" for worker in self._workers)
        )
        extra = bool(request.jobs.running) if prefill else self._is_decoding_a_job(request)
        reserved = standing is Standing.HELD or (standing is not Standing.BATCH and request.decoding)
        return _Needs(standing, None if prefill else request.place, reserved, prefill, extra, job.suspect, context)

    def _able(self, needs: _Needs) -> list[Worker]:
        """The workers that may take such a job now."""
        ready = [worker for worker in self._workers if worker.decodes != needs.prefill and worker.state == "ready"]
        ready = [worker for worker in ready if needs.worker in (None, worker.id)]
        # A worker that became ready after the script was cut may have too small a context for it.
        context = min(needs.context, max((worker.context for worker in ready), default=0))
        able = [
            worker
            for worker in ready
            # A long request leaves a quarter of the batch for later ones.
            if worker.free_slots(needs.standing) > ((worker.batch + 2) // 4 if needs.extra else 0)
            and worker.context >= context
            # Suspects never share a worker, so the one that causes crashes fails alone.
            and not (needs.suspect and any(job.suspect for _, job in worker.jobs.values()))
        ]
        if not able or needs.reserved:
            return able
        if needs.prefill:
            batch = max(worker.batch for worker in self._workers if worker.decodes)
            return able if self._prefilled_ahead(needs) < batch else []
        # A stream that is between two jobs keeps a slot.
        playing = (r for r in self._requests if r.standing <= Standing.WAITING and r.decoding)
        kept = sum(r.paused_since is None and not self._is_decoding_a_job(r) for r in playing)
        return able if sum(worker.free_slots(min(needs.standing, Standing.AHEAD)) for worker in ready) > kept else []

    def _prefilled_ahead(self, needs: _Needs) -> int:
        """How far prefill is ahead of decode. It is limited to a batch, since prefilled KV waits in this process."""
        requests = [request for request in self._requests if request.standing is needs.standing]
        if needs.extra:
            in_prefill = sum(len(worker.jobs) for worker in self._workers if not worker.decodes)
            return in_prefill + sum(bool(job.kv) for request in requests for job in request.jobs.unfinished.values())
        # A long request's extra jobs do not count against another's first.
        idle = (request for request in requests if not self._is_decoding_a_job(request))
        return sum(any(job.kv for job in request.jobs.unfinished.values()) for request in idle)

    def _is_decoding_a_job(self, request: Request) -> bool:
        return any(job.worker is not None and self._workers[job.worker].decodes for job in request.jobs.running)

    def choose(self, able: list[Worker]) -> Worker:
        """One of these workers, by `--policy`."""
        able.sort(key=lambda worker: worker.id <= self._last_served)  # Equals take turns.
        chosen = able[0] if self._settings.policy == "round_robin" else min(able, key=lambda worker: len(worker.jobs))
        if chosen.decodes:
            self._last_served = chosen.id
        return chosen
