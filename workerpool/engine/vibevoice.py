"""The VibeVoice engine: each step asks the scheduler what to do, runs it, and records what came of it."""

import logging
import time
from collections.abc import Callable

import msgspec
import torch

from workerpool.engine import reading
from workerpool.engine.generations import Generation, Room, generations
from workerpool.engine.prefixes import PrefixCache
from workerpool.engine.run import Run, Speech
from workerpool.engine.scheduler import Read, Scheduler, Speak
from workerpool.engine.step import NOT_FINITE, Step
from workerpool.engine.task import Task
from workerpool.errors import InvalidRequest
from workerpool.messages import Admitted, Audio, Ending, Event, Failed, Finished, Job, Prefilled, Ready, Stats
from workerpool.model.tokenizer import Control, Tokenizer
from workerpool.units import FRAME_SAMPLES, SAMPLE_BYTES, SAMPLE_RATE

log = logging.getLogger("workerpool")


class VibeVoiceEngine:
    def __init__(
        self,
        ready: Ready,
        step: Step,
        scheduler: Scheduler,
        prefixes: PrefixCache,
        tokenizer: Tokenizer,
        room: Room,
        *,
        prefill_only: bool,
    ) -> None:
        self.ready, self.stepper, self.scheduler, self.prefixes = ready, step, scheduler, prefixes
        self.runs: dict[int, Run] = {}
        self.free_slots = list(range(step.scratch_slot))
        self._speeches: dict[Task, Speech] = {}  # Of the runs that are not between generations.
        self._tokenizer, self._room, self._prefill_only = tokenizer, room, prefill_only
        self._events: list[Event] = []
        self._freed = False  # Since the last step, so the next may admit somebody, and has new figures.

    @property
    def busy(self) -> bool:
        waiting = set(self.scheduler.waiting)
        return self._freed or any(not (run.task.paused or run.task in waiting) for run in self.runs.values())

    def add(self, job: Job) -> None:
        task = Task(job.id, job.live, places=0, unread=0, served_at=time.monotonic(), speed=job.speed)
        self.runs[job.id] = Run(job, self.free_slots.pop(), generations(job, self._tokenizer, self._room), task)

    def cancel(self, job_id: int) -> None:
        if run := self.runs.get(job_id):
            self._release(run)

    def pause(self, job_id: int, paused: bool) -> None:
        if run := self.runs.get(job_id):
            run.task.paused = paused

    def step(self) -> list[Event]:
        for run in list(self.runs.values()):
            if run.task not in self._speeches and not run.task.paused:
                self._between_generations(run)
        self._freed, rows, began = False, 0, time.monotonic()
        for task in self.scheduler.admit():
            self._admit(self._speeches[task])
        # News of an admission leaves before the work on it begins.
        if not any(isinstance(event, Admitted) for event in self._events):
            match self.scheduler.plan(began):
                case Read(tasks, seconds):
                    self._isolating(lambda speeches: self._read(speeches, seconds), tasks)
                case Speak(tasks):
                    self._isolating(self._speak, tasks)
                    rows = len(tasks)
        memory, cache = (self.scheduler.places_used, self.scheduler.places), (self.prefixes.hits, self.prefixes.misses)
        events, self._events = [*self._events, Stats(rows, time.monotonic() - began, *memory, *cache)], []
        self.prefixes.hits = self.prefixes.misses = 0
        return events

    def _between_generations(self, run: Run) -> None:
        """Queue the next generation, or send a second of the pause, or finish."""
        try:
            part = run.silence or next(run.parts, None)
        except InvalidRequest as error:
            self._end(run, Failed(run.job.id, error.message, callers_fault=True))
            return
        left = run.job.sample_limit - run.samples
        if part is None:
            self._finish(run, "stop")
        elif left < (FRAME_SAMPLES if isinstance(part, Generation) else 1):
            self._finish(run, run.job.ending_at_limit)
        elif isinstance(part, Generation):
            self._queue(run, part, left // FRAME_SAMPLES)
        elif not self._prefill_only:
            samples = min(part, left, SAMPLE_RATE)
            run.silence = part - samples
            self._announce(run)
            self._emit(run, bytes(samples * SAMPLE_BYTES))

    def _queue(self, run: Run, generation: Generation, frames_left: int) -> None:
        cap = generation.guard
        if run.job.max_samples is not None:
            cap = self._room.frames(generation.prompt_length, generation.turns)
        latent = self.stepper.model.config.acoustic.latent
        speech = Speech(run, generation, 0 if self._prefill_only else min(cap, frames_left), latent)
        if run.job.kv:
            speech.handed = reading.handed_over(speech, run.job.kv)
            run.job = msgspec.structs.replace(run.job, kv=None)
        if speech.handed is None:
            speech.prefix = self.prefixes.get(generation)
        run.task.places, run.task.unread = speech.places, speech.unread if speech.prefix else 0
        self._speeches[run.task] = speech
        self.scheduler.add(run.task)

    def _admit(self, speech: Speech) -> None:
        self._announce(speech.run)
        self.stepper.begin(speech.run.slot)
        if speech.handed is not None:
            reading.copy_in(self.stepper, speech, speech.handed)
            self._prompt_is_read(speech)

    def _announce(self, run: Run) -> None:
        if not run.admitted:
            run.admitted = True
            self._events.append(Admitted(run.job.id))

    def _read(self, speeches: list[Speech], seconds: float) -> None:
        for speech in reading.read(self.stepper, speeches, seconds, self.scheduler.costs):
            speech.run.task.served_at, speech.run.task.unread = time.monotonic(), speech.unread
            if not speech.unread:
                self._prompt_is_read(speech)

    def _prompt_is_read(self, speech: Speech) -> None:
        run, tokens = speech.run, speech.positive + 1
        if self._prefill_only:
            self._end(run, Prefilled(run.job.id, tokens, reading.hand_over(self.stepper, speech)))
        elif not run.prefilled:
            run.prefilled = True
            self._events.append(Prefilled(run.job.id, tokens))

    def _speak(self, speeches: list[Speech]) -> None:
        began = time.monotonic()
        controls, pcm = self.stepper.run([speech.row() for speech in speeches])
        now = time.monotonic()
        self.scheduler.costs.speaking.observe(len(speeches), now - began)
        for speech, control, samples in zip(speeches, controls, pcm, strict=True):
            speech.run.task.served_at = now
            if control == NOT_FINITE:
                self._fail(speech.run, "The model's output is not a number. Try another voice, or --dtype float32.")
            else:
                self._record(speech, Control(control), samples.tobytes())

    def _record(self, speech: Speech, control: Control, pcm: bytes) -> None:
        run = speech.run
        speech.follow(control)
        if control == Control.FRAME:
            self._emit(run, pcm)
        elif control == Control.SPEECH_END:
            self.stepper.silence(run.slot)
        if control == Control.END and not speech.frames:
            self._fail(run, "The model ended without speaking its text. Try another voice or text.")
        elif control == Control.END:
            run.segments += speech.segments(whole=True)
            self._leave_scheduler(run)
        elif speech.at_cap:
            run.segments += speech.segments(whole=False)
            at_limit = run.samples + FRAME_SAMPLES > run.job.sample_limit
            self._finish(run, run.job.ending_at_limit if at_limit else "guard")

    def _emit(self, run: Run, pcm: bytes) -> None:
        run.samples += len(pcm) // SAMPLE_BYTES
        self.scheduler.heard(run.task, len(pcm) / SAMPLE_BYTES / SAMPLE_RATE, time.monotonic())
        self._events.append(Audio(run.job.id, pcm))

    def _isolating(self, work: Callable[[list[Speech]], None], tasks: list[Task]) -> None:
        """When memory runs out, try each half, so that only a request that cannot run alone fails."""
        try:
            work([self._speeches[task] for task in tasks])
            return
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                raise
        log.warning("A step of %d ran out of memory; lower --batch_per_worker or --memory_per_worker", len(tasks))
        if len(tasks) == 1:
            self._fail(self.runs[tasks[0].id], "The worker ran out of memory. Try a shorter text.")
        else:
            self._isolating(work, tasks[: len(tasks) // 2])
            self._isolating(work, tasks[len(tasks) // 2 :])

    def _finish(self, run: Run, ending: Ending) -> None:
        self._end(run, Finished(run.job.id, ending, run.segments))

    def _fail(self, run: Run, reason: str) -> None:
        self._end(run, Failed(run.job.id, reason))

    def _end(self, run: Run, event: Event) -> None:
        self._events.append(event)
        self._release(run)

    def _release(self, run: Run) -> None:
        self._leave_scheduler(run)
        self.free_slots.append(self.runs.pop(run.job.id).slot)

    def _leave_scheduler(self, run: Run) -> None:
        if self._speeches.pop(run.task, None):
            self.scheduler.remove(run.task)
        run.task.start, self._freed = None, True
