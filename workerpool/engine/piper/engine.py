"""A step is one sentence: for the listener who needs it first, or else for the next job in turn."""

import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from workerpool import messages
from workerpool.audio.samples import Samples
from workerpool.engine.piper.voices import Reader, load_readers
from workerpool.engine.runtime.host import threads
from workerpool.engine.worker.loop import Engine, Report
from workerpool.errors import InvalidRequest, SetupError
from workerpool.messages import (
    Admitted,
    Audio,
    Event,
    Failed,
    Finished,
    Hold,
    Job,
    Pace,
    Prefilled,
    Ready,
    Segment,
    Start,
    Stats,
)
from workerpool.units import FRAME_SAMPLES, FRAME_SECONDS, SAMPLE_BYTES, SAMPLE_RATE

log = logging.getLogger("workerpool")

PEAK = 0.7
BUFFER = 3.0  # Seconds that listeners keep, since a sentence for somebody else cannot be cut short.
PATIENCE = 10.0  # Seconds after which batch work gets a sentence even if a listener might underrun.
MEASURED_FRAMES = 500  # The pace is an average over about this many.
TIMED_SENTENCE = "This sentence is timed, to learn how many listeners there is time for."
GAP = bytes(SAMPLE_RATE // 5 * SAMPLE_BYTES)  # Between sentences, which Piper would run together.
# It has no context to fill and cannot run away, so both limits are out of reach. It takes no steps or guidance.
CAPABILITIES = messages.Capabilities(
    context=10**9, speakers=4, voices="bundled", steps=1, cfg_scale=1.0, frames_per_byte=50, digest="piper"
)


def load_piper(start: Start, report: Report) -> Engine:
    if start.settings.prefill_workers:
        raise SetupError("--model piper has no prompt to prefill; drop --prefill_workers, or raise --workers")
    if start.device not in ("auto", "cpu"):
        log.warning("--model piper runs on the CPU, not on %s", start.device)
    readers = load_readers(threads(start.sharers), report)
    report("warming up")
    for reader in readers.values():
        next(reader.read("Ready."))
    return PiperEngine(readers, _frame_seconds(readers))


def _frame_seconds(readers: Mapping[str, Reader]) -> float:
    began = time.monotonic()
    samples = sum(len(sentence) for reader in readers.values() for sentence in reader.read(TIMED_SENTENCE))
    return (time.monotonic() - began) * FRAME_SAMPLES / samples


@dataclass
class _Generation:
    events: Iterator[Event]
    speed: float
    listener: bool
    underrun_at: float | None  # When its listener's buffer runs out. None before its first audio.
    paused: bool = False


class PiperEngine:
    def __init__(self, readers: Mapping[str, Reader], frame_seconds: float) -> None:
        self._pace = Pace(each=frame_seconds)
        self.ready = Ready(os.getpid(), "cpu", "eager", CAPABILITIES, pace=self._pace)
        self._readers = readers
        self._jobs: dict[int, _Generation] = {}  # In the order of their next turns.
        self._admissions: list[Event] = []
        self._batch_waits_since = math.inf

    @property
    def busy(self) -> bool:
        return not all(generation.paused for generation in self._jobs.values())

    def add(self, job: Job) -> None:
        self._jobs[job.id] = _Generation(self._generate(job), job.speed, job.listener, None)
        self.hold(Hold(job.id, job.listener, job.buffered_seconds))
        self._admissions += [Admitted(job.id), Prefilled(job.id, prompt_tokens=0)]

    def append(self, more: messages.Append) -> None:
        raise NotImplementedError("Piper needs all its text at the start")

    def cancel(self, job_id: int) -> None:
        self._jobs.pop(job_id, None)

    def pause(self, job_id: int, paused: bool) -> None:
        if generation := self._jobs.get(job_id):
            generation.paused = paused

    def hold(self, change: Hold) -> None:
        if generation := self._jobs.get(change.id):
            generation.listener = change.listener
            if change.buffered_seconds:
                generation.underrun_at = time.monotonic() + change.buffered_seconds

    def measure(self) -> list[Event]:
        if self._jobs:
            return []
        self._pace = Pace(each=min(self._pace.each, _frame_seconds(self._readers)))
        return [Stats(pace=self._pace)]

    def step(self) -> list[Event]:
        if self._admissions:  # The front learns of these before the work begins.
            events, self._admissions = self._admissions, []
            return events
        job_id = self._next_job(began := time.monotonic())
        generation = self._jobs.pop(job_id)
        try:
            event = next(generation.events)
        except InvalidRequest as error:
            return [Failed(job_id, error.message, callers_fault=True)]
        except Exception as error:  # Piper keeps nothing between sentences, so the other jobs can go on.
            log.error("Piper failed on a sentence, with %s", type(error).__name__)  # The message may quote the text.
            return [Failed(job_id, "Piper failed on a sentence of this text. Try another wording.")]
        if not isinstance(event, Audio):
            return [event]
        self._jobs[job_id] = generation
        now, frames = time.monotonic(), max(1, len(event.pcm) / SAMPLE_BYTES / FRAME_SAMPLES)
        generation.underrun_at = max(now, generation.underrun_at or now) + frames * FRAME_SECONDS / generation.speed
        self._pace = Pace(each=(self._pace.each * MEASURED_FRAMES + now - began) / (MEASURED_FRAMES + frames))
        return [event, Stats(rows=1, frame_seconds=(now - began) / frames, pace=self._pace)]

    def _next_job(self, now: float) -> int:
        """Listeners whose buffers are low, the lowest first; then new listeners; then everybody in turn."""
        runnable = {job_id: each for job_id, each in self._jobs.items() if not each.paused}
        due = {
            job_id: each.underrun_at or math.inf
            for job_id, each in runnable.items()
            if each.listener and (each.underrun_at or now) < now + BUFFER
        }
        others = [job_id for job_id in runnable if job_id not in due]
        self._batch_waits_since = min(self._batch_waits_since, now) if others else math.inf
        if due and now - self._batch_waits_since < PATIENCE:
            return min(due, key=due.__getitem__)
        self._batch_waits_since = math.inf
        return others[0]

    def _generate(self, job: Job) -> Iterator[Event]:
        """A job's audio up to its limit, and then its ending."""
        limit, made, segments = job.max_frames * FRAME_SAMPLES, 0, list[Segment]()
        for number, turn in enumerate(job.turns):
            start = made
            for sentence in self._readers[job.voices[turn.speaker].name].read(turn.text):
                pcm = (GAP if made else b"") + _pcm(sentence)
                if kept := pcm[: (limit - made) * SAMPLE_BYTES]:
                    made += len(kept) // SAMPLE_BYTES
                    yield Audio(job.id, kept)
                if kept != pcm:  # Only part of the turn was said, so its segment names no turn.
                    yield Finished(job.id, "length", segments + [Segment(start, made, None)] * (made > start))
                    return
            if made > start:
                segments.append(Segment(start, made, number))
            elif any(map(str.isalnum, turn.text)):
                raise InvalidRequest(f"Piper cannot read turn {number + 1} of a passage. Its voices speak English.")
        yield Finished(job.id, "stop", segments)


def _pcm(samples: Samples) -> bytes:
    """At one level, since the models differ in theirs."""
    gain = 32767 * PEAK / max(float(np.abs(samples).max()), 0.01)
    return (samples * gain).astype("<i2").tobytes()
