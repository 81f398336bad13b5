"""What the front knows of one worker, and the transport that reaches it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from workerpool.messages import Command, Died, Event, Loading, Ready, Start, Stats
from workerpool.pool.jobs import JobRecord
from workerpool.pool.request import Request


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
    left_out: bool = False  # That has happened.
    state: Literal["starting", "ready", "stopped"] = "stopped"
    link: Link | None = None
    epoch: int = 0  # Goes up at each stop, so that late events from the old process are ignored.
    info: Ready | None = None  # From its latest start.
    loading: Loading | None = None
    stats: Stats = field(default_factory=Stats)
    jobs: dict[int, tuple[Request, JobRecord]] = field(default_factory=dict)  # Those that hold its slots, by id.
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
    def requests(self) -> set[Request]:
        return {request for request, _ in list(self.jobs.values())}  # Copied, as the metrics read it with no lock.

    def send(self, command: Command) -> None:
        if self.link:
            self.link.send(command)

    def free_slots(self, *, stream: bool) -> int:
        """It holds twice its batch. The second half is for streams, so they never queue behind audiobooks."""
        if self.state != "ready":
            return 0
        batch = self.batch
        free = 2 * batch - len(self.jobs)
        return free if stream else min(free, batch - sum(not request.is_stream for request, _ in self.jobs.values()))
