"""What the front knows of one worker, and the transport that reaches it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from workerpool.messages import Command, Died, Event, Loading, Ready, Start, Stats
from workerpool.pool.request import Request


class Link(Protocol):
    """One life of a worker. Neither method blocks, and neither calls back."""

    def send(self, command: Command) -> None: ...

    def kill(self) -> None: ...


# Starts a worker. From a thread of its own, the link passes on each list of events, and at last why it ended.
Launch = Callable[[Start, Callable[[list[Event]], None], Callable[[Died], None]], Link]


@dataclass(eq=False)
class Worker:
    id: int
    start: Start
    state: Literal["starting", "ready", "stopped"] = "stopped"
    link: Link | None = None
    life: int = 0  # Counts links, so that a late word from a replaced one is ignored.
    info: Ready | None = None  # From its latest start.
    loading: Loading | None = None
    stats: Stats = field(default_factory=Stats)
    requests: dict[int, Request] = field(default_factory=dict)
    unacknowledged: set[int] = field(default_factory=set)
    processed: int = 0
    restarts: int = 0
    failures: int = 0  # In a row; it sets the back-off.
    launch_at: float | None = 0.0
    ready_at: float = 0.0
    last_heard: float = 0.0

    @property
    def speaks(self) -> bool:
        return self.start.role != "prefill"

    def send(self, command: Command) -> None:
        if self.link:
            self.link.send(command)

    def free_slots(self, *, live: bool) -> int:
        """It holds twice its batch. The second half is for live streams, so they never queue behind audiobooks."""
        if self.state != "ready":
            return 0
        batch = self.start.settings.batch_per_worker
        free = 2 * batch - len(self.requests)
        return free if live else min(free, batch - sum(not request.job.live for request in self.requests.values()))
