"""Who gets memory, and what the next step does. Plain Python: no tensors, and the caller passes the time."""

import itertools
import math
from dataclasses import dataclass

from workerpool.engine.costs import Costs
from workerpool.engine.slack import LONGEST_STEP, LOW, SHARE, STARVED, STARVED_AT_WORST, Slack, find_slack
from workerpool.engine.task import Task
from workerpool.units import FRAME_SECONDS

SHORT_PROMPT = 128  # Tokens: a sentence or a paragraph in a known voice.
TYPICAL_PROMPT = 32
LIVE_MEMORY = 60.0  # For this many seconds after a live stream, steps stay short for the next one.
LIVE_PLACES_A_ROW = 4096
INTAKE = 0.5  # Of a frame's time, what a long prompt or a new voice may add to it.


@dataclass(frozen=True)
class Read:
    """Take in a piece of these prompts, in this order, that takes about so long."""

    tasks: list[Task]
    seconds: float


@dataclass(frozen=True)
class Speak:
    tasks: list[Task]


class Scheduler:
    def __init__(self, batch: int, places: int, costs: Costs) -> None:
        self.batch, self.places, self.costs = batch, places, costs
        # The places above these are kept for short live streams, so that they never wait for an audiobook to end.
        self.common_places = places - min(places // 8, LIVE_PLACES_A_ROW * batch)
        self.waiting: list[Task] = []
        self.admitted: list[Task] = []
        self._tickets = itertools.count()
        self._live_at = self._file_spoken_at = self._long_read_at = -math.inf
        self._just_read = False

    @property
    def places_used(self) -> int:
        return sum(task.places for task in self.admitted)

    def add(self, task: Task) -> None:
        task.ticket, task.hurried = next(self._tickets), task.live and task.unread <= SHORT_PROMPT
        task.added_at = task.served_at
        self.waiting.append(task)

    def remove(self, task: Task) -> None:
        (self.waiting if task.start is None else self.admitted).remove(task)

    def admit(self) -> list[Task]:
        """Oldest first. Others pass one that does not fit, until they are all that stands in its way."""
        admitted, may_pass = [], True
        for task in list(self.waiting):
            end = self.places if task.live and task.places <= self.places - self.common_places else self.common_places
            task.start = _gap(task.places, self.admitted, 0 if may_pass else self.common_places, end)
            if task.start is not None:
                self.waiting.remove(task)
                self.admitted.append(task)
                admitted.append(task)
            elif may_pass:
                elders = [other for other in self.admitted if other.ticket < task.ticket]
                may_pass = _gap(task.places, elders, 0, end) is None
        return admitted

    def plan(self, now: float) -> Read | Speak | None:
        """Listeners and live streams' short prompts come first. All else can wait, and gets the time they spare."""
        active = [task for task in self.admitted if not task.paused]
        if any(task.live for task in active):
            self._live_at = now
        active.sort(key=lambda task: task.served_at)
        unread, ready = [task for task in active if task.unread], [task for task in active if not task.unread]
        slack = self._slack(active, now)
        rows = self._rows(ready, slack, now)
        read = self._read(unread, rows, slack, now)
        self._just_read = read is not None
        if read and not read.tasks[0].hurried:
            self._long_read_at = now
        elif not read and not all(task.live for task in rows):
            self._file_spoken_at = now
        return read or (Speak(rows) if rows else None)

    def heard(self, task: Task, seconds: float, now: float) -> None:
        """Audio has left for the task's listener, who plays it as soon as the audio before it has ended."""
        task.dry_at = max(now, task.dry_at or now) + seconds / task.speed

    @property
    def _keeps_up(self) -> bool:
        """On a machine too slow for even one listener, small steps would cost throughput and save nobody."""
        return self.costs.speaking.seconds(1) < FRAME_SECONDS

    def _slack(self, active: list[Task], now: float) -> Slack:
        listeners = sorted((task for task in active if task.live and not task.unread), key=lambda t: t.in_hand(now))
        if not self._keeps_up:
            return Slack(listeners)
        turn = LONGEST_STEP
        if now - self._live_at < LIVE_MEMORY:  # A stream that arrives waits for the step in hand.
            turn = SHARE * (self.costs.reading.seconds(TYPICAL_PROMPT) + self.costs.speaking.seconds(1))
        newcomer = any(task.hurried and (task.unread or task.dry_at is None) for task in active)
        return find_slack(listeners, self.costs.speaking, turn, now, newcomer=newcomer)

    def _rows(self, ready: list[Task], slack: Slack, now: float) -> list[Task]:
        """The listeners who are due, then as many others, in turn, as there is time for."""
        due, taken = slack.due, set(slack.due)
        others = [task for task in ready if task not in taken]
        size = max(len(due), self.costs.speaking.size(slack.spare)) if self._keeps_up else self.batch
        if _waited(others, self._file_spoken_at, now) > slack.patience:
            due = due[: self.batch - 1]
            size = max(size, len(due) + self.costs.speaking.size(slack.turn))
        return (due + others)[: min(size, self.batch)]

    def _read(self, unread: list[Task], rows: list[Task], slack: Slack, now: float) -> Read | None:
        """Reading and speaking take turns, except that short prompts follow each other while nobody is waiting."""
        tasks, seconds = self._next_piece(unread, rows, slack, now)
        waiting = any(now - task.served_at > STARVED or (task.live and task.in_hand(now) < LOW) for task in rows)
        if not tasks or (rows and self._just_read and (waiting or not tasks[0].hurried)):
            return None
        return Read(tasks, seconds)

    def _next_piece(self, unread: list[Task], rows: list[Task], slack: Slack, now: float) -> tuple[list[Task], float]:
        """Whose prompts to read, and for how long."""
        short, long = [task for task in unread if task.hurried], [task for task in unread if not task.hurried]
        listening = any(task.live and not (task.unread or task.paused) for task in self.admitted)
        intake = INTAKE * self.costs.speaking.seconds(len(rows)) if listening else math.inf
        needed = self.costs.reading.seconds(1) if slack.due else -math.inf
        live = [task for task in long if task.live]
        short_was_passed = bool(short) and short[0].served_at <= self._long_read_at
        if _waited(long, self._long_read_at, now) > (STARVED if live else slack.patience) and not short_was_passed:
            return long, min(intake, slack.turn)
        if short:
            if slack.most >= needed:
                return short, slack.most
            overdue = any(now - task.added_at > slack.patience for task in short)
            return short if overdue else [], min(intake, LONGEST_STEP)
        if live and slack.most >= needed:
            files_starve = now - long[0].served_at > STARVED_AT_WORST
            return long if files_starve else live, min(intake, slack.turn, slack.most)
        return long if slack.spare >= needed else [], min(intake, slack.spare)


def _waited(tasks: list[Task], last_turn: float, now: float) -> float:
    """As a class: were each owed turns of its own, many would leave no time for anybody else."""
    return now - max(last_turn, tasks[0].served_at) if tasks else 0.0


def _gap(places: int, holders: list[Task], free_from: int, end: int) -> int | None:
    """The first free stretch that is long enough. It is worked out from its holders, so none can leak."""
    for start, length in sorted((task.start or 0, task.places) for task in holders):
        if start - free_from >= places:
            break
        free_from = max(free_from, start + length)
    return free_from if free_from + places <= end else None
