"""What the front knows of one worker, and the transport that reaches it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from workerpool.messages import Command, Died, Event, Loading, Pace, Ready, Start, Stats
from workerpool.pool.jobs import JobRecord
from workerpool.pool.request import Request, Standing


class Link(Protocol):
    """The connection to one worker process. Neither method blocks, and neither calls back."""

    def send(self, command: Command) -> None: ...

    def kill(self) -> None: ...


# Starts a worker. From a thread of its own, the link passes on each list of events, and at last why it ended.
Launch = Callable[[Start, Callable[[list[Event]], None], Callable[[Died], None]], Link]


@dataclass(eq=False)
class Worker:
    id: int
    start: Start
    optional: bool = False  # `--device auto` added it, so the pool goes on without it if it cannot start.
    left_out: bool = False  # It is optional, and could not start.
    state: Literal["starting", "ready", "stopped"] = "stopped"
    link: Link | None = None
    epoch: int = 0  # Goes up at each stop, so that late events from the old process are ignored.
    info: Ready | None = None  # From its latest start.
    loading: Loading | None = None
    stats: Stats = field(default_factory=Stats)
    jobs: dict[int, tuple[Request, JobRecord]] = field(default_factory=dict)  # By id. All but the paused have a slot.
    places: int = 0  # How many listeners it holds.
    processed: int = 0
    restarts: int = 0
    failures: int = 0  # In a row; it sets the back-off.
    launch_at: float | None = 0.0
    ready_at: float = 0.0
    last_event_at: float = 0.0
    loading_at: float = 0.0  # When it was launched, or its loading last moved on. A heartbeat does not count.

    @property
    def decodes(self) -> bool:
        return self.start.role != "prefill"

    @property
    def batch(self) -> int:
        """0 until it has been measured."""
        return self.start.settings.batch_per_worker or (self.info.batch if self.info else 0)

    @property
    def context(self) -> int:
        return self.info.model.context if self.info else 0

    @property
    def pace(self) -> Pace:
        """Its latest speed. An idle worker cannot correct that, so it counts as no slower than at start-up."""
        first = self.info.pace if self.info else Pace()
        latest = self.stats.pace or first
        return latest if self.slots_taken() else min(first, latest, key=lambda pace: pace.seconds(1))

    @property
    def requests(self) -> set[Request]:
        return {request for request, _ in list(self.jobs.values())}  # Copied, as the metrics read it with no lock.

    def send(self, command: Command) -> None:
        if self.link:
            self.link.send(command)

    def slots_taken(self) -> Counter[Standing]:
        return Counter([request.standing for request, job in self.jobs.values() if not job.paused])

    def free_slots(self, standing: Standing) -> int:
        """How many slots this standing can get, counting those of weaker streams, which would be paused.

        A worker has two batches of slots. Batch work may use only one, so streams never queue behind it.
        """
        if self.state != "ready":
            return 0
        batch, taken = self.batch, self.slots_taken()
        free = 2 * batch - taken.total()
        if standing is Standing.BATCH:
            return min(free, min(batch, 2 * batch - self.places) - taken[Standing.BATCH])
        return free + sum(taken[other] for other in taken if self.decodes and standing < other < Standing.BATCH)

    def giving_way(self, now: float) -> JobRecord | None:
        """The job that must be paused before another gets a slot. None if a slot is free."""
        running = [(request, job) for request, job in self.jobs.values() if not job.paused]
        if len(running) < 2 * self.batch:
            return None
        streams = (pair for pair in running if pair[0].standing is not Standing.BATCH)
        return max(streams, key=lambda pair: (pair[0].standing, pair[0].buffered_seconds(now), pair[0].since))[1]
