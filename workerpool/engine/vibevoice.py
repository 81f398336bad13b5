"""The VibeVoice engine: each step asks the scheduler what to do, runs it, and records what came of it."""

import itertools
import logging
import time
from collections.abc import Callable

import safetensors.torch
import torch

from workerpool.engine.generations import Generation, Room, generations
from workerpool.engine.prefixes import PrefixCache
from workerpool.engine.run import Run, Speech
from workerpool.engine.scheduler import Read, Scheduler, Speak, Task
from workerpool.engine.step import NOT_FINITE, Step
from workerpool.errors import InvalidRequest
from workerpool.messages import (
    FRAME_SAMPLES,
    SAMPLE_BYTES,
    SAMPLE_RATE,
    Admitted,
    Audio,
    Ending,
    Event,
    Failed,
    Finished,
    Job,
    Prefilled,
    Ready,
    Segment,
    Stats,
)
from workerpool.model.attention import Span
from workerpool.model.tokenizer import Control, Tokenizer
from workerpool.options import MAX_SECONDS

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
        self._tokenizer, self._room, self._prefill_only = tokenizer, room, prefill_only
        self._events: list[Event] = []
        self._changed = False  # Since the last step, in a way that may admit somebody or change the figures.

    @property
    def busy(self) -> bool:
        waiting = {task.id for task in self.scheduler.waiting}
        return self._changed or any(not (run.task.paused or id in waiting) for id, run in self.runs.items())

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
            if run.speech is None and not run.task.paused:
                self._between_generations(run)
        self._changed, rows, began = False, 0, time.monotonic()
        for task in self.scheduler.admit():
            self._admit(self.runs[task.id])
        # News of an admission leaves before the work on it begins.
        if not any(isinstance(event, Admitted) for event in self._events):
            match self.scheduler.plan(began):
                case Read(tasks, units):
                    self._isolating(lambda runs: self._read(runs, units), [self.runs[task.id] for task in tasks])
                case Speak(tasks):
                    self._isolating(self._speak, [self.runs[task.id] for task in tasks])
                    rows = len(tasks)
        memory, cache = (self.scheduler.places_used, self.scheduler.places), (self.prefixes.hits, self.prefixes.misses)
        events, self._events = [*self._events, Stats(rows, time.monotonic() - began, *memory, *cache)], []
        self.prefixes.hits = self.prefixes.misses = 0
        return events

    def _between_generations(self, run: Run) -> None:
        """Send a second of the pause, or queue the next generation, or finish."""
        try:
            part = run.silence or next(run.parts, None)
        except InvalidRequest as error:
            return self._end(run, Failed(run.job.id, error.message, callers_fault=True))
        left = (run.job.max_samples or MAX_SECONDS * SAMPLE_RATE) - run.samples
        if part is None:
            self._finish(run, "stop")
        elif left < (FRAME_SAMPLES if isinstance(part, Generation) else 1):
            self._finish(run, "guard" if run.job.max_samples is None else "limit")
        elif isinstance(part, Generation):
            wanted = part.guard if run.job.max_samples is None else self._room.frames(part.prompt_length, part.turns)
            frame_cap = 0 if self._prefill_only else min(wanted, left // FRAME_SAMPLES)
            run.speech = Speech(part, frame_cap, self.stepper.model.config.acoustic.latent)
            if not self._has_handed_kv(run, part):
                run.speech.prefix = self.prefixes.get(part)
            run.task.places, run.task.unread = run.speech.places, run.speech.unread if run.speech.prefix else 0
            self.scheduler.add(run.task)
        elif not self._prefill_only:
            samples = min(part, left, SAMPLE_RATE)
            run.silence = part - samples
            self._announce(run)
            self._emit(run, bytes(samples * SAMPLE_BYTES))
        return None

    def _has_handed_kv(self, run: Run, generation: Generation) -> bool:
        """A prefill worker with other memory may have cut the script elsewhere; then its work is of no use."""
        if run.job.kv is None or run.prefilled:
            return False
        return bool(safetensors.torch.load(run.job.kv)["ids"].tolist() == generation.prefix + generation.text)

    def _admit(self, run: Run) -> None:
        assert run.speech
        self._announce(run)
        self.stepper.begin(run.slot)
        if run.speech.prefix is None and run.job.kv:
            self._copy_in(run, safetensors.torch.load(run.job.kv)["kv"])
            self._prompt_is_read(run)

    def _announce(self, run: Run) -> None:
        if not run.admitted:
            run.admitted = True
            self._events.append(Admitted(run.job.id))

    def _read(self, runs: list[Run], units: int) -> None:
        """One pass: a piece of the first run's voices or prefix, or else the text of all that are past those."""
        began, first = time.monotonic(), runs[0].speech
        assert first
        if first.prefix and first.prefix.unread:
            done, served = first.prefix.read(units), runs[:1]
        else:
            done, served = self._read_text(runs, units)
        now = self._device_time()
        self.scheduler.reading.observe(done, now - began)
        for run in served:
            run.task.served_at = now
        for run in [run for run in self.runs.values() if run.task.unread and run.task.start is not None]:
            assert run.speech
            run.task.unread = run.speech.unread  # A shared prefix moves them all.
            if not run.task.unread:
                self._prompt_is_read(run)

    def _read_text(self, runs: list[Run], units: int) -> tuple[int, list[Run]]:
        ids: list[int] = []
        spans: dict[Run, Span] = {}
        for run in runs:
            speech = run.speech
            assert speech
            assert run.task.start is not None
            if len(ids) == units or (speech.prefix and speech.prefix.unread):
                continue
            if speech.prefix:
                assert speech.prefix.kv is not None
                self._copy_in(run, speech.prefix.kv)
            piece = speech.generation.text[speech.positive - len(speech.generation.prefix) :][: units - len(ids)]
            spans[run] = Span(run.task.start, speech.positive, len(piece))
            ids += piece
        language = self.stepper.model.language
        language.prefill(language.embed(ids), list(spans.values()), self.stepper.kv)
        for run, span in spans.items():
            assert run.speech
            run.speech.positive += span.rows
        return len(ids), list(spans)

    def _copy_in(self, run: Run, kv: torch.Tensor) -> None:
        assert run.speech
        self.stepper.kv.narrow(2, run.task.start or 0, kv.shape[2]).copy_(kv)
        run.speech.prefix, run.speech.positive = None, kv.shape[2]

    def _prompt_is_read(self, run: Run) -> None:
        assert run.speech
        generation = run.speech.generation
        if self._prefill_only:
            kv = self.stepper.kv.narrow(2, run.task.start or 0, generation.prompt_length).contiguous().cpu()
            handed = safetensors.torch.save({"kv": kv, "ids": torch.tensor(generation.prefix + generation.text)})
            self._end(run, Prefilled(run.job.id, generation.prompt_length + 1, handed))
        elif not run.prefilled:
            run.prefilled = True
            self._events.append(Prefilled(run.job.id, generation.prompt_length + 1))

    def _speak(self, runs: list[Run]) -> None:
        began = time.monotonic()
        rows = [run.speech.row(run.job, run.slot, run.task.start or 0) for run in runs if run.speech]
        controls, pcm = self.stepper.run(rows)
        now = time.monotonic()
        self.scheduler.speaking.observe(len(runs), now - began)
        for run, control, samples in zip(runs, controls, pcm, strict=True):
            run.task.served_at = now
            if control == NOT_FINITE:
                reason = "The model's output is not a number. Try another seed or voice, or --dtype float32."
                self._end(run, Failed(run.job.id, reason))
            else:
                self._record(run, Control(control), samples.tobytes())

    def _record(self, run: Run, control: Control, pcm: bytes) -> None:
        speech = run.speech
        assert speech
        speech.follow(control)
        if control == Control.FRAME:
            self._emit(run, pcm)
        elif control == Control.SPEECH_END:
            self.stepper.silence(run.slot)
        if control != Control.END and not speech.at_cap:
            return
        speech.mark()
        began = run.samples - speech.frames * FRAME_SAMPLES
        matched = control == Control.END and len(speech.marks) - 1 == speech.generation.turns
        for turn, (start, end) in enumerate(itertools.pairwise(speech.marks), speech.generation.first_turn):
            samples = began + start * FRAME_SAMPLES, began + end * FRAME_SAMPLES
            run.segments.append(Segment(*samples, turn if matched else None))
        if control != Control.END:
            own_limit = run.job.max_samples is not None and run.samples + FRAME_SAMPLES > run.job.max_samples
            self._finish(run, "limit" if own_limit else "guard")
        elif not speech.frames:
            self._end(run, Failed(run.job.id, "The model ended without speaking its text. Try another voice or text."))
        else:
            self._leave_scheduler(run)

    def _emit(self, run: Run, pcm: bytes) -> None:
        run.samples += len(pcm) // SAMPLE_BYTES
        self.scheduler.heard(run.task, len(pcm) / SAMPLE_BYTES / SAMPLE_RATE, time.monotonic())
        self._events.append(Audio(run.job.id, pcm))

    def _isolating(self, work: Callable[[list[Run]], None], runs: list[Run]) -> None:
        """When memory runs out, try each half, so that only a request that cannot run alone fails."""
        try:
            return work(runs)
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
                raise
        log.warning("A step of %d ran out of memory; lower --batch_per_worker or --memory_per_worker", len(runs))
        if len(runs) == 1:
            return self._end(runs[0], Failed(runs[0].job.id, "The worker ran out of memory. Try a shorter text."))
        self._isolating(work, runs[: len(runs) // 2])
        return self._isolating(work, runs[len(runs) // 2 :])

    def _device_time(self) -> float:
        if self.stepper.model.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.monotonic()

    def _finish(self, run: Run, ending: Ending) -> None:
        self._end(run, Finished(run.job.id, ending, run.segments))

    def _end(self, run: Run, event: Event) -> None:
        self._events.append(event)
        self._release(run)

    def _release(self, run: Run) -> None:
        self._leave_scheduler(run)
        self.free_slots.append(self.runs.pop(run.job.id).slot)

    def _leave_scheduler(self, run: Run) -> None:
        if run.speech:
            self.scheduler.remove(run.task)
        run.speech, run.task.start, self._changed = None, None, True
