"""The bound on the queue, which is shared fairly between owners."""

import math
from collections.abc import Collection

from workerpool.pool.request import Request, Standing
from workerpool.pool.worker import Worker


class Queue:
    """A view of the dispatcher's `requests`: it stores none itself."""

    def __init__(self, limit: int, workers: list[Worker], requests: Collection[Request]) -> None:
        self._limit, self._workers, self._requests = limit, workers, requests

    @property
    def waiting(self) -> list[Request]:
        """The requests that wait for a slot."""
        return [request for request in self._requests if not request.decoding and not request.jobs.running]

    def has_room(self, takes: int, standing: Standing, owner: str) -> bool:
        """An idle pool has room for anything, since a retry would fare no better."""
        if not self._requests:
            return True
        # Streams that have given up their slots are not in the queue, so an owner's total has a bound too.
        slots = sum(2 * worker.batch for worker in self._workers)
        if sum(request.owner == owner for request in self._requests) + takes > slots + self._limit:
            return False
        if standing is Standing.HELD:  # It never waits: it gets a listener's place at once, or is refused.
            return True
        waiting = self.waiting
        free = sum(max(0, worker.free_slots(standing)) for worker in self._workers if worker.decodes)
        # Queued requests get the free slots first. One may be waiting for a prefill worker while a slot is free.
        ahead = sum(request.standing is standing for request in waiting)
        must_wait = takes - max(0, free - ahead)
        # However full others have made the queue, an owner may have its equal share of it.
        owners = [request.owner for request in waiting]
        share = math.ceil(self._limit / len({owner, *owners}))
        return must_wait <= 0 or len(waiting) + must_wait <= self._limit or owners.count(owner) + must_wait <= share
