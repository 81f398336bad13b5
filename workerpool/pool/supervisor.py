"""Starts workers, replaces them with back-off, and unloads them when idle. Callers pass the time."""

import logging
from collections.abc import Callable, Sequence

from workerpool.audio import VoiceLibrary
from workerpool.errors import SetupError
from workerpool.messages import CannotStart, Capabilities, Died, Event, Loading, Ready, Role, Start, Stats
from workerpool.pool.dispatcher import Dispatcher
from workerpool.pool.worker import Link, Worker
from workerpool.settings import Settings
from workerpool.units import FRAME_SECONDS

log = logging.getLogger("workerpool")

FIRST_BACKOFF, LONGEST_BACKOFF = 0.25, 30.0
STEADY_SECONDS = 10  # Once a worker has lasted this long, its back-off is reset.
MOST_FAILED_STARTS = 5
START_SILENCE = 60  # Seconds without a heartbeat that a starting worker may take to load its libraries.
RELOAD_STALL = 600  # Seconds that a worker's second start may stay in one stage. Compiling reports no progress.


def plan_workers(settings: Settings, gpus: Sequence[str] = (), *, brief: bool = False) -> list[Worker]:
    """Spread the workers over the devices. `gpus` are those that `--device auto` stands for, if they are known."""
    available, optional = gpus or settings.devices, len(gpus) > 1 and not settings.workers
    decoding: Role = "decode" if settings.prefill_workers else "direct"
    roles: list[Role] = [decoding for _ in range(settings.workers or len(available))]
    roles += ["prefill" for _ in range(settings.prefill_workers)]
    devices = [available[index % len(available)] for index in range(len(roles))]
    verbose = log.isEnabledFor(logging.INFO)
    return [
        Worker(index, Start(settings, role, device, devices.count(device), brief, verbose), optional)
        for index, (role, device) in enumerate(zip(roles, devices, strict=True))
    ]


class Supervisor:
    def __init__(
        self,
        dispatcher: Dispatcher,
        library: VoiceLibrary,
        connect: Callable[[Worker], Link],
        *,
        warn_if_slow: bool = True,
    ) -> None:
        self.dispatcher, self.settings, self.workers = dispatcher, dispatcher.settings, dispatcher.workers
        self.failure: SetupError | None = None  # Set when no worker can be started.
        self.unloaded = False  # True from an idle unload until a decode worker is ready again, fails or stalls.
        self.model: Capabilities | None = None  # From the first Ready on. It has the workers' smallest context.
        self._warn_if_slow = warn_if_slow  # Until it has warned once.
        self._library, self._connect = library, connect
        self._busy_at = 0.0

    @property
    def can_decode(self) -> bool:
        return any(worker.decodes and worker.state == "ready" for worker in self.workers)

    def tick(self, now: float) -> None:
        if self.failure:
            return
        self.dispatcher.tick(now)
        for worker in self.workers:
            if worker.state == "ready" and now - worker.ready_at > STEADY_SECONDS:
                worker.failures = 0
        self._load_or_unload(now)
        for worker in self.workers:
            self._check_progress(worker, now)
            if worker.launch_at is not None and now >= worker.launch_at:
                worker.state, worker.launch_at = "starting", None
                worker.last_event_at = worker.loading_at = now
                try:
                    worker.link = self._connect(worker)
                except (OSError, SetupError) as error:
                    self.replace(worker, str(error), now)

    def postpone(self, seconds: float, now: float) -> None:
        """The front stood still for this long and could hear nothing, so extend every timeout by it."""
        for worker in self.workers:
            worker.last_event_at = min(now, worker.last_event_at + seconds)
            worker.loading_at = min(now, worker.loading_at + seconds)
        self.dispatcher.postpone(seconds, now)

    def handle(self, worker: Worker, events: list[Event], now: float) -> None:
        worker.last_event_at = now
        if worker.jobs:
            self._busy_at = now
        for event in events:
            match event:
                case Loading():
                    self._loading(worker, event, now)
                case Stats():  # One comes with each step, and a long prefill sends nothing else.
                    worker.stats, self.dispatcher.progress_at = event, now
                case CannotStart():
                    self.replace(worker, event.reason, now)
                case Died():
                    self.replace(worker, event.reason, now, killed=event.killed)
                case Ready():
                    self._ready(worker, event, now)
                case _:
                    self.dispatcher.handle(worker, event, now)

    def replace(self, worker: Worker, reason: str, now: float, *, killed: bool = False) -> None:
        was_ready = worker.state == "ready"
        worker.failures += 1
        self.unloaded &= not worker.decodes
        self.stop(worker)
        self.dispatcher.worker_died(worker, now, killed=killed)
        giving_up = not was_ready and worker.failures >= MOST_FAILED_STARTS and not self.can_decode
        others = [each for each in self.workers if each is not worker and each.decodes and not each.left_out]
        if worker.info is None and worker.optional and others:
            worker.left_out = True
            log.warning("--device auto goes on without %s: %s", worker.start.device, reason)
            return
        if worker.info is None or giving_up:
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
        worker.epoch += 1

    def _check_progress(self, worker: Worker, now: float) -> None:
        limit, starting = self.settings.worker_timeout, worker.state == "starting"
        stalled = now - worker.loading_at if starting else 0
        if stalled > limit and worker.decodes:
            self.unloaded = False
        if worker.link and now - worker.last_event_at > (silence := max(limit, START_SILENCE if starting else 0)):
            self.replace(worker, f"it made no progress for {silence:g} s", now)
        elif worker.info and stalled > (most := max(limit, RELOAD_STALL)):
            self.replace(worker, f"its loading made no progress for {most:g} s", now)

    def _loading(self, worker: Worker, loading: Loading, now: float) -> None:
        if loading != worker.loading:
            worker.loading, worker.loading_at = loading, now
            # Loading counts as progress for waiting requests, unless this worker keeps failing.
            if not self.can_decode and worker.failures < MOST_FAILED_STARTS:
                self.dispatcher.progress_at = now

    def _ready(self, worker: Worker, ready: Ready, now: float) -> None:
        first_start, worker.info = worker.info is None, ready
        model = min((each.info.model for each in self.workers if each.info), key=lambda model: model.context)
        try:
            self._library.use(model)  # Before the model is published, since requests are prepared outside the lock.
        except SetupError as error:
            self.failure = self.failure or error
            return
        self.model = model
        worker.state, worker.loading, worker.ready_at = "ready", None, now
        self.unloaded &= not worker.decodes
        self._busy_at = now
        how = ", ".join([ready.mode, *ready.kernels, f"batch {worker.batch}"])
        log.info("Worker %d is ready on %s (%s, pid %d)", worker.id, ready.device, how, ready.pid)
        if first_start and worker.decodes and ready.frame_seconds > FRAME_SECONDS and self._warn_if_slow:
            self._warn_if_slow = False
            log.warning(
                "A frame takes %.0f ms here and plays for %.0f ms, so live streams will stutter.%s",
                1000 * ready.frame_seconds,
                1000 * FRAME_SECONDS,
                "" if model.takes_pieces else " For those, use --model microsoft/VibeVoice-Realtime-0.5B.",
            )
        self.dispatcher.dispatch(now)

    def _load_or_unload(self, now: float) -> None:
        limit = self.settings.idle_unload
        if self.dispatcher.requests or any(worker.state == "starting" for worker in self.workers):
            self._busy_at = now
            for worker in self.workers:
                if worker.state == "stopped" and worker.launch_at is None and not worker.left_out:
                    worker.launch_at = now
        elif limit is not None and self.can_decode and now - self._busy_at > limit:
            log.info("No work for %g s: unloading the model", limit)
            self.unloaded = True
            for worker in self.workers:
                worker.failures = 0
                self.stop(worker)
