"""Which job gets a free slot, and on which worker."""

from collections.abc import Collection
from typing import NamedTuple

from workerpool.pool.jobs import JobRecord
from workerpool.pool.request import Request
from workerpool.pool.worker import Worker
from workerpool.settings import Settings


class _Needs(NamedTuple):
    """All that decides whether a job can be placed."""

    stream: bool
    prefill: bool  # It goes to a prefill worker.
    extra: bool  # Its request already has another job running. For decode, only one on a decode worker counts.
    reserved: bool  # It is the next job of a stream that is playing.
    suspect: bool  # Of causing a crash.
    context: int  # The context length that its script was cut for.


class Placement:
    def __init__(self, settings: Settings, workers: list[Worker], requests: Collection[Request]) -> None:
        self._settings, self._workers, self._requests = settings, workers, requests
        self._last_served = -1

    def next(self) -> tuple[Request, JobRecord, Worker] | None:
        """The request with the fewest running jobs goes first, and among equals the oldest."""
        has_slots = {stream: any(w.free_slots(stream=stream) for w in self._workers) for stream in (False, True)}
        waiting = [(r, job) for r in self._requests if has_slots[r.is_stream] and (job := r.jobs.next_job())]
        unmet: set[_Needs] = set()  # No worker can take these, so later jobs with the same needs are skipped.
        for request, job in sorted(waiting, key=lambda pair: len(pair[0].jobs.running)):
            if (needs := self._needs(request, job)) not in unmet:
                if able := self._able(needs):
                    return request, job, self._choose(able)
                unmet.add(needs)
        return None

    def _needs(self, request: Request, job: JobRecord) -> _Needs:
        prefill = (
            not job.prefilled
            and not request.jobs.is_open(job)
            and request.text_bytes >= self._settings.prefill_min_bytes
            and any(not worker.decodes and worker.state == "ready" for worker in self._workers)
        )
        extra = bool(request.jobs.running) if prefill else self._is_decoding_a_job(request)
        reserved = request.is_stream and request.decoding
        return _Needs(request.is_stream, prefill, extra, reserved, job.suspect, request.prepared.model.context)

    def _able(self, needs: _Needs) -> list[Worker]:
        """The workers that may take such a job now."""
        ready = [worker for worker in self._workers if worker.decodes != needs.prefill and worker.state == "ready"]
        # A worker that became ready after the script was cut may have too small a context for it.
        context = min(needs.context, max((worker.context for worker in ready), default=0))
        able = [
            worker
            for worker in ready
            # A long request leaves a quarter of the batch for later ones.
            if worker.free_slots(stream=needs.stream) > ((worker.batch + 2) // 4 if needs.extra else 0)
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
        kept = sum(r.is_stream and r.decoding and not self._is_decoding_a_job(r) for r in self._requests)
        return able if sum(worker.free_slots(stream=True) for worker in ready) > kept else []

    def _prefilled_ahead(self, needs: _Needs) -> int:
        """How far prefill is ahead of decode. It is limited to a batch, since prefilled KV waits in this process."""
        requests = [request for request in self._requests if request.is_stream == needs.stream]
        if needs.extra:
            in_prefill = sum(len(worker.jobs) for worker in self._workers if not worker.decodes)
            return in_prefill + sum(bool(job.kv) for request in requests for job in request.jobs.unfinished.values())
        # A long request's extra jobs do not count against another's first.
        idle = (request for request in requests if not self._is_decoding_a_job(request))
        return sum(any(job.kv for job in request.jobs.unfinished.values()) for request in idle)

    def _is_decoding_a_job(self, request: Request) -> bool:
        return any(job.worker is not None and self._workers[job.worker].decodes for job in request.jobs.running)

    def _choose(self, able: list[Worker]) -> Worker:
        able.sort(key=lambda worker: worker.id <= self._last_served)  # Equals take turns.
        chosen = able[0] if self._settings.policy == "round_robin" else min(able, key=lambda worker: len(worker.jobs))
        if chosen.decodes:
            self._last_served = chosen.id
        return chosen
