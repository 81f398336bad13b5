"""The VibeVoice engine. Each step admits what fits, asks the scheduler what to run, runs it and records the result.

On a GPU a frame is recorded in the step after the one that started it. So while the device works, the host sends the
last frame, takes commands, plans the next step and draws its noise.
"""

import io
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import torch

from workerpool.engine.families.family import Family
from workerpool.engine.program import Download
from workerpool.engine.runtime.device import wait_for
from workerpool.engine.runtime.trial import Trial
from workerpool.engine.scheduling import admission
from workerpool.engine.scheduling.scheduler import Decode, Prefill, Scheduler, note_audio, restart_deadline
from workerpool.engine.sequence import POSITIVE, Sequence, State
from workerpool.engine.slots import SavedSlot
from workerpool.messages import (
    Admitted,
    Append,
    Audio,
    Event,
    Failed,
    Finished,
    Hold,
    Job,
    Prefilled,
    Ready,
    Refused,
    Stats,
)
from workerpool.units import FRAME_SECONDS

log = logging.getLogger("workerpool")

OUT_OF_MEMORY = "The worker ran out of memory. Lower --batch_per_worker or --memory_per_worker."


class Running(NamedTuple):
    """A decode step that has been started and not recorded."""

    plan: Decode
    parts: list[tuple[list[Sequence], Download]]  # Several if no one graph holds them all, or if memory ran out.
    began: float


class StepTime(NamedTuple):
    rows: int
    seconds: float


class VibeVoiceEngine:
    def __init__(
        self, ready: Ready, family: Family[Any], scheduler: Scheduler, trial: Trial, *, prefill_only: bool
    ) -> None:
        self.ready = msgspec.structs.replace(ready, pace=scheduler.pace)
        self.family, self.scheduler, self._trial, self._prefill_only = family, scheduler, trial, prefill_only
        self.cache, self.slots = family.cache, family.slots
        self.sequences: dict[int, Sequence] = {}  # The oldest first.
        self._saved_slots: dict[Sequence, SavedSlot] = {}
        self._events: list[Event] = []
        self._running: Running | None = None
        self._stats_are_stale = False
        self._unobserved: list[StepTime] = []  # The decode steps since the codec last ran.

    @property
    def busy(self) -> bool:
        return bool(self._running) or self._stats_are_stale or not all(each.is_idle for each in self.sequences.values())

    def add(self, job: Job) -> None:
        sequence, now = self.family.sequence(msgspec.structs.replace(job, kv=None)), time.monotonic()
        self.sequences[job.id], sequence.served_at = sequence, now
        if job.buffered_seconds:
            sequence.underrun_at = now + job.buffered_seconds
        if job.kv:
            sequence.saved_kv, sequence.lengths = io.BytesIO(job.kv), list(sequence.prompt_lengths)
        if not (limits := sequence.limits).hold(needed := sequence.lengths_after(job.required_frames)):
            reason = f"A turn may need {needed[POSITIVE]:,} positions; the context has {limits.context:,}. Split it."
            if needed[POSITIVE] <= limits.context:
                reason = "A turn may need more memory than the worker has. Split it, or raise --memory_per_worker."
            self._end(sequence, Failed(job.id, reason, callers_fault=True))

    def append(self, more: Append) -> None:
        if sequence := self.sequences.get(more.id):
            sequence.append(more.text, more.final)
            sequence.max_frames = more.max_frames

    def cancel(self, job_id: int) -> None:
        if sequence := self.sequences.get(job_id):
            self._release(sequence)

    def pause(self, job_id: int, paused: bool) -> None:
        if sequence := self.sequences.get(job_id):
            sequence.paused, sequence.served_at = paused, time.monotonic()  # A pause does not count as waiting.

    def hold(self, change: Hold) -> None:
        if sequence := self.sequences.get(change.id):
            listener, buffered = change.listener, change.buffered_seconds
            sequence.job = msgspec.structs.replace(sequence.job, listener=listener, buffered_seconds=buffered)
            if listener:
                restart_deadline(sequence, buffered, time.monotonic())

    def measure(self) -> list[Event]:
        if self.sequences or self._running:
            return []
        self._trial.correct(self.scheduler)
        return [self._stats(0, 0)]

    def step(self) -> list[Event]:
        began = time.monotonic()
        plan = self._plan(began) if self._running else None  # Plan while the device is still busy.
        # Admission may swap a sequence out, so it cannot run beside a frame. Nothing else need delay the next one.
        starts_at_once = isinstance(plan, Decode) and not any(map(_needs_admission, self.sequences.values()))
        done = self._wait()
        if plan and starts_at_once and isinstance(plan := self._still_possible(plan), Decode):
            self._start(plan)
            return self._report(self._record(done), began)
        decoded = self._record(done)
        self._admit(began)
        plan = plan and self._still_possible(plan)
        # The front learns of an admission before the work begins, so that queue time and prefill time stay apart.
        if not plan and not any(isinstance(event, Admitted) for event in self._events):
            plan = self._plan(time.monotonic())
        match plan:
            case Prefill():
                self._prefill_what_fits(plan)
            case Decode():
                self._start(plan)
                decoded = decoded if self.family.is_async else self._record(self._wait())
        return self._report(decoded, began)

    def _plan(self, now: float) -> Prefill | Decode | None:
        return self.scheduler.plan(list(self.sequences.values()), now)

    def _admit(self, now: float) -> None:
        admission.admit(list(self.sequences.values()), self.cache, now)
        for sequence in list(self.sequences.values()):
            if sequence.job.refusable and sequence.state is State.WAITING and not sequence.reported_admitted:
                self._end(sequence, Refused(sequence.job.id))
        self._report_progress()

    def _report(self, decoded: StepTime | None, began: float) -> list[Event]:
        assert self.sequences or self.cache.available == self.cache.blocks, "a block has leaked"
        rows, seconds = decoded or StepTime(0, time.monotonic() - began)
        events, self._events = [*self._events, self._stats(rows, seconds)], []
        return events

    def _still_possible(self, plan: Prefill | Decode) -> Prefill | Decode | None:
        """A plan that was made during the last frame, less the sequences whose state has changed since."""
        state = State.PREFILL if isinstance(plan, Prefill) else State.DECODE
        left = [each for each in plan.sequences if self._has(each) and each.state is state]
        return plan._replace(sequences=left) if left else None

    def _has(self, sequence: Sequence) -> bool:
        """False once it has ended or been cancelled."""
        return self.sequences.get(sequence.job.id) is sequence

    def _prefill_what_fits(self, plan: Prefill) -> None:
        """When memory runs out, try half as many tokens."""
        sequences, tokens = plan
        while not _fits_in_memory(self._prefill, sequences, tokens):
            if not (tokens := tokens // 2):
                self._fail(sequences[0], OUT_OF_MEMORY)
                break
        self._report_progress()

    def _prefill(self, batch: list[Sequence], tokens: int) -> None:
        began = time.monotonic()
        served, work = self.family.prefill(batch, tokens)
        now = wait_for(self.cache.kv.device)
        self.scheduler.prefill.observe(max(work, 1), now - began)
        for sequence in served:
            sequence.served_at = now

    def _start(self, plan: Decode) -> None:
        if batch := admission.grow(plan.sequences, list(self.sequences.values()), self.cache):
            self._give_slots(batch)
            running = self._running = Running(plan, [], time.monotonic())
            for part in self.family.parts(batch):
                self._in_halves_if_needed(
                    lambda rows: running.parts.append((rows, self.family.start_frame(rows))), part
                )
            for sequence in batch:
                sequence.served_at = running.began
                sequence.draw_ahead()

    def _give_slots(self, batch: list[Sequence]) -> None:
        """A sequence gets its slot just before a frame. The front pauses any jobs that there are no slots for."""
        for sequence in [each for each in batch if each.slot < 0]:
            if not self.slots.free:
                other = next(each for each in self.sequences.values() if each.paused and each.slot >= 0)
                self._saved_slots[other], other.slot = self.slots.save(other.slot), -1
            saved = self._saved_slots.pop(sequence, None)
            sequence.slot = self.slots.restore(saved) if saved else self.slots.take(self.family.first_input(sequence))

    def _wait(self) -> Running | None:
        """Wait for the frame that is running, if any, and give its sequences their results."""
        done, self._running = self._running, None
        for part, download in done.parts if done else ():
            for sequence, row in zip(part, download.wait(), strict=False):
                if self._has(sequence):
                    self.family.follow(sequence, row)
        return done

    def _record(self, done: Running | None) -> StepTime | None:
        """Send a finished frame's audio, and learn from its time."""
        if not done:
            return None
        plan, parts, began = done
        if not (batch := [sequence for part, _ in parts for sequence in part]):
            return None
        most, first = (min(n, self.family.most_pending(len(batch))) for n in (plan.most_pending, plan.first_pending))
        sent = self._send_if_due(batch, most, first)
        now = self._running.began if self._running else time.monotonic()
        for sequence in batch:
            sequence.served_at = now
        self._unobserved.append(StepTime(len(batch), (now - began) / self.scheduler.slowdown(batch)))
        if sent or most <= 1:  # One run of the codec serves several steps, so learn from their mean.
            rows, seconds = (sum(each) / len(each) for each in zip(*self._unobserved, strict=True))
            self.scheduler.decode.observe(rows, seconds)
            self._unobserved.clear()
        self._report_progress()
        return StepTime(len(batch), now - began)

    def _send_if_due(self, batch: list[Sequence], most_pending: float, first_pending: float) -> bool:
        """If one sequence's frames are due, send everybody's: the codec reads its weights once for any number."""
        ready = [each for each in batch if each.pending and self._has(each)]
        ready = [each for each in ready if each.frames >= first_pending or each.state is not State.DECODE]
        if not any(_must_send(each, most_pending) for each in ready):
            return False
        # The rows of one run of the codec must have the same number of frames.
        for group in [[e for e in ready if len(e.pending) == count] for count in {len(e.pending) for e in ready}]:
            self._in_halves_if_needed(self._send_audio, group)
        return True

    def _send_audio(self, batch: list[Sequence]) -> None:
        for sequence, pcm in zip(batch, self.family.audio(batch), strict=True):
            if pcm is None:
                self._fail(sequence, "The model's output is not a number. Try another voice, or --dtype float32.")
            else:
                note_audio(sequence, len(sequence.pending) * FRAME_SECONDS, time.monotonic())
                self._events.append(Audio(sequence.job.id, pcm))
                sequence.pending.clear()

    def _report_progress(self) -> None:
        for job_id, sequence in list(self.sequences.items()):
            if sequence.blocks and not sequence.reported_admitted:
                sequence.reported_admitted = True
                self._events.append(Admitted(job_id))
            if sequence.blocks and not sequence.reported_prefilled and not sequence.prefill_left:
                sequence.reported_prefilled = True
                tokens = sequence.prefix_lengths[POSITIVE] + len(sequence.tokens)
                if self._prefill_only:
                    self.cache.dump(sequence.blocks, sequence.prompt_lengths, kv := io.BytesIO())
                    self._end(sequence, Prefilled(job_id, tokens, kv.getvalue()))
                    continue
                self._events.append(Prefilled(job_id, tokens))
            if ending := sequence.ending:
                self._end(sequence, Finished(job_id, "early" if sequence.ended_early else ending, sequence.segments()))

    def _in_halves_if_needed(self, work: Callable[[list[Sequence]], None], batch: list[Sequence]) -> None:
        """When memory runs out, try each half, so that only a sequence that cannot run alone fails."""
        if _fits_in_memory(work, batch):
            return None
        if len(batch) == 1:
            return self._fail(batch[0], OUT_OF_MEMORY)
        self._in_halves_if_needed(work, batch[: len(batch) // 2])
        return self._in_halves_if_needed(work, batch[len(batch) // 2 :])

    def _stats(self, rows: int, seconds: float) -> Stats:
        cache, self._stats_are_stale = self.cache, False
        used, total = (cache.blocks - cache.available) * cache.block_size, cache.blocks * cache.block_size
        stats = Stats(rows, seconds, used, total, cache.hits, cache.misses, self.scheduler.pace)
        cache.hits = cache.misses = 0
        return stats

    def _fail(self, sequence: Sequence, reason: str) -> None:
        self._end(sequence, Failed(sequence.job.id, reason))

    def _end(self, sequence: Sequence, event: Event) -> None:
        self._events.append(event)
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        del self.sequences[sequence.job.id]
        self._saved_slots.pop(sequence, None)
        if sequence.slot >= 0:
            self.slots.release(sequence.slot)
        if sequence.blocks:
            self.cache.free(sequence.blocks)
        if sequence.saved_kv:
            sequence.saved_kv.close()
        self._stats_are_stale = True


def _fits_in_memory(work: Callable[..., None], *arguments: object) -> bool:
    try:
        work(*arguments)
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        log.warning(OUT_OF_MEMORY)
        return False
    return True


def _needs_admission(sequence: Sequence) -> bool:
    """It waits for blocks, or has nothing in them yet."""
    return not sequence.paused and not (sequence.blocks and any(sequence.lengths))


def _must_send(sequence: Sequence, most: float) -> bool:
    """Its pending frames are at the scheduler's limit, over a third of all so far, or the last it can make."""
    count = len(sequence.pending)
    return count >= most or 3 * count > sequence.frames or sequence.state is not State.DECODE
