"""What the next step does. The earliest deadline goes first.

A listener's deadline is when its buffer runs out, and a new listener's is now. Batch work's is a while after it last
ran. The worker holds only the listeners whose frames it can make in time, and treats the rest as batch work.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.sequence import Sequence, State
from workerpool.units import FRAME_SECONDS

SAFETY = 0.5  # A step is planned to take this much of the time before a deadline, since its cost is an estimate.
MOST_LOAD = 0.95  # Of real time: what listeners' frames may take when another listener is taken on.
LONGEST_STEP = 2.0  # Seconds. Arrivals and cancellations wait for the step that is running.
BUFFER_STEPS, LEAST_BUFFER = 20, 0.5  # Listeners keep this many lone steps buffered, and at least this many seconds.
HEAD_SHARE = 0.3  # Of a frame's time, in both families: what grows with the diffusion steps.
SETTLED = 1.0  # Seconds after which a held listener cannot lose its place to another stream's next job.
PATIENCE = 10.0  # Seconds past its deadline at which work runs even if a listener might underrun.
LISTENER_MEMORY = 60.0  # For this many seconds after a listener, steps stay short for the next one.
UNNOTICED_STEP = 0.015  # Seconds. No listener gains from a shorter step, and on a GPU it would shrink the batch.
LEAST_PENDING = 2  # Frames decoded at once, whatever the deadline: a player's own buffer covers the wait for one.
CROWDED_LOAD, CROWDED_FRAMES = 0.7, 4  # Past that load buffers hardly grow, so a listener starts with this many frames.
SENTENCE, MOST_TOKENS = 32, 1024  # A typical prompt, and a bound on one pass's activations.


class Prefill(NamedTuple):
    sequences: list[Sequence]
    tokens: int


class Decode(NamedTuple):
    sequences: list[Sequence]
    most_pending: float  # Frames that may be held back before some listener needs them.
    first_pending: int  # Frames in a sequence's first audio.


class Scheduler:
    def __init__(self, batch: int, steps: int, prefill: Cost, decode: Cost) -> None:
        """The costs are for tokens, and for rows that take `steps` diffusion steps."""
        self.batch, self._steps, self.prefill, self.decode = batch, steps, prefill, decode
        self._held: dict[Sequence, float] = {}  # Since when.
        # Batch work ages as a group, or a long queue would take every step.
        self._batch_ran_at = dict.fromkeys((State.PREFILL, State.DECODE), -math.inf)
        self._listener_seen_at = -math.inf

    def plan(self, sequences: list[Sequence], now: float) -> Prefill | Decode | None:
        states = {each: state for each in sequences if (state := each.state) in self._batch_ran_at}
        if not states:
            return None
        # A listener who has long been unable to run, for want of text, blocks or a reader, gives up its place.
        self._hold([e for e in sequences if e.job.listener and (e in states or now - e.served_at < LONGEST_STEP)], now)
        held, longest = self._held, self._longest_step(now)
        # Batch work is due this long after it last ran, so this is also the buffer that listeners keep.
        delay = min(max(LEAST_BUFFER, BUFFER_STEPS * self.decode.seconds(1)), LONGEST_STEP)

        def deadline(sequence: Sequence) -> float:
            if sequence not in held:
                return max(sequence.served_at, self._batch_ran_at[states[sequence]]) + delay
            return sequence.served_at if sequence.underrun_at is None else sequence.underrun_at

        ordered = sorted(states, key=lambda each: (deadline(each), each.served_at))
        overdue = {each for each in ordered if now - deadline(each) > PATIENCE}
        listeners = [each for each in ordered if each in held and states[each] is State.DECODE]
        due = [each for each in listeners if deadline(each) < now + delay]
        buffered, slowdown = deadline(listeners[0]) - now if listeners else math.inf, self.slowdown(listeners)
        spare = SAFETY * (buffered - slowdown * self.decode.seconds(len(due)))  # For all but the frames that are due.
        # A row with more diffusion steps slows its whole batch, so it joins only if there is time for that.
        slowest = slowdown + max(spare, 0) / self.decode.seconds(len(due) + 1)
        is_due = set(due)
        others = [each for each in ordered if states[each] is State.DECODE and each not in is_due]
        others = [each for each in others if each in overdue or self._slowdown(each.job.steps) <= slowest]

        def decode(rows: list[Sequence]) -> Decode:
            self._note_run(State.DECODE, rows := rows[: self.batch], now)
            steps_buffered = buffered / self.slowdown(rows) / self.decode.seconds(len(rows))
            crowded = len(held) > 1 and self._load(list(held)) > CROWDED_LOAD
            return Decode(rows, max(LEAST_PENDING, steps_buffered - 1), CROWDED_FRAMES if crowded else 1)

        # Try the most urgent sequence. If it must wait for the buffers to grow, only a listener may pass it.
        for first in ordered[:1] + [each for each in ordered if each in held][:1]:
            if states[first] is State.PREFILL:
                useful = min(first.prefill_left, SENTENCE)  # Each pass reads all the weights, so less is a waste.
                if first in overdue or self.prefill.seconds(useful) <= spare:
                    prompts = [e for e in ordered if states[e] is State.PREFILL and (e in held) == (first in held)]
                    self._note_run(State.PREFILL, prompts, now)
                    return Prefill(prompts, min(MOST_TOKENS, max(useful, self.prefill.size(min(spare, longest)))))
            elif first in others and (first in overdue or self.decode.each <= spare):
                seconds = min(longest, slowdown * self.decode.seconds(len(due)) + spare)
                serves_listeners = held or longest < LONGEST_STEP
                rows = self.decode.size(seconds / self.slowdown(due + others)) if serves_listeners else self.batch
                return decode(due[: self.batch - 1] + others[: max(1, rows - len(due))])
        return decode((due + others)[: max(len(due), self.decode.size(0))] if due else listeners)

    def slowdown(self, rows: Iterable[Sequence]) -> float:
        """How many times longer than `decode` says a step of these rows takes."""
        return self._slowdown(max((each.job.steps for each in rows), default=self._steps))

    def _slowdown(self, steps: int) -> float:
        return 1 + HEAD_SHARE * (steps / self._steps - 1)

    def _hold(self, listeners: list[Sequence], now: float) -> None:
        """Hold as many as get their frames in time, those who are held or go on from an earlier job first."""
        before, self._held = self._held, {}
        begun = [each for each in listeners if each in before or each.job.buffered_seconds]
        # If one of these must be dropped, it is the one nearest to an underrun.
        begun.sort(key=lambda each: (now - before.get(each, now) < SETTLED, -(each.underrun_at or now)))
        speed, steps = 0.0, 0  # The most among those held.
        for rank, listener in enumerate(dict.fromkeys(begun + listeners)):
            with_it = max(speed, listener.job.speed), max(steps, listener.job.steps)
            if self._load_of(len(self._held) + 1, *with_it) <= (1 if rank < len(begun) else MOST_LOAD):
                speed, steps = with_it
                self._held[listener], self._listener_seen_at = before.get(listener, now), now

    def _load(self, listeners: list[Sequence], more: int = 0) -> float:
        """The part of real time that they take, with so many more."""
        speed = max((each.job.speed for each in listeners), default=1)
        steps = max((each.job.steps for each in listeners), default=self._steps)
        return self._load_of(len(listeners) + more, speed, steps)

    def _load_of(self, rows: int, speed: float, steps: int) -> float:
        """More than a batch of listeners take turns."""
        turns = math.ceil(rows / self.batch)
        return speed * self._slowdown(steps) * turns * self.decode.seconds(rows / turns) / FRAME_SECONDS

    def _longest_step(self, now: float) -> float:
        """While another listener may come, a step is shorter than that listener's own first audio takes."""
        if self._load(list(self._held), more=1) > MOST_LOAD or now - self._listener_seen_at >= LISTENER_MEMORY:
            return LONGEST_STEP
        return min(LONGEST_STEP, max(UNNOTICED_STEP, 0.7 * (self.prefill.seconds(SENTENCE) + self.decode.seconds(1))))

    def _note_run(self, state: State, sequences: list[Sequence], now: float) -> None:
        if not all(each in self._held for each in sequences):
            self._batch_ran_at[state] = now


def note_audio(sequence: Sequence, seconds: float, now: float) -> None:
    """Its listener plays this audio as soon as what it has already runs out."""
    sequence.underrun_at = max(now, sequence.underrun_at or now) + seconds / sequence.job.speed
