"""Who gets memory, and what the next step does. Plain Python: no tensors, and the caller passes the time."""

import itertools
import math
from dataclasses import dataclass

from workerpool.messages import FRAME_SECONDS

LEAD = 0.5  # A stream with fewer seconds than this in hand is about to run dry.
STARVED = 2.0  # Nothing goes unserved for much longer.
LONGEST_READ = 2.0  # Seconds; cancellations and arrivals wait for the step in hand.
MOST_UNITS = 1024  # Bounds a read's activations.
SHORT_PROMPT = 128  # Units; a sentence or a paragraph in a known voice.
TYPICAL_PROMPT = 32
LIVE_MEMORY = 60.0  # For this many seconds after a live stream, steps stay short for the next one.
NEARLY_FREE = 1.2  # A step may always grow to this many times its least cost.
LIVE_PLACES_A_ROW = 4096
SHARE = 0.7  # Of a time limit that a step is planned to use, since its cost is an estimate.


@dataclass
class Cost:
    """Seconds that a step takes for its size: a line that is measured at start-up, and then follows the machine."""

    fixed: float
    each: float

    def seconds(self, size: int) -> float:
        return self.fixed + self.each * size if size else 0.0

    def size(self, seconds: float) -> int:
        """What fits in that time, or else in little more than the smallest step takes anyway."""
        return math.floor((max(seconds, NEARLY_FREE * self.seconds(1)) - self.fixed) / self.each)

    def observe(self, size: int, seconds: float) -> None:
        """Each term takes the blame for an error in proportion to its part in the estimate."""
        estimate = self.seconds(size)
        error, share = min(max(seconds / estimate, 0.25), 4), self.fixed / estimate
        self.fixed *= error ** (0.4 * share)
        self.each *= error ** (0.4 * (1 - share))


@dataclass(eq=False)
class Task:
    """One generation."""

    id: int
    live: bool
    places: int  # Of KV: the prompt, and both branches at the length cap, so it never runs out.
    unread: int  # Units still to take in: prompt tokens, and voice frames to encode.
    served_at: float
    speed: float = 1.0
    paused: bool = False
    dry_at: float | None = None  # When its listener runs out of audio; None before there is any.
    start: int | None = None  # Of its places, once admitted.
    hurried: bool = False
    ticket: int = 0


@dataclass(frozen=True)
class Read:
    """Take in up to `units` of these prompts, in this order."""

    tasks: list[Task]
    units: int


@dataclass(frozen=True)
class Speak:
    tasks: list[Task]


class Scheduler:
    def __init__(self, batch: int, places: int, speaking: Cost, reading: Cost) -> None:
        self.batch, self.places, self.speaking, self.reading = batch, places, speaking, reading
        # The places above these are kept for short live streams, so that they never wait for an audiobook to end.
        self.common_places = places - min(places // 8, LIVE_PLACES_A_ROW * batch)
        self.waiting: list[Task] = []
        self.admitted: list[Task] = []
        self._tickets = itertools.count()
        self._live_at = -math.inf
        self._just_read = False

    @property
    def places_used(self) -> int:
        return sum(task.places for task in self.admitted)

    def add(self, task: Task) -> None:
        task.ticket, task.hurried = next(self._tickets), task.live and task.unread <= SHORT_PROMPT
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
        active = [task for task in self.admitted if not task.paused]
        if any(task.live for task in active):
            self._live_at = now
        rows = self._rows([task for task in active if not task.unread], now)
        read = self._read([task for task in active if task.unread], rows, now)
        self._just_read = read is not None
        return read or (Speak(rows) if rows else None)

    def heard(self, task: Task, seconds: float, now: float) -> None:
        """Audio has left for the task's listener, who plays it as soon as the audio before it has ended."""
        task.dry_at = max(now, task.dry_at or now) + seconds / task.speed

    @property
    def _keeps_up(self) -> bool:
        """On a machine too slow for even one listener, small steps would cost throughput and save nobody."""
        return self.speaking.seconds(1) < FRAME_SECONDS

    def _rows(self, ready: list[Task], now: float) -> list[Task]:
        """Streams about to run dry; then as many others, in turn, as will not make anybody wait."""
        urgent = sorted((task for task in ready if _in_hand(task, now) < LEAD), key=_deadline)
        others = sorted((task for task in ready if _in_hand(task, now) >= LEAD), key=lambda task: task.served_at)
        size = self.batch
        if self._keeps_up:
            newborn = any(task.dry_at is None for task in urgent)
            seconds = 0 if newborn else min(self._longest_step(now), SHARE * _least_in_hand(ready, now))
            size = min(size, max(len(urgent), self.speaking.size(seconds)))
        rows = (urgent + others)[:size]
        if others and others[0] not in rows and now - others[0].served_at > STARVED:
            rows = [*rows[: self.batch - 1], others[0]]
        return rows

    def _read(self, unread: list[Task], rows: list[Task], now: float) -> Read | None:
        """Reading and speaking take turns, except that a live stream's short prompt does not wait for one."""
        if not unread:
            return None
        unread.sort(key=lambda task: task.served_at + (0 if task.hurried else STARVED))
        hurried = unread[0].hurried
        overdue = any(now - task.served_at > STARVED or _in_hand(task, now) < LEAD for task in rows)
        if rows and self._just_read and (overdue or not hurried):
            return None
        seconds = LONGEST_READ if hurried else self._longest_step(now)
        listeners = [task for task in self.admitted if task.live and not (task.unread or task.paused)]
        if listeners and not hurried:  # Their frames take at most twice as long.
            seconds = min(seconds, SHARE * self.speaking.seconds(len(rows)))
        if listeners and self._keeps_up:
            in_hand = SHARE * _least_in_hand(listeners, now)
            spare = in_hand - self.speaking.seconds(sum(_in_hand(task, now) < LEAD for task in listeners))
            if now - unread[0].served_at > STARVED:
                spare = max(spare, SHARE * self.speaking.seconds(len(rows)))
            elif spare < self.reading.seconds(1):
                return None
            seconds = min(seconds, spare)
        tasks = [task for task in unread if task.hurried] if hurried else unread
        return Read(tasks, min(MOST_UNITS, self.reading.size(seconds)))

    def _longest_step(self, now: float) -> float:
        """A stream that arrives waits for the step in hand, which should be shorter than its own first audio."""
        if self._keeps_up and now - self._live_at < LIVE_MEMORY:
            return SHARE * (self.reading.seconds(TYPICAL_PROMPT) + self.speaking.seconds(1))
        return LONGEST_READ


def _gap(places: int, holders: list[Task], free_from: int, end: int) -> int | None:
    """The first free stretch that is long enough. It is worked out from its holders, so none can leak."""
    for start, length in sorted((task.start or 0, task.places) for task in holders):
        if start - free_from >= places:
            break
        free_from = max(free_from, start + length)
    return free_from if free_from + places <= end else None


def _deadline(task: Task) -> float:
    return task.served_at if task.dry_at is None else task.dry_at


def _in_hand(task: Task, now: float) -> float:
    return _deadline(task) - now if task.live else math.inf


def _least_in_hand(tasks: list[Task], now: float) -> float:
    return min((_in_hand(task, now) for task in tasks if task.dry_at is not None), default=math.inf)
