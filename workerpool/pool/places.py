"""Which listeners each worker holds.

A place is a worker's promise to make one listener's audio in real time, so its speed limits how many it has. A slot
is only room for a job: batch work has slots and no places. `assignment` gives out the slots.
"""

import collections
import math
from collections.abc import Callable, Collection

from workerpool.errors import AtCapacity
from workerpool.messages import Measure
from workerpool.pool.listeners import Listener
from workerpool.pool.prepared import Prepared
from workerpool.pool.request import Request, Standing
from workerpool.pool.worker import Worker
from workerpool.units import FRAME_SECONDS

MOST_LOAD = 0.9  # A worker takes on a listener only if all its listeners' frames fit in this part of real time.
NEAR_UNDERRUN = 1.5  # Buffered seconds at which a stream that gave way takes its place back from a newer one.
MEASURE_INTERVAL = 30.0  # Seconds. Refusals make idle workers time themselves again, at most this often.
# A worker is crowded, and runs new streams as batch work, when it has at least CROWD streams for each place
# and a row of a full batch costs less than CROWD_COST times a row of a batch of only its listeners.
CROWD, CROWD_COST = 4, 0.75


class Places:
    """It sets each request's `standing` and `place`. Only `review` looks at every listener."""

    def __init__(
        self, workers: list[Worker], requests: Collection[Request], choose: Callable[[list[Worker]], Worker]
    ) -> None:
        self._workers, self._requests, self._choose = [each for each in workers if each.decodes], requests, choose
        self._listeners: dict[Listener, None] = {}
        self._listener_of: dict[Request, Listener] = {}
        self._wanting: dict[Listener, None] = {}  # Those who need a place and have none.
        self._held: dict[Worker, dict[Listener, None]] = {worker: {} for worker in self._workers}
        self._changed: list[Request] = []
        self._measured_at = -math.inf

    def add(self, takes: list[Request], listener: Listener | None, now: float) -> None:
        """Take all, or raise AtCapacity and take none. With no `listener`, each take is a whole reply."""
        refusable = takes[0].is_live and not (listener and listener.first)
        if refusable:
            self.review(now)
        listeners = [listener or Listener() for _ in takes]
        for each, request in zip(listeners, takes, strict=True):
            each.first, each.active_at = each.first or request, now
            each.closed |= listener is None
            each.requests.append(request)
            request.since, request.refusable = each.lead.times.arrived, refusable
            self._listeners[each], self._listener_of[request] = None, each
            self._update(each, now)
        if refusable:
            self.grant(now)
            if not all(each.worker for each in listeners):
                for each in listeners:
                    del self._listener_of[each.requests.pop()]
                    self._forget(each)
                    each.first = None
                self._measure_idle_workers(now)
                raise self._refusal()

    def changed(self, request: Request, now: float, *, more_text: bool = False) -> None:
        """The request has ended, been paused or resumed, or got more text."""
        if listener := self._listener_of.get(request):
            listener.active_at = now if more_text else listener.active_at
            if request.times.ended is not None:
                del self._listener_of[request]
            self._update(listener, now)

    def review(self, now: float) -> None:
        """Time has passed, so buffers have grown or run low."""
        for listener in list(self._listeners):
            self._update(listener, now)
        self.grant(now)
        urgent = [each for each in self._wanting if each.was_held and 0 < each.buffered < NEAR_UNDERRUN]
        for listener in sorted(urgent, key=lambda each: each.lead.since):
            if (newer := self._displaced_by(listener)) and (worker := newer.worker):
                self._release(newer)
                self._update(newer, now)
                self._hold(listener, worker, now)

    def lose(self, worker: Worker, now: float) -> None:
        """It has died, so its listeners need new places."""
        for listener in list(self._held.get(worker, ())):
            self._release(listener)
            self._update(listener, now)

    def grant(self, now: float) -> None:
        """Give out free places: live listeners first, then returning ones, the owner with fewest, and the oldest."""
        if not self._wanting:
            return
        # While no worker is ready, places are promised on those that will come back.
        workers = [each for each in self._workers if each.state == "ready"] or [e for e in self._workers if e.info]
        crowded = [worker for worker in workers if self._is_crowded(worker, len(self._wanting) / len(workers))]
        for listener in [listener for worker in crowded for listener in self._held[worker]]:
            self._update(listener, now)
            if listener.worker and not listener.was_held:  # Nobody who is listening loses a place.
                self._release(listener)
                self._update(listener, now)
        while found := self._next_place(workers, crowded):
            self._hold(*found, now)

    def take_changed(self) -> list[Request]:
        """The requests whose standing has changed since the last call."""
        changed, self._changed = self._changed, []
        return changed

    def _next_place(self, workers: list[Worker], crowded: list[Worker]) -> tuple[Listener, Worker] | None:
        if not self._wanting or not (workers := [worker for worker in workers if self._has_slot(worker)]):
            return None
        held = self._places_by_owner()
        fitting: dict[tuple[float, int, int], list[Worker]] = {}
        for listener in sorted(
            self._wanting, key=lambda e: (not e.lead.is_live, not e.was_held, held[e.lead.owner], e.lead.since)
        ):
            prepared = listener.lead.prepared
            if (needs := (prepared.options.speed, prepared.steps, prepared.model.context)) not in fitting:
                fitting[needs] = self._fitting(workers, prepared)
            if able := fitting[needs]:
                able = [each for each in able if self._can_serve(listener, each)]
                able = [each for each in able if each not in crowded or listener.lead.is_live or listener.was_held]
            if able:
                return listener, self._choose(able)
        return None

    def _has_slot(self, worker: Worker) -> bool:
        """A listener may take the slot of any other stream, but up to half of the slots are kept for batch work."""
        waiting = sum(
            each.standing is Standing.BATCH and each.paused_since is None and not each.jobs.running
            for each in self._requests
        )
        return worker.places < 2 * worker.batch - min(worker.batch, worker.slots_taken()[Standing.BATCH] + waiting)

    def _fitting(self, workers: list[Worker], prepared: Prepared) -> list[Worker]:
        """The workers that have the speed and the context for this listener too."""
        context = min(prepared.model.context, max(worker.context for worker in self._workers if worker.info))
        return [
            worker
            for worker in workers
            if worker.context >= context
            and _load(worker, [prepared, *(each.lead.prepared for each in self._held[worker])]) <= MOST_LOAD
        ]

    def _displaced_by(self, listener: Listener) -> Listener | None:
        """Whose place it may take: the newest stream that came after it and is not live.

        Another owner's stream counts only if that owner has more places.
        """
        lead, places = listener.lead, self._places_by_owner()
        for worker in self._workers:
            held = self._held[worker]
            newer = [
                each
                for each in held
                if not each.lead.is_live
                and each.lead.since > lead.since
                and (each.lead.owner == lead.owner or places[each.lead.owner] > places[lead.owner])
            ]
            if newer and self._can_serve(listener, worker):
                newest = max(reversed(newer), key=lambda each: each.lead.since)
                kept = [each.lead.prepared for each in held if each is not newest]
                before, after = (_load(worker, [*kept, each.lead.prepared]) for each in (newest, listener))
                if after <= max(before, MOST_LOAD):
                    return newest
        return None

    def _places_by_owner(self) -> collections.Counter[str]:
        return collections.Counter(listener.lead.owner for each in self._held.values() for listener in each)

    def _can_serve(self, listener: Listener, worker: Worker) -> bool:
        """False if another worker has its running job, or if this worker is not ready and another is."""
        if worker.state != "ready" and any(other.state == "ready" for other in self._workers):
            return False
        running = listener.requests[0].jobs.running if listener.requests else []
        return not any(job.worker == other.id for job in running for other in self._workers if other is not worker)

    def _is_crowded(self, worker: Worker, wanting: float) -> bool:
        """Whether so many streams wait that the small batches of its few listeners would waste much throughput."""
        pace, streams = worker.pace, worker.places + wanting
        if pace.load(math.ceil(streams), worker.batch) <= MOST_LOAD:
            return False
        few, many = max(1, pace.rows_in(MOST_LOAD * FRAME_SECONDS)), min(streams, worker.batch)
        return (
            streams >= CROWD * math.floor(few)
            and pace.seconds(many) / many < CROWD_COST * pace.seconds(few) / few
            and not any(listener.lead.is_live for listener in self._held[worker])
        )

    def _update(self, listener: Listener, now: float) -> None:
        listener.update(now)
        if not listener.requests and (listener.closed or listener.gives_way):
            self._forget(listener)
            return
        if listener.worker and (listener.gives_way or not self._can_serve(listener, listener.worker)):
            self._release(listener)
        if listener.worker or listener.gives_way:
            self._wanting.pop(listener, None)
        else:
            self._wanting[listener] = None
        standing = Standing.HELD if listener.worker else Standing.AHEAD if listener.gives_way else Standing.WAITING
        for request in listener.requests:
            request.place = listener.worker.id if listener.worker else None
            if request.standing is not standing:
                request.standing = standing
                self._changed.append(request)
            standing = Standing.AHEAD  # Its later requests run in spare time, so that it needs only one place.

    def _hold(self, listener: Listener, worker: Worker, now: float) -> None:
        self._held[worker][listener] = None
        worker.places, listener.worker = worker.places + 1, worker
        self._update(listener, now)

    def _release(self, listener: Listener) -> None:
        if worker := listener.worker:
            del self._held[worker][listener]
            worker.places, listener.worker = worker.places - 1, None

    def _forget(self, listener: Listener) -> None:
        self._release(listener)
        self._listeners.pop(listener, None)
        self._wanting.pop(listener, None)

    def _measure_idle_workers(self, now: float) -> None:
        """A worker that was timed on a busy machine may refuse everybody, and so never learn its real speed."""
        idle = [worker for worker in self._workers if worker.state == "ready" and not worker.jobs]
        if idle and now - self._measured_at >= MEASURE_INTERVAL:
            self._measured_at = now
            for worker in idle:
                worker.send(Measure())

    def _refusal(self) -> AtCapacity:
        if held := sum(worker.places for worker in self._workers):
            reason = f"No worker can keep up with another listener beside the {held} now held. Try again shortly,"
        else:
            reason = "No worker is fast enough to make this in real time. Lower speed or ddpm_steps,"
        return AtCapacity(f"{reason} or leave out priority=live to wait as batch work.", param="priority")


def _load(worker: Worker, listeners: list[Prepared]) -> float:
    """The fastest playback and the most steps count for every row."""
    speed, steps = max(each.options.speed for each in listeners), max(each.steps for each in listeners)
    return worker.pace.load(len(listeners), worker.batch, speed, steps)
