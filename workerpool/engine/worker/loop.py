"""A worker's loop: take commands, do one piece of work, report."""

import contextlib
import queue
import time
from collections.abc import Callable
from typing import Protocol

from workerpool.messages import Accepted, Append, Cancel, Command, Event, Hold, Job, Measure, Pause, Ready
from workerpool.settings import Settings

HEARTBEAT_SECONDS = 0.25

Send = Callable[[list[Event]], None]


class Report(Protocol):
    """Tells the front how loading is going."""

    def __call__(self, stage: str, fraction: float | None = None) -> None: ...


class Engine(Protocol):
    """Whatever turns jobs into frames. Each job ends with Finished, Failed or Refused, unless it is cancelled."""

    ready: Ready

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""

    def add(self, job: Job) -> None: ...

    def append(self, more: Append) -> None:
        """Here, and in `cancel`, `pause` and `hold`, the job may have ended already."""

    def cancel(self, job_id: int) -> None: ...

    def pause(self, job_id: int, paused: bool) -> None: ...

    def hold(self, change: Hold) -> None: ...

    def measure(self) -> list[Event]:
        """Time itself as at start-up, unless it has jobs."""

    def step(self) -> list[Event]:
        """One bounded piece of work."""


def serve(engine: Engine, settings: Settings, commands: queue.SimpleQueue[Command], send: Send) -> None:
    batch = settings.batch_per_worker or engine.ready.batch
    while True:
        taken = _take(commands, 0) if engine.busy else _collect(commands, settings, batch)
        if jobs := [command for command in taken if isinstance(command, Job)]:
            send([Accepted(job.id) for job in jobs])
        for command in taken:
            match command:
                case Job():
                    engine.add(command)
                case Append():
                    engine.append(command)
                case Cancel():
                    engine.cancel(command.id)
                case Pause():
                    engine.pause(command.id, command.paused)
                case Hold():
                    engine.hold(command)
                case Measure():
                    send(engine.measure())
        send(engine.step() if engine.busy else [])  # An empty list is a heartbeat.


def _collect(commands: queue.SimpleQueue[Command], settings: Settings, batch: int) -> list[Command]:
    """When idle, wait for a first job, then a little for others to share its batch."""
    taken = _take(commands, HEARTBEAT_SECONDS)
    deadline = time.monotonic() + settings.max_wait_ms / 1000
    while 0 < sum(isinstance(command, Job) for command in taken) < batch:
        if (left := deadline - time.monotonic()) <= 0:
            break
        taken += _take(commands, left)
    return taken


def _take(commands: queue.SimpleQueue[Command], wait: float) -> list[Command]:
    taken = []
    with contextlib.suppress(queue.Empty):
        taken.append(commands.get(timeout=wait))
        while True:
            taken.append(commands.get_nowait())
    return taken
