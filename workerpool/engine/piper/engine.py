"""Jobs take turns, a sentence each. Listeners and batch work alternate."""

import logging
import os
import time
from collections.abc import Iterator, Mapping

import numpy as np

from workerpool import messages
from workerpool.audio.samples import Samples
from workerpool.engine.piper.voices import Reader, load_readers
from workerpool.engine.runtime.host import threads
from workerpool.engine.worker.loop import Engine, Report
from workerpool.errors import InvalidRequest, SetupError
from workerpool.messages import Admitted, Audio, Event, Failed, Finished, Job, Prefilled, Ready, Segment, Start, Stats
from workerpool.units import FRAME_SAMPLES, SAMPLE_BYTES, SAMPLE_RATE

log = logging.getLogger("workerpool")

PEAK = 0.7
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
    return PiperEngine(readers)


class PiperEngine:
    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self.ready = Ready(os.getpid(), "cpu", "eager", CAPABILITIES)
        self._readers = readers
        self._jobs: dict[int, Iterator[Event]] = {}  # In the order of their next turns.
        self._paused: set[int] = set()
        self._admissions: list[Event] = []
        self._listeners: set[int] = set()
        self._listener_was_last = False

    @property
    def busy(self) -> bool:
        return len(self._jobs) > len(self._paused)

    def add(self, job: Job) -> None:
        self._jobs[job.id] = self._generate(job)
        self._listeners = self._listeners & self._jobs.keys() | ({job.id} if job.listener else set())
        self._admissions += [Admitted(job.id), Prefilled(job.id, prompt_tokens=0)]

    def append(self, more: messages.Append) -> None:
        raise NotImplementedError("Piper needs all its text at the start")

    def cancel(self, job_id: int) -> None:
        self._jobs.pop(job_id, None)
        self._paused.discard(job_id)

    def pause(self, job_id: int, paused: bool) -> None:
        if paused and job_id in self._jobs:
            self._paused.add(job_id)
        else:
            self._paused.discard(job_id)

    def step(self) -> list[Event]:
        if self._admissions:  # The front learns of these before the work begins.
            events, self._admissions = self._admissions, []
            return events
        runnable = (job_id for job_id in self._jobs if job_id not in self._paused)
        job_id = min(runnable, key=lambda job_id: (job_id in self._listeners) == self._listener_was_last)
        self._listener_was_last = job_id in self._listeners
        generation, began = self._jobs.pop(job_id), time.monotonic()
        try:
            event = next(generation)
        except InvalidRequest as error:
            return [Failed(job_id, error.message, callers_fault=True)]
        except Exception as error:  # Piper keeps nothing between sentences, so the other jobs can go on.
            log.error("Piper failed on a sentence, with %s", type(error).__name__)  # The message may quote the text.
            return [Failed(job_id, "Piper failed on a sentence of this text. Try another wording.")]
        if not isinstance(event, Audio):
            return [event]
        self._jobs[job_id] = generation
        frames = max(1, len(event.pcm) / SAMPLE_BYTES / FRAME_SAMPLES)
        return [event, Stats(rows=1, frame_seconds=(time.monotonic() - began) / frames)]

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
