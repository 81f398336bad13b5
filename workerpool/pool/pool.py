"""The pool's thread-safe interface: one lock and one clock around the dispatcher and the supervisor."""

import collections
import logging
import threading
import time
from collections.abc import Callable

from workerpool.audio import VoiceLibrary
from workerpool.errors import STILL_LOADING, SetupError, Unavailable
from workerpool.messages import Capabilities, Died, Event, Stats
from workerpool.options import Options
from workerpool.pool.condition import Condition
from workerpool.pool.dispatcher import Dispatcher
from workerpool.pool.gpus import gpus_for_auto
from workerpool.pool.health import Health, Status, state_of
from workerpool.pool.listeners import Listener
from workerpool.pool.metrics import Metrics
from workerpool.pool.prepared import Prepared, prepare
from workerpool.pool.preview import Preview, preview_of, preview_without_model
from workerpool.pool.process import ProcessLink
from workerpool.pool.ray import launch_on_ray
from workerpool.pool.request import Request, Standing, State, first_standing, new_request_id
from workerpool.pool.supervisor import Supervisor, plan_workers
from workerpool.pool.tracing import configured_tracer
from workerpool.pool.worker import Launch, Link, Worker
from workerpool.settings import Settings
from workerpool.text.lexicon import Lexicon, read_lexicon
from workerpool.text.script import Passage

log = logging.getLogger("workerpool")

TICK_SECONDS = 0.1
EXIT_SECONDS = 10  # How long `stop` waits for killed workers to be gone.


class Pool:
    def __init__(
        self, settings: Settings, launch: Launch | None = None, *, warn_if_slow: bool = True, brief: bool = False
    ) -> None:
        self.settings = settings
        self.library = VoiceLibrary(settings.voices_folder, settings.voice)
        self._lexicon = Lexicon(read_lexicon(settings.lexicon).items() if settings.lexicon else ())
        self._launch = launch or (launch_on_ray if settings.ray else ProcessLink)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._room = Condition(self._lock)
        self._room_wanted = collections.Counter[tuple[Standing, str]]()  # The callers in `wait_for_room`.
        self._workers = plan_workers(settings, () if launch else gpus_for_auto(settings), brief=brief)
        self._dispatcher = Dispatcher(settings, self._workers, self._ended)
        self._supervisor = Supervisor(self._dispatcher, self.library, self._connect, warn_if_slow=warn_if_slow)
        self.metrics = Metrics(self._workers, lambda: self.health().queue_size, self._spool_used)
        self.observers: list[Callable[[Request], None]] = [self.metrics.ended]  # Run at each ending, under the lock.
        self._tracer = configured_tracer()
        if self._tracer:
            self.observers.append(self._tracer.ended)
        self._links = 0  # How many worker processes have not yet reported their exit.
        self._draining = False
        self._stopped = threading.Event()

    def start(self) -> None:
        """Start the workers, without waiting for them."""
        threading.Thread(target=self._supervise, name="supervisor", daemon=True).start()

    def wait_ready(self, timeout: float | None = None) -> bool:
        """Wait until every worker is warm. Raises SetupError if they cannot start."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped.is_set() or self._are_all_warm(), timeout)
            if self.failure:
                raise self.failure
            return self._are_all_warm()

    def drain(self) -> None:
        """Refuse new requests; accepted ones go on."""
        self._draining = True

    def stop(self) -> None:
        """Fail whatever is left, and end the workers."""
        with self._changed:
            self._stopped.set()
            for worker in self._workers:
                self._supervisor.stop(worker)
            for request in list(self._dispatcher.requests):
                self._dispatcher.end(request, Unavailable("The server stopped. Try again."), time.monotonic())
            self._changed.notify_all()
            self._announce_room()
            self._changed.wait_for(lambda: not self._links, EXIT_SECONDS)
        if self._tracer:
            self._tracer.close()

    def prepare(self, options: Options, lexicon: Lexicon | None = None) -> Prepared:
        """Parse the script, load the voices and cut the jobs. It can take a while, so keep it off an event loop.

        `lexicon` takes the place of the server's.
        """
        return prepare(options, self.library, lexicon or self._lexicon, self.model, self.settings)

    def preview(self, options: Options) -> Preview:
        """What `prepare` makes of the options. It needs no workers: see `preview_without_model`."""
        if self.model is None:
            return preview_without_model(options, self.library, self._lexicon)
        return preview_of(self.prepare(options))

    def submit(
        self,
        prepared: Prepared,
        request_id: str | None = None,
        arrived: float | None = None,
        traceparent: str | None = None,
        *,
        owner: str = "",
        listener: Listener | None = None,
        in_session: bool = False,
        patient: bool = False,
        final: bool = True,
    ) -> list[Request]:
        """Queue one request for each take, at once. `arrived` is the time.monotonic() at which the caller asked.

        `owner` is the name of the caller's API key. The queue is fair between owners.
        `listener` ties together the requests of one reply.
        `in_session` is for a WebSocket's next sentence: a drain takes it, and it may wait unread behind the others.
        A `patient` request waits for as long as the pool makes progress, as does any that has begun.
        A request that is not `final` gets the rest of its text by `Request.append`.
        """
        if not final and not prepared.model.takes_pieces:
            raise ValueError("This model needs a request's whole text at the start.")
        request_id, arrived = request_id or new_request_id(), arrived or time.monotonic()
        takes = [Request(prepared, take, request_id, arrived, self, final=final) for take in range(prepared.options.n)]
        for request in takes:
            request.owner, request.traceparent = owner, traceparent
            request.patient, request.in_session = patient, in_session
        with self._lock:
            if self.status == "stopped" or (self.status == "draining" and not in_session):
                raise Unavailable("The server is shutting down. Try again shortly.")
            # While a lost worker is replaced, requests wait for it.
            if not any(worker.info and worker.decodes for worker in self._workers):
                raise Unavailable(STILL_LOADING)
            self._dispatcher.submit(takes, time.monotonic(), listener)
        return takes

    def requests(self) -> list[Request]:
        """All that have not ended, oldest first. The takes of one call share a `request_id`."""
        with self._lock:
            return list(self._dispatcher.requests)

    async def wait_for_room(self, prepared: Prepared, owner: str = "") -> None:
        """Return when the queue would take this request, or the pool has stopped. Another caller may be quicker."""
        kind = first_standing(prepared.options), owner
        with self._lock:
            self._room_wanted[kind] += 1
        try:
            await self._room.async_wait_for(lambda: self._dispatcher.queue.has_room(1, *kind))
        finally:
            with self._lock:
                self._room_wanted -= collections.Counter([kind])  # This drops a count of 0.

    def reader_changed(self, request: Request) -> None:
        """For `Request`: its reader has cancelled or caught up."""
        with self._lock:
            self._dispatcher.reader_changed(request, time.monotonic())

    def extend(self, request: Request, tail: list[Passage], *, final: bool) -> None:
        """For `Request`: more text has come."""
        with self._lock:
            self._dispatcher.extend(request, tail, time.monotonic(), final=final)

    @property
    def model(self) -> Capabilities | None:
        """What the model can do. None until the first worker is ready."""
        return self._supervisor.model

    @property
    def failure(self) -> SetupError | None:
        """Why the pool has stopped by itself, if it has."""
        return self._supervisor.failure

    @property
    def progress_at(self) -> float:
        """The time.monotonic() of the last progress: by a job, a paused stream's reader, or a worker that loads."""
        return self._dispatcher.progress_at

    @property
    def status(self) -> Status:
        if self._stopped.is_set():
            return "stopped"
        if self._draining:
            return "draining"
        return "ok" if self._supervisor.can_decode or self._supervisor.unloaded else "loading"

    def health(self) -> Health:
        with self._lock:
            states = [state_of(worker) for worker in self._workers if not worker.left_out]
            active = sum(request.state is State.RUNNING for request in self._dispatcher.requests)
            waiting = len(self._dispatcher.requests) - active
            return Health(self.status, len(states), self._dispatcher.total_processed, waiting, active, states)

    def _are_all_warm(self) -> bool:
        return all(worker.info or worker.left_out for worker in self._workers)

    def _announce_room(self) -> None:
        if self._room.is_awaited and any(self._dispatcher.queue.has_room(1, *kind) for kind in self._room_wanted):
            self._room.notify_all(urgent=True)

    def _spool_used(self) -> int:
        with self._lock:
            return self._dispatcher.spool.used

    def _supervise(self) -> None:
        due = time.monotonic()
        try:
            while not self.failure:
                with self._lock:
                    if self._stopped.is_set():
                        return
                    now = time.monotonic()
                    if now - due > TICK_SECONDS:  # This process was stopped, or starved.
                        self._supervisor.postpone(now - due, now)
                    self._supervisor.tick(now)
                    self._announce_room()
                due = now + TICK_SECONDS
                self._stopped.wait(TICK_SECONDS)
        except Exception as error:  # Workers exit with this thread, so stop the pool and fail its requests.
            log.exception("The supervisor failed")
            self._supervisor.failure = SetupError(f"The workers cannot be supervised: {error}")
        self.stop()

    def _connect(self, worker: Worker) -> Link:
        epoch = worker.epoch

        def on_events(events: list[Event]) -> None:
            for event in events:
                if isinstance(event, Stats):
                    self.metrics.stepped(event)
            with self._changed:
                if worker.epoch == epoch:
                    self._supervisor.handle(worker, events, time.monotonic())
                    self._announce_room()
                    self._changed.notify_all()

        def on_exit(death: Died) -> None:
            with self._changed:
                self._links -= 1
                if worker.epoch == epoch:
                    self._supervisor.handle(worker, [death], time.monotonic())
                self._changed.notify_all()

        link = self._launch(worker.start, on_events, on_exit)
        self._links += 1
        return link

    def _ended(self, request: Request) -> None:
        for observer in self.observers:
            try:
                observer(request)
            except Exception:  # An observer's fault must not interrupt the dispatcher.
                log.exception("request=%s could not be recorded", request.request_id)
