"""Which listeners each worker holds. To have a place on a worker is to be served in real time, with a slot."""

import collections
import math
from collections.abc import Callable, Collection

from workerpool.errors import AtCapacity
from workerpool.pool.request import Request, Standing
from workerpool.pool.worker import Worker
from workerpool.units import FRAME_SECONDS

MOST_LOAD = 0.9  # Of real time: what the listeners' frames may take when another listener is taken on.
# Buffered seconds at which a stream with no priority gives up its place, and at which it wants one again.
FAR_AHEAD, RUNNING_LOW = 6.0, 3.0
# Seconds for which a listener who has nothing to play, and sends no text, keeps its place.
SILENCE, LIVE_SILENCE = 5.0, 60.0
# Streams with no priority are a crowd when there are this many for each place,
# and a frame for one of them in a full batch takes less than this share of its time in a listeners' batch.
CROWD, CROWD_COST = 4, 0.75


class Listener:
    """Whoever plays one reply. Give it with each of the reply's requests, in the order in which they are played.

    The reply then takes one place, which it keeps between requests, and only its first request can be refused.
    """

    def __init__(self) -> None:
        self.closed = False
        self.first: Request | None = None  # Its owner, options and arrival stand for the whole reply.
        self.requests = collections.deque[Request]()  # From the first that has not ended.
        self.worker: Worker | None = None  # Where it has a place.
        self.was_held = False  # It has played with a place.
        self.gives_way = False
        self.played_until = 0.0  # When the audio of its ended requests runs out.
        self.active_at = 0.0

    def close(self) -> None:
        """No more requests will come. It is safe from any thread."""
        self.closed = True

    @property
    def lead(self) -> Request:
        assert self.first
        return self.first

    def update(self, now: float) -> None:
        """Follow its playback, and work out whether it gives way."""
        while self.requests and self.requests[0].times.ended is not None:
            ended = self.requests.popleft()
            self.played_until = now if ended.error else now + ended.buffered_seconds(now)
            self.was_held |= bool(self.worker and ended.samples)
            if self.requests:
                self.requests[0].plays_after = self.played_until
        buffered, paused, waits_for_text = self.played_until - now, False, True
        if self.requests:
            playing = self.requests[0]
            playing.plays_after, paused = self.played_until, playing.paused_since is not None
            waits_for_text = not playing.jobs.final and (playing.decoding or bool(playing.jobs.running))
            if playing.times.first_audio is not None:
                buffered = playing.buffered_seconds(now)
                self.was_held |= bool(self.worker)
        if buffered > 0 or not waits_for_text:
            self.active_at = now
        if self.lead.is_live:
            self.gives_way = now - self.active_at > LIVE_SILENCE
        else:
            ahead = buffered > (RUNNING_LOW if self.gives_way else FAR_AHEAD)
            self.gives_way = ahead or paused or now - self.active_at > SILENCE


class Places:
    """It sets each request's `standing` and `place`. Only `review` looks at every listener."""

    def __init__(
        self, workers: list[Worker], requests: Collection[Request], choose: Callable[[list[Worker]], Worker]
    ) -> None:
        self._workers, self._requests, self._choose = [each for each in workers if each.decodes], requests, choose
        self._listeners: dict[Listener, None] = {}
        self._listener_of: dict[Request, Listener] = {}
        self._wanting: dict[Listener, None] = {}
        self._held: dict[Worker, dict[Listener, None]] = {worker: {} for worker in self._workers}
        self._changed: list[Request] = []

    def add(self, takes: list[Request], listener: Listener | None, now: float) -> None:
        """Take all, or raise AtCapacity and take none. With no `listener`, each take is a whole reply."""
        is_new = not (listener and listener.first)
        if takes[0].is_live and is_new:
            self.review(now)
            self.grant(now)
        listeners = [listener or Listener() for _ in takes]
        for each, request in zip(listeners, takes, strict=True):
            each.first, each.active_at = each.first or request, now
            each.closed |= listener is None
            each.requests.append(request)
            request.since = each.lead.times.arrived
            self._listeners[each], self._listener_of[request] = None, each
            self._update(each, now)
        if takes[0].is_live and is_new:
            self.grant(now)
            if not all(each.worker for each in listeners):
                for each in listeners:
                    del self._listener_of[each.requests.pop()]
                    self._forget(each)
                    each.first = None
                raise self._refusal()

    def changed(self, request: Request, now: float, *, more_text: bool = False) -> None:
        """It has ended, been paused or got more text."""
        if listener := self._listener_of.get(request):
            listener.active_at = now if more_text else listener.active_at
            if request.times.ended is not None:
                del self._listener_of[request]
            self._update(listener, now)

    def review(self, now: float) -> None:
        """Time has passed, so buffers have grown or run low."""
        for listener in list(self._listeners):
            self._update(listener, now)

    def lose(self, worker: Worker, now: float) -> None:
        for listener in list(self._held.get(worker, ())):
            self._release(listener)
            self._update(listener, now)

    def grant(self, now: float) -> None:
        """Free places go to the live, then to those who had one, then to the owner with fewest, then to the oldest."""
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
            listener, listener.worker = found
            self._held[listener.worker][listener] = None
            listener.worker.places += 1
            self._update(listener, now)

    def take_changed(self) -> list[Request]:
        """The requests whose standing has changed since the last call."""
        changed, self._changed = self._changed, []
        return changed

    def _next_place(self, workers: list[Worker], crowded: list[Worker]) -> tuple[Listener, Worker] | None:
        if not self._wanting or not (workers := [worker for worker in workers if self._has_slot(worker)]):
            return None
        held = collections.Counter(listener.lead.owner for each in self._held.values() for listener in each)
        fitting: dict[tuple[float, int, int], list[Worker]] = {}
        for listener in sorted(
            self._wanting, key=lambda e: (not e.lead.is_live, not e.was_held, held[e.lead.owner], e.lead.since)
        ):
            prepared = listener.lead.prepared
            if (needs := (prepared.options.speed, prepared.steps, prepared.model.context)) not in fitting:
                fitting[needs] = self._fitting(workers, *needs)
            if able := fitting[needs]:
                able = [each for each in able if self._can_serve(listener, each)]
                able = [each for each in able if each not in crowded or listener.lead.is_live or listener.was_held]
            if able:
                return listener, self._choose(able)
        return None

    def _has_slot(self, worker: Worker) -> bool:
        """A place takes a slot from any other stream, but leaves batch work its half if that is wanted."""
        waiting = sum(
            each.standing is Standing.BATCH and each.paused_since is None and not each.jobs.running
            for each in self._requests
        )
        return worker.places < 2 * worker.batch - min(worker.batch, worker.slots_taken()[Standing.BATCH] + waiting)

    def _fitting(self, workers: list[Worker], speed: float, steps: int, context: int) -> list[Worker]:
        """Those that are fast enough for one more. The fastest playback and the most steps count for every row."""
        context = min(context, max(worker.context for worker in self._workers if worker.info))
        fitting = []
        for worker in workers:
            held = [listener.lead.prepared for listener in self._held[worker]]
            most = max([speed, *(e.options.speed for e in held)]), max([steps, *(e.steps for e in held)])
            if worker.context >= context and worker.pace.load(len(held) + 1, worker.batch, *most) <= MOST_LOAD:
                fitting.append(worker)
        return fitting

    def _can_serve(self, listener: Listener, worker: Worker) -> bool:
        """A job stays on the worker that has begun it, and nobody waits for one worker while another is ready."""
        if worker.state != "ready" and any(other.state == "ready" for other in self._workers):
            return False
        running = listener.requests[0].jobs.running if listener.requests else []
        return not any(job.worker == other.id for job in running for other in self._workers if other is not worker)

    def _is_crowded(self, worker: Worker, wanting: float) -> bool:
        """Whether holding the few that it can would cost many others much of its throughput."""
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
            standing = Standing.AHEAD  # Later requests are made in spare time, so a reply takes one row.

    def _release(self, listener: Listener) -> None:
        if worker := listener.worker:
            del self._held[worker][listener]
            worker.places, listener.worker = worker.places - 1, None

    def _forget(self, listener: Listener) -> None:
        self._release(listener)
        self._listeners.pop(listener, None)
        self._wanting.pop(listener, None)

    def _refusal(self) -> AtCapacity:
        if held := sum(worker.places for worker in self._workers):
            reason = f"No worker can keep up with another listener beside the {held} now held. Try again shortly,"
        else:
            reason = "No worker is fast enough to make this in real time. Lower speed or ddpm_steps,"
        return AtCapacity(f"{reason} or leave out priority=live to wait as batch work.", param="priority")
