"""The life of each worker: start, replace with back-off, unload when idle. Like the dispatcher, it has no clock."""

import logging
from collections.abc import Callable

from workerpool.errors import SetupError
from workerpool.messages import CannotStart, Died, Event, Loading, Ready, Role, Start, Stats
from workerpool.pool.dispatcher import Dispatcher
from workerpool.pool.worker import Link, Worker
from workerpool.settings import Settings

log = logging.getLogger("workerpool")

FIRST_BACKOFF, LONGEST_BACKOFF = 0.25, 30.0
STEADY_SECONDS = 10  # A worker that lasts this long has its earlier failures forgiven.
MOST_FAILED_STARTS = 5
START_SILENCE = 60  # Loading libraries can hold off a starting worker's signs of life.


def plan_workers(settings: Settings) -> list[Worker]:
    """Deal the workers out over the devices."""
    speaking: Role = "decode" if settings.prefill_workers else "direct"
    roles: list[Role] = [speaking for _ in range(settings.workers or len(settings.devices))]
    roles += ["prefill" for _ in range(settings.prefill_workers)]
    devices = [settings.devices[index % len(settings.devices)] for index in range(len(roles))]
    return [
        Worker(index, Start(settings, role, device, devices[:index].count(device), devices.count(device)))
        for index, (role, device) in enumerate(zip(roles, devices, strict=True))
    ]


class Supervisor:
    def __init__(self, dispatcher: Dispatcher, connect: Callable[[Worker], Link]) -> None:
        self.dispatcher, self.settings, self.workers = dispatcher, dispatcher.settings, dispatcher.workers
        self.failure: SetupError | None = None  # Set when there is no hope of serving.
        self.unloaded = False  # From an idle unload until a worker is back.
        self._connect = connect
        self._busy_at = 0.0

    @property
    def can_speak(self) -> bool:
        return any(worker.speaks and worker.state == "ready" for worker in self.workers)

    def tick(self, now: float) -> None:
        if self.failure:
            return
        self.dispatcher.expire(now)
        for worker in self.workers:
            if worker.state == "ready" and now - worker.ready_at > STEADY_SECONDS:
                worker.failures = 0
        self._follow_demand(now)
        for worker in self.workers:
            patience = max(self.settings.worker_timeout, START_SILENCE if worker.state == "starting" else 0)
            if worker.link and now - worker.last_heard > patience:
                self.lose(worker, f"it made no progress for {patience:g} s", now)
            if worker.launch_at is not None and now >= worker.launch_at:
                worker.state, worker.launch_at, worker.last_heard = "starting", None, now
                try:
                    worker.link = self._connect(worker)
                except (OSError, SetupError) as error:
                    self.lose(worker, str(error), now)

    def hear(self, worker: Worker, events: list[Event], now: float) -> None:
        worker.last_heard = now
        if worker.requests:
            self._busy_at = now
        for event in events:
            match event:
                case Loading():
                    worker.loading = event
                case Stats():
                    worker.stats = event
                case CannotStart():
                    self.lose(worker, event.reason, now)
                case Died():
                    self.lose(worker, event.reason, now, killed=event.killed)
                case Ready():
                    worker.state, worker.info, worker.loading, worker.ready_at = "ready", event, None, now
                    self.unloaded &= not worker.speaks
                    self._busy_at = now
                    log.info("Worker %d is ready on %s (%s, pid %d)", worker.id, event.device, event.mode, event.pid)
                    self.dispatcher.dispatch()
                case _:
                    self.dispatcher.handle(worker, event, now)

    def lose(self, worker: Worker, reason: str, now: float, *, killed: bool = False) -> None:
        was_ready = worker.state == "ready"
        worker.failures += 1
        self.stop(worker)
        self.dispatcher.lose(worker, now, killed=killed)
        hopeless = not was_ready and worker.failures >= MOST_FAILED_STARTS and not self.can_speak
        if worker.info is None or hopeless:
            self.failure = self.failure or SetupError(f"A worker cannot start: {reason}")
            return
        backoff = min(FIRST_BACKOFF * 2 ** min(worker.failures - 1, 10), LONGEST_BACKOFF)
        worker.launch_at, worker.restarts = now + backoff, worker.restarts + 1
        log.warning("Worker %d is replaced in %g s: %s", worker.id, backoff, reason)

    def stop(self, worker: Worker) -> None:
        if worker.link:
            worker.link.kill()
        worker.state, worker.link, worker.launch_at, worker.loading = "stopped", None, None, None
        worker.stats = Stats()
        worker.life += 1

    def _follow_demand(self, now: float) -> None:
        limit = self.settings.idle_unload
        if self.dispatcher.requests or any(worker.state == "starting" for worker in self.workers):
            self._busy_at = now
            for worker in self.workers:
                if worker.state == "stopped" and worker.launch_at is None:
                    worker.launch_at = now
        elif limit is not None and self.can_speak and now - self._busy_at > limit:
            log.info("No work for %g s: unloading the model", limit)
            self.unloaded = True
            for worker in self.workers:
                worker.failures = 0
                self.stop(worker)
