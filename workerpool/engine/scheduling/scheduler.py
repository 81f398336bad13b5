"""What the next step does. The earliest deadline goes first.

A listener's deadline is when its buffer runs out, and a new listener's is now. Batch work's is a while after it last
ran. The worker holds only the listeners whose frames it can make in time, and treats the rest as batch work.
"""

import math
from dataclasses import dataclass

from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.sequence import Sequence, State
from workerpool.units import FRAME_SECONDS

SAFETY = 0.5  # A step is planned to take this much of the time before a deadline, since its cost is an estimate.
MOST_LOAD = 0.95  # Of real time: what listeners' frames may take when another listener is taken on.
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
        self._held: set[Sequence] = set()
        # Batch work ages as a group, or a long queue would take every step.
        self._batch_ran_at = dict.fromkeys((State.PREFILL, State.DECODE), -math.inf)
        self._listener_seen_at = -math.inf

    def plan(self, sequences: list[Sequence], now: float) -> Prefill | Decode | None:
        states = {each: state for each in sequences if (state := each.state) in self._batch_ran_at}
        if not states:
            return None
        longest, held = self._choose_listeners(sequences, now), self._held
        # Batch work is due this long after it last ran, so this is also the buffer that listeners keep.
        delay = min(max(0.5, 20 * self.decode.seconds(1)), LONGEST_STEP)

        def deadline(sequence: Sequence) -> float:
            if sequence not in held:
                return max(sequence.served_at, self._batch_ran_at[states[sequence]]) + delay
            return sequence.served_at if sequence.underrun_at is None else sequence.underrun_at

        ordered = sorted(states, key=lambda each: (deadline(each), each.served_at))
        decoding = [each for each in ordered if states[each] is State.DECODE]
        playing = [each for each in decoding if each in held]
        due = [each for each in playing if deadline(each) < now + delay]
        others = [each for each in decoding if each not in due]
        buffered = deadline(playing[0]) - now if playing else math.inf
        spare = SAFETY * (buffered - self.decode.seconds(len(due)))  # For anything but the frames that are due.

        def decode(rows: list[Sequence]) -> Decode:
            self._note_run(State.DECODE, rows := rows[: self.batch], now)
            return Decode(rows, SAFETY * (buffered / self.decode.seconds(len(rows)) - 1))

        # Work that does not fit in the spare time waits for the buffers to grow, and only listeners may pass it.
        for first in ordered[:1] + [each for each in ordered if each in held][:1]:
            overdue = now - deadline(first) > PATIENCE
            if states[first] is State.PREFILL:
                useful = min(first.prefill_left, SENTENCE)  # Each pass reads all the weights, so less is a waste.
                if overdue or self.prefill.seconds(useful) <= spare:
                    prompts = [e for e in ordered if states[e] is State.PREFILL and (e in held) == (first in held)]
                    self._note_run(State.PREFILL, prompts, now)
                    return Prefill(prompts, min(MOST_TOKENS, max(useful, self.prefill.size(min(spare, longest)))))
            elif first not in due and (overdue or self.decode.each <= spare):
                rows = self.decode.size(min(longest, self.decode.seconds(len(due)) + spare))
                rows = rows if held or longest < LONGEST_STEP else self.batch
                return decode(due[: self.batch - 1] + others[: max(1, rows - len(due))])
        return decode((due + others)[: max(len(due), self.decode.size(0))] if due else playing)

    def _choose_listeners(self, sequences: list[Sequence], now: float) -> float:
        """Hold as many as get their frames in time, those who are playing first. Returns the longest step to plan."""
        playing = {each for each in sequences if each in self._held or each.job.buffered_seconds}
        listeners = [each for each in sequences if each.job.listener and not each.paused]
        self._held, speed = set(), 0.0

        def load(speed: float) -> float:
            """With one more listener. More than a batch of them take turns."""
            steps = len(self._held) // self.batch + 1
            return speed * steps * self.decode.seconds((len(self._held) + 1) / steps) / FRAME_SECONDS

        # If one who is playing must be dropped, it is the one nearest to an underrun.
        for listener in sorted(listeners, key=lambda each: -(each.underrun_at or now) if each in playing else 0):
            if load(max(speed, listener.job.speed)) <= (1 if listener in playing else MOST_LOAD):
                self._held.add(listener)
                speed, self._listener_seen_at = max(speed, listener.job.speed), now
        if load(max(speed, 1)) > MOST_LOAD or now - self._listener_seen_at >= LISTENER_MEMORY:
            return LONGEST_STEP
        # A listener who arrives during a step then waits less than its own first audio takes.
        return min(LONGEST_STEP, 0.7 * (self.prefill.seconds(SENTENCE) + self.decode.seconds(1)))

    def _note_run(self, state: State, sequences: list[Sequence], now: float) -> None:
        if not self._held.issuperset(sequences):
            self._batch_ran_at[state] = now


def note_audio(sequence: Sequence, seconds: float, now: float) -> None:
    """Its listener plays this audio as soon as what it has already runs out."""
    sequence.underrun_at = max(now, sequence.underrun_at or now) + seconds / sequence.job.speed
