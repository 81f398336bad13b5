"""Finds the job that makes workers die, at little cost to the jobs that were beside it.

Most deaths are no job's fault, so after one the jobs run together again. Jobs that see a second death become
suspects. No two suspects share a worker, so the next death shows which is the cause.
"""

from collections.abc import Iterable

from workerpool.errors import EngineError, TTSError, Unavailable
from workerpool.pool.jobs import JobRecord
from workerpool.pool.request import Request
from workerpool.units import SAMPLE_RATE

CLEARED_AFTER = 5 * SAMPLE_RATE  # Samples past the point at which a job's worker died.


def blame(
    lost: list[tuple[Request, JobRecord]], requests: Iterable[Request], *, killed: bool
) -> dict[JobRecord, TTSError]:
    """Count a worker's death against the jobs that it had accepted. Returns those that must not run again."""
    accepted = {job: request for request, job in lost if job.accepted}
    repeaters = [job for job in accepted if job.crashes]
    one_caller = len({id(each.prepared) for each in accepted.values()}) == 1  # Takes share their `prepared`.
    given_up = {job: _error(killed=killed and not job.suspect) for job in repeaters if job.suspect or one_caller}
    for request in set(accepted.values()):
        request.crashes += 1
    for job in accepted:
        job.crashes += 1
        job.crashed_at = max(job.crashed_at, job.samples)  # It only grows, so no job is cleared and rerun forever.
        job.suspect = job.crashes > 1
    if given_up:
        for request in requests:
            for job in request.jobs.unfinished.values():
                job.suspect = False
    return given_up


def clear_if_past(job: JobRecord) -> bool:
    """Forget the crashes of a job that has now got well past them. True if it had any."""
    if not job.crashes or job.samples <= job.crashed_at + CLEARED_AFTER:
        return False
    job.crashes, job.suspect = 0, False
    return True


def _error(*, killed: bool) -> TTSError:
    if killed:
        reason = "Two workers died under this request, perhaps for lack of memory. Try a shorter text."
        return Unavailable(reason, retryable=False)
    return EngineError("Two workers died while making this request. Try another text.")
