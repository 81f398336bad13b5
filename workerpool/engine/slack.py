"""Which listeners need a frame now, and how much time they leave for other work."""

import math
from dataclasses import dataclass

from workerpool.engine.costs import Cost
from workerpool.engine.task import Task
from workerpool.units import FRAME_SECONDS

LOW = 0.5  # A listener with fewer seconds than this in hand is about to run dry.
RESERVE = 1.0  # Seconds of a listener's audio that work which can wait leaves alone.
STARVED = 2.0  # But such work gets a turn this often,
STARVED_AT_WORST = 10.0  # or this often while that might stall a listener who would otherwise be fine.
LONGEST_STEP = 2.0  # Seconds; cancellations and arrivals wait for the step in hand.
SHARE = 0.7  # Of a time limit that a step is planned to use, since its cost is an estimate.


@dataclass(frozen=True)
class Slack:
    """In seconds. The defaults are for a machine that can keep up with no listener, and so protects none."""

    due: list[Task]  # The listeners who need a frame now, the soonest to run dry first.
    most: float = LONGEST_STEP  # Up to the last moment for that frame.
    spare: float = LONGEST_STEP  # For work that can wait.
    turn: float = LONGEST_STEP  # What such work gets all the same,
    patience: float = STARVED  # once it has waited this long.


def find_slack(listeners: list[Task], speaking: Cost, turn: float, now: float, *, newcomer: bool) -> Slack:
    """`listeners` are in the order that they run dry. A `newcomer` is waiting for its first audio."""
    in_hand = [task.in_hand(now) for task in listeners]
    savable = [task for task in listeners if task.speed * speaking.seconds(1) < FRAME_SECONDS]
    least = min((task.in_hand(now) for task in savable), default=math.inf)
    playing = min([LONGEST_STEP, *(SHARE * task.in_hand(now) for task in savable if task.dry_at is not None)])

    # One that sits out this step should still have a turn to spare, or steps would shrink to nothing.
    hungry = sum(seconds < (LOW if newcomer else RESERVE + 2 * turn) for seconds in in_hand)
    # But a listener who has little is not kept waiting for those who could sit it out.
    desperate = sum(seconds < 2 * FRAME_SECONDS for seconds in in_hand)
    due = min(hungry, max(desperate, speaking.size(playing)))

    # On a busy GPU somebody has always just begun; while frames come at twice real time, even they gain quickly.
    harmless = min(playing, FRAME_SECONDS / 2) - speaking.seconds(max(due, 1))
    overloaded = SHARE * speaking.seconds(len(listeners)) > FRAME_SECONDS
    return Slack(
        listeners[:due],
        most=playing - speaking.seconds(due),
        spare=min(turn, harmless if newcomer else max(harmless, least - RESERVE)),
        turn=turn,
        patience=STARVED_AT_WORST if least < LOW and not overloaded else STARVED,
    )
