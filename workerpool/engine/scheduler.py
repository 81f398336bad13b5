"""Who gets memory, and what the next step does. Plain Python: no tensors, and the caller passes the time."""

import itertools
import math
from dataclasses import dataclass

from workerpool.messages import FRAME_SECONDS

LOW = 0.5  # A listener with fewer seconds than this in hand is about to run dry.
RESERVE = 1.0  # Seconds of a listener's audio that work which can wait leaves alone.
STARVED = 2.0  # But such work gets a turn this often,
STARVED_AT_WORST = 10.0  # or this often while it might stall a listener who would otherwise be fine.
LONGEST_READ = 2.0  # Seconds; cancellations and arrivals wait for the step in hand.
MOST_TOKENS = 1024  # Bounds a read's activations.
SHORT_PROMPT = 128  # Units; a sentence or a paragraph in a known voice.
TYPICAL_PROMPT = 32
LIVE_MEMORY = 60.0  # For this many seconds after a live stream, steps stay short for the next one.
NEARLY_FREE = 1.2  # A step may always grow to this many times its least cost.
LIVE_PLACES_A_ROW = 4096
SHARE = 0.7  # Of a time limit that a step is planned to use, since its cost is an estimate.
INTAKE = 0.6  # Of a frame's time, what a long prompt or a new voice may add to it.


@dataclass
class Cost:
    """Seconds that a step takes for its size: a line that is measured at start-up, and then follows the machine."""

    fixed: float
    each: float

    def seconds(self, size: float) -> float:
        return self.fixed + self.each * size if size else 0.0

    def size(self, seconds: float) -> int:
        """What fits in that time, or else in little more than the smallest step takes anyway."""
        return math.floor((max(seconds, NEARLY_FREE * self.seconds(1)) - self.fixed) / self.each)

    def observe(self, size: float, seconds: float) -> None:
        """Each term takes the blame for an error in proportion to its part in the estimate."""
        estimate = self.seconds(size)
        error, share = min(max(seconds / estimate, 0.25), 4), self.fixed / estimate
        self.fixed *= error ** (0.4 * share)
        self.each *= error ** (0.4 * (1 - share))


@dataclass(frozen=True)
class Costs:
    speaking: Cost  # For each row.
    reading: Cost  # For each token near the start of a prompt.
    encoding: Cost  # For each frame of a voice.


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
    """Take in a piece of these prompts, in this order: up to so many tokens, or else frames of a voice."""

    tasks: list[Task]
    tokens: int
    frames: int


@dataclass(frozen=True)
class Speak:
    tasks: list[Task]


@dataclass(frozen=True)
class Slack:
    """What the listeners leave for other work, in seconds."""

    listeners: list[Task]  # The soonest to run dry first.
    due: int  # How many of them need a frame now.
    for_newcomers: float  # Up to the last moment for that frame.
    spare: float  # For work that can wait.
    turn: float  # What such work gets all the same,
    patience: float  # once it has waited this long.


class Scheduler:
    def __init__(self, batch: int, places: int, costs: Costs) -> None:
        self.batch, self.places, self.costs = batch, places, costs
        # The places above these are kept for short live streams, so that they never wait for an audiobook to end.
        self.common_places = places - min(places // 8, LIVE_PLACES_A_ROW * batch)
        self.waiting: list[Task] = []
        self.admitted: list[Task] = []
        self._tickets = itertools.count()
        self._live_at = self._spare_row_at = self._spare_read_at = -math.inf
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
        """Listeners and live streams' short prompts come first. All else can wait, and gets the time they spare."""
        active = [task for task in self.admitted if not task.paused]
        if any(task.live for task in active):
            self._live_at = now
        unread, ready = [task for task in active if task.unread], [task for task in active if not task.unread]
        listeners = sorted((task for task in ready if task.live), key=_deadline)
        slack = self._slack(
            listeners, any(task.hurried and (task.unread or task.dry_at is None) for task in active), now
        )
        rows = self._rows(ready, slack, now)
        read = self._read(unread, rows, slack, now)
        self._just_read = read is not None
        if read and not read.tasks[0].hurried:
            self._spare_read_at = now
        elif not read and not all(task.live for task in rows):
            self._spare_row_at = now
        return read or (Speak(rows) if rows else None)

    def heard(self, task: Task, seconds: float, now: float) -> None:
        """Audio has left for the task's listener, who plays it as soon as the audio before it has ended."""
        task.dry_at = max(now, task.dry_at or now) + seconds / task.speed

    @property
    def _keeps_up(self) -> bool:
        """On a machine too slow for even one listener, small steps would cost throughput and save nobody."""
        return self.costs.speaking.seconds(1) < FRAME_SECONDS

    def _slack(self, listeners: list[Task], newcomer: bool, now: float) -> Slack:
        if not self._keeps_up:
            return Slack(listeners, len(listeners), LONGEST_READ, LONGEST_READ, LONGEST_READ, STARVED)
        speaking, turn = self.costs.speaking, LONGEST_READ
        if now - self._live_at < LIVE_MEMORY:  # A stream that arrives waits for the step in hand.
            turn = SHARE * (self.costs.reading.seconds(TYPICAL_PROMPT) + speaking.seconds(1))
        in_hand = [_deadline(task) - now for task in listeners]
        least = min(in_hand, default=math.inf)
        playing = min([LONGEST_READ / SHARE, *(task.dry_at - now for task in listeners if task.dry_at is not None)])
        # One that sits out this step should still have a step to spare, or steps would shrink to nothing.
        hungry = sum(seconds < (LOW if newcomer else RESERVE + 2 * turn) for seconds in in_hand)
        # But a listener who has little is not kept waiting for those who could sit it out.
        desperate = sum(seconds < 2 * FRAME_SECONDS for seconds in in_hand)
        due = min(hungry, max(desperate, speaking.size(SHARE * playing)))
        delicate = least < LOW and speaking.seconds(len(listeners)) < FRAME_SECONDS / SHARE
        return Slack(
            listeners,
            due,
            for_newcomers=SHARE * playing - speaking.seconds(due),
            spare=0 if newcomer else min(turn, least - RESERVE),
            turn=turn,
            patience=STARVED_AT_WORST if delicate else STARVED,
        )

    def _rows(self, ready: list[Task], slack: Slack, now: float) -> list[Task]:
        """The listeners who are due, then as many others, in turn, as there is time for."""
        due, speaking = slack.listeners[: slack.due], self.costs.speaking
        others = slack.listeners[slack.due :] + [task for task in ready if not task.live]
        others.sort(key=lambda task: task.served_at)
        size = max(len(due), speaking.size(slack.spare)) if self._keeps_up else self.batch
        if others and now - max(self._spare_row_at, others[0].served_at) > slack.patience:
            due = due[: self.batch - 1]
            size = max(size, len(due) + speaking.size(slack.turn))
        return (due + others)[: min(size, self.batch)]

    def _read(self, unread: list[Task], rows: list[Task], slack: Slack, now: float) -> Read | None:
        """Reading and speaking take turns, except that short prompts follow each other while nobody is waiting."""
        unread.sort(key=lambda task: task.served_at)
        hurried, patient = [task for task in unread if task.hurried], [task for task in unread if not task.hurried]
        least = self.costs.reading.seconds(1)
        intake = INTAKE * self.costs.speaking.seconds(len(rows)) if slack.listeners else math.inf
        if patient and now - max(self._spare_read_at, patient[0].served_at) > slack.patience:
            tasks, seconds = patient, min(intake, slack.turn)
        elif hurried and slack.for_newcomers >= least:
            tasks, seconds = hurried, slack.for_newcomers
        elif hurried and now - hurried[0].served_at > STARVED:
            tasks, seconds = hurried, min(intake, LONGEST_READ)
        elif patient and not hurried and (slack.spare >= least or not slack.due):
            tasks, seconds = sorted(patient, key=lambda task: not task.live), min(intake, slack.spare)
        else:
            return None
        if self._just_read and rows and (tasks is not hurried or any(_is_waiting(task, now) for task in rows)):
            return None
        return Read(tasks, min(MOST_TOKENS, self.costs.reading.size(seconds)), self.costs.encoding.size(seconds))


def _gap(places: int, holders: list[Task], free_from: int, end: int) -> int | None:
    """The first free stretch that is long enough. It is worked out from its holders, so none can leak."""
    for start, length in sorted((task.start or 0, task.places) for task in holders):
        if start - free_from >= places:
            break
        free_from = max(free_from, start + length)
    return free_from if free_from + places <= end else None


def _deadline(task: Task) -> float:
    return task.served_at if task.dry_at is None else task.dry_at


def _is_waiting(task: Task, now: float) -> bool:
    return now - task.served_at > STARVED or (task.live and _deadline(task) - now < LOW)
