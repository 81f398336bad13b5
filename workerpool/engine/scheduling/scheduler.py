"""What the next step does. The earliest deadline goes first.

A listener's deadline is when its buffer runs out, and a new listener's is now. Batch work's is a while after it last
ran. The front decides who is a listener, by this worker's pace. If the worker slows down, some become batch work.
"""

import bisect
import math
from collections.abc import Iterable
from typing import NamedTuple

from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.sequence import Sequence, State
from workerpool.messages import Pace

SAFETY = 0.5  # A step is planned to take this much of the time before a deadline, since its cost is an estimate.
LONGEST_STEP = 2.0  # Seconds. Arrivals and cancellations wait for the step that is running.
BUFFER_STEPS = 20  # A listener's buffer lasts as long as this many one-row steps.
LEAST_BUFFER = 0.5  # Seconds.
HEAD_SHARE = 0.3  # The diffusion head's share of a frame's time, in both families. It grows with the steps.
PATIENCE = 10.0  # Seconds past its deadline at which work runs even if a listener might underrun.
LISTENER_MEMORY = 60.0  # For this many seconds after a listener, steps stay short for the next one.
GAVE_WAY = 3.0  # Seconds. Batch work with a larger buffer is a stream that gave up its place, and will want it back.
UNNOTICED_STEP = 0.015  # Seconds. No listener gains from a shorter step, and on a GPU it would shrink the batch.
LEAST_PENDING = 2  # Frames decoded at once, whatever the deadline: a player's own buffer covers the wait for one.
CROWDED_LOAD = 0.7  # Of real time. Past this load, buffers hardly grow.
CROWDED_FRAMES = 4  # So there a listener's first audio has this many frames.
SENTENCE_TOKENS, SENTENCE_FRAMES = 32, 40  # A typical sentence, as a prompt and as speech.
MOST_TOKENS = 1024  # In one pass of prefill, to bound its activations.
EASED_LOAD = 0.9  # Of real time. When its listeners take more than all of it, a worker keeps those who fit in this.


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
        self._held: set[Sequence] = set()  # The listeners that it can keep up with.
        self._load = self._load_with_another = 0.0  # The part of real time that the held take, and with one more.
        # Batch work ages as a group, or a long queue would take every step.
        self._batch_ran_at = dict.fromkeys((State.PREFILL, State.DECODE), -math.inf)
        self._listener_seen_at = -math.inf

    @property
    def pace(self) -> Pace:
        """What the front is told. A row's cost includes one frame's share of a sentence's prefill."""
        fixed, each = self.decode.steady
        prefill = Cost(*self.prefill.steady).seconds(SENTENCE_TOKENS) / SENTENCE_FRAMES
        return Pace(fixed, each + prefill, HEAD_SHARE / self._steps, self._steps)

    def plan(self, sequences: list[Sequence], now: float) -> Prefill | Decode | None:
        if any(each.job.buffered_seconds > GAVE_WAY and not each.job.listener for each in sequences):
            self._listener_seen_at = now
        states = {each: state for each in sequences if (state := each.state) in self._batch_ran_at}
        if not states:
            return None
        self._choose_held([each for each in states if each.job.listener])
        held, longest = self._held, self._longest_step(now)
        # Batch work is due this long after it last ran, so this is also the buffer that listeners keep.
        delay = min(max(LEAST_BUFFER, BUFFER_STEPS * self.decode.seconds(1)), LONGEST_STEP)

        def deadline(sequence: Sequence) -> float:
            if sequence not in held:
                return max(sequence.served_at, self._batch_ran_at[states[sequence]]) + delay
            if sequence.underrun_at is None:
                return sequence.served_at
            # A listener's next sentence must be prefilled while it still has a buffer.
            return sequence.underrun_at - (delay if states[sequence] is State.PREFILL else 0)

        def turn(sequence: Sequence) -> tuple[float, float]:
            """A stream with no priority also takes turns with batch work, so a download gets ahead and gives way."""
            at_latest = sequence.served_at + delay if sequence in held and not sequence.job.live else math.inf
            return min(deadline(sequence), at_latest), sequence.served_at

        ordered = sorted(states, key=turn)
        overdue = {each for each in ordered if now - deadline(each) > PATIENCE}
        listeners = sorted((each for each in ordered if each in held and states[each] is State.DECODE), key=deadline)
        due = [each for each in listeners if deadline(each) < now + delay]
        buffered, slowdown = deadline(listeners[0]) - now if listeners else math.inf, self.slowdown(listeners)
        # The time that other work may take before the frames that are due would be late.
        spare = SAFETY * (buffered - slowdown * self.decode.seconds(len(due)))
        # A row with more diffusion steps slows its whole batch, so it joins only if there is time for that.
        slowest = slowdown + max(spare, 0) / self.decode.seconds(len(due) + 1)
        is_due = set(due)
        others = [each for each in ordered if states[each] is State.DECODE and each not in is_due]
        others = [each for each in others if each in overdue or self._slowdown(each.job.steps) <= slowest]

        def decode(rows: list[Sequence]) -> Decode:
            self._note_run(State.DECODE, rows := rows[: self.batch], now)
            steps_buffered = buffered / self.slowdown(rows) / self.decode.seconds(len(rows))
            if longest < LONGEST_STEP and not held.issuperset(rows):  # Decoding many frames at once is a long step too.
                steps_buffered = 0
            crowded = len(held) > 1 and self._load > CROWDED_LOAD
            return Decode(rows, max(LEAST_PENDING, steps_buffered - 1), CROWDED_FRAMES if crowded else 1)

        # Try the most urgent sequence. If it must wait for the buffers to grow, only a listener may pass it.
        for first in ordered[:1] + [each for each in ordered if each in held][:1]:
            if states[first] is State.PREFILL:
                # Each pass reads all the weights, so a shorter one is a waste.
                useful = min(first.prefill_left, SENTENCE_TOKENS)
                if first in overdue or self.prefill.seconds(useful) <= spare:
                    prompts = [e for e in ordered if states[e] is State.PREFILL and (e in held) == (first in held)]
                    self._note_run(State.PREFILL, prompts, now)
                    return Prefill(prompts, min(MOST_TOKENS, max(useful, self.prefill.size(min(spare, longest)))))
            elif first in others and (first in overdue or self.decode.each <= spare):
                seconds = min(longest, slowdown * self.decode.seconds(len(due)) + spare)
                serves_listeners = held or longest < LONGEST_STEP
                rows = self.decode.size(seconds / self.slowdown(due + others)) if serves_listeners else self.batch
                return decode(due[: self.batch - 1] + others[: max(1, rows - len(due))])
        # Only listeners can run. Other rows join those that are due if they add almost nothing to the step.
        return decode((due + others)[: max(len(due), self.decode.size(0))] if due else listeners)

    def slowdown(self, rows: Iterable[Sequence]) -> float:
        """How many times longer than `decode` says a step of these rows takes."""
        return self._slowdown(max((each.job.steps for each in rows), default=self._steps))

    def _slowdown(self, steps: int) -> float:
        return 1 + HEAD_SHARE * (steps / self._steps - 1)

    def _choose_held(self, listeners: list[Sequence]) -> None:
        """Keep every listener if the worker is fast enough. If not, prefer the live ones, and then the oldest."""
        pace = self.pace

        def load(rows: list[Sequence], more: int = 0) -> float:
            speed = max((each.job.speed for each in rows), default=1)
            return pace.load(len(rows) + more, self.batch, speed, max((each.job.steps for each in rows), default=None))

        if load(listeners) > 1:
            listeners.sort(key=lambda each: (not each.job.live, each.job.arrived))
            kept = bisect.bisect(range(len(listeners)), EASED_LOAD, key=lambda last: load(listeners[: last + 1]))
            listeners = listeners[:kept]
        self._held, self._load, self._load_with_another = set(listeners), load(listeners), load(listeners, more=1)

    def _longest_step(self, now: float) -> float:
        """While another listener may come, a step is shorter than that listener's own first audio takes."""
        if self._load_with_another > 1 or now - self._listener_seen_at >= LISTENER_MEMORY:
            return LONGEST_STEP
        first_audio = self.prefill.seconds(SENTENCE_TOKENS) + self.decode.seconds(1)
        return min(LONGEST_STEP, max(UNNOTICED_STEP, 0.7 * first_audio))

    def _note_run(self, state: State, sequences: list[Sequence], now: float) -> None:
        if not self._held.issuperset(sequences):
            self._batch_ran_at[state] = now
        if state is State.DECODE and not self._held.isdisjoint(sequences):
            self._listener_seen_at = now


def note_audio(sequence: Sequence, seconds: float, now: float) -> None:
    """Move its deadline on by this much audio, counted from now if its buffer has already run out."""
    sequence.underrun_at = max(now, sequence.underrun_at or now) + seconds / sequence.job.speed


def restart_deadline(sequence: Sequence, buffered_seconds: float, now: float) -> None:
    """It has become a listener's, so its deadline starts now, however long it has waited as batch work."""
    is_playing = buffered_seconds or sequence.underrun_at is not None
    sequence.served_at, sequence.underrun_at = now, now + buffered_seconds if is_playing else None
