"""What the next step does. The earliest deadline goes first.

A listener's deadline is when its buffer runs out, and a new listener's is now. Batch work's is a while after it last
ran. The worker takes on only the listeners whom it can hold, and treats the rest as batch work.
"""

import math
from dataclasses import dataclass

from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.sequence import Sequence, State
from workerpool.units import FRAME_SECONDS

SAFETY = 0.5  # A step is planned to take this much of the time before a deadline, since its cost is an estimate.
LONGEST_STEP = 2.0  # Seconds. Arrivals and cancellations wait for the step that is running.
PATIENCE = 10.0  # Seconds past its deadline at which work runs even if a listener might underrun.
LISTENER_MEMORY = 60.0  # For this many seconds after a listener, steps stay short for the next one.
SENTENCE, MOST_TOKENS = 32, 1024  # A typical prompt, and a bound on one pass's activations.


@dataclass(frozen=True)
class Prefill:
    sequences: list[Sequence]
    tokens: int


@dataclass(frozen=True)
class Decode:
    sequences: list[Sequence]
    most_pending: float  # Frames that may be held back before some listener needs them.


class Scheduler:
    def __init__(self, batch: int, prefill: Cost, decode: Cost) -> None:
        self.batch, self.prefill, self.decode = batch, prefill, decode  # A cost is for tokens, or for rows.
        # Batch work ages as a group, or a long queue would take every step.
        self._batch_ran_at = dict.fromkeys((State.PREFILL, State.DECODE), -math.inf)
        self._listener_seen_at = -math.inf

    def plan(self, sequences: list[Sequence], now: float) -> Prefill | Decode | None:
        states = {each: state for each in sequences if (state := each.state) in self._batch_ran_at}
        if not states:
            return None
        held, can_hold_more = self._listeners_to_hold(list(states))
        self._listener_seen_at = now if held else self._listener_seen_at
        # Batch work is due this long after it last ran, so this is also the buffer that listeners keep.
        delay = min(max(0.5, 20 * self.decode.seconds(1)), LONGEST_STEP)

        def deadline(sequence: Sequence) -> float:
            if sequence not in held:
                return max(sequence.served_at, self._batch_ran_at[states[sequence]]) + delay
            return sequence.served_at if sequence.underrun_at is None else sequence.underrun_at

        ordered = sorted(states, key=lambda each: (deadline(each), each.served_at))
        first, decoding = ordered[0], [each for each in ordered if states[each] is State.DECODE]
        due = [each for each in decoding if each in held and deadline(each) < now + delay]
        slack = SAFETY * (min((deadline(each) for each in decoding if each in held), default=math.inf) - now)
        overdue = now - deadline(first) > PATIENCE
        longest = LONGEST_STEP
        if can_hold_more and now - self._listener_seen_at < LISTENER_MEMORY:
            longest = min(longest, 0.7 * (self.prefill.seconds(SENTENCE) + self.decode.seconds(1)))

        if states[first] is State.PREFILL:
            prompts = [e for e in ordered if states[e] is State.PREFILL and (e in held) == (first in held)]
            tokens = min(MOST_TOKENS, max(self.prefill.size(longest), 4 * SENTENCE if first in held else 0))
            # Wait until a useful piece fits, since each pass also costs one read of the weights.
            useful = min(first.prefill_left, tokens, SENTENCE)
            seconds = slack - self.decode.seconds(len(due))
            if overdue or self.prefill.seconds(useful) <= seconds:
                self._note_run(State.PREFILL, prompts, held, now)
                return Prefill(prompts, min(tokens, max(useful, self.prefill.size(min(seconds, LONGEST_STEP)))))

        # Others join the listeners who are due only if no listener's deadline comes before theirs.
        others = [each for each in decoding if each not in due]
        spare = min(slack, longest) if decoding[0] not in due else 0.0
        size = max(self.decode.size(spare), len(due)) if held or longest < LONGEST_STEP else self.batch
        if overdue and others:
            due, size = due[: self.batch - 1], max(size, len(due) + 1)
        rows = (due + others)[: min(size, self.batch)]
        self._note_run(State.DECODE, rows, held, now)
        return Decode(rows, slack / self.decode.seconds(len(rows)))

    def _listeners_to_hold(self, sequences: list[Sequence]) -> tuple[set[Sequence], bool]:
        """As many as get their frames in time, and whether one more would. Those who are playing come first."""
        listeners = sorted((each for each in sequences if each.job.listener), key=lambda e: not e.job.buffered_seconds)
        held: set[Sequence] = set()
        speed = 0.0

        def keeps_up(speed: float) -> bool:
            steps = len(held) // self.batch + 1  # More listeners than a batch take turns.
            return speed * steps * self.decode.seconds((len(held) + 1) / steps) <= FRAME_SECONDS

        for listener in listeners:
            if keeps_up(max(speed, listener.job.speed)):
                held.add(listener)
                speed = max(speed, listener.job.speed)
        return held, keeps_up(max(speed, 1))

    def _note_run(self, state: State, sequences: list[Sequence], held: set[Sequence], now: float) -> None:
        if not held.issuperset(sequences):
            self._batch_ran_at[state] = now


def note_audio(sequence: Sequence, seconds: float, now: float) -> None:
    """Its listener plays this audio as soon as what it has already runs out."""
    sequence.underrun_at = max(now, sequence.underrun_at or now) + seconds / sequence.job.speed
