"""The Piper engine: small, for any CPU, and without torch. Jobs take turns, a sentence each."""

import logging
import os
import time
from collections.abc import Iterator, Mapping

import numpy as np

from workerpool.audio.samples import Samples
from workerpool.engine.host import threads
from workerpool.engine.loop import Engine, Report
from workerpool.engine.piper_voices import Reader, load_readers
from workerpool.errors import InvalidRequest, SetupError
from workerpool.messages import Admitted, Audio, Event, Failed, Finished, Job, Prefilled, Ready, Segment, Start, Stats
from workerpool.units import FRAME_SAMPLES, SAMPLE_BYTES, SAMPLE_RATE

log = logging.getLogger("workerpool")

PEAK = 0.7
GAP = bytes(SAMPLE_RATE // 5 * SAMPLE_BYTES)  # Between sentences, which Piper would run together.
PAUSE_PIECE = 5 * SAMPLE_RATE  # A pause goes out in pieces about as long as a sentence.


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
        self.ready = Ready(os.getpid(), "cpu", "eager", bundled_voices_only=True)
        self._readers = readers
        self._jobs: dict[int, Iterator[Event]] = {}  # In the order of their next turns.
        self._paused: set[int] = set()
        self._news: list[Event] = []

    @property
    def busy(self) -> bool:
        return len(self._jobs) > len(self._paused)

    def add(self, job: Job) -> None:
        self._jobs[job.id] = self._perform(job)
        self._news += [Admitted(job.id), Prefilled(job.id, prompt_tokens=0)]

    def cancel(self, job_id: int) -> None:
        self._jobs.pop(job_id, None)
        self._paused.discard(job_id)

    def pause(self, job_id: int, paused: bool) -> None:
        if paused and job_id in self._jobs:
            self._paused.add(job_id)
        else:
            self._paused.discard(job_id)

    def step(self) -> list[Event]:
        if self._news:  # News of an admission leaves before the work on it begins.
            news, self._news = self._news, []
            return news
        job_id = next(job_id for job_id in self._jobs if job_id not in self._paused)
        performance, began = self._jobs.pop(job_id), time.monotonic()
        try:
            event = next(performance)
        except InvalidRequest as error:
            return [Failed(job_id, error.message, callers_fault=True)]
        except Exception as error:  # Piper keeps nothing between sentences, so the other jobs can go on.
            log.error("Piper failed on a sentence, with %s", type(error).__name__)  # The message may quote the text.
            return [Failed(job_id, "Piper failed on a sentence of this text. Try another wording.")]
        if not isinstance(event, Audio):
            return [event]
        self._jobs[job_id] = performance
        frames = max(1, len(event.pcm) / SAMPLE_BYTES / FRAME_SAMPLES)
        return [event, Stats(rows=1, frame_seconds=(time.monotonic() - began) / frames)]

    def _perform(self, job: Job) -> Iterator[Event]:
        """A job's audio up to its limit, and then its ending."""
        limit, made = job.sample_limit, 0
        segments: dict[int, Segment] = {}
        for turn, pcm in self._pieces(job):
            start, wanted = made, made + len(pcm) // SAMPLE_BYTES
            if (made := min(wanted, limit)) > start:
                yield Audio(job.id, pcm[: (made - start) * SAMPLE_BYTES])
                if turn is not None:
                    segments[turn] = Segment(segments[turn].start if turn in segments else start, made, turn)
            if wanted > limit:
                if turn in segments:  # Only part of its text was said.
                    segments[turn] = Segment(segments[turn].start, made, None)
                yield Finished(job.id, job.ending_at_limit, list(segments.values()))
                return
        yield Finished(job.id, "stop", list(segments.values()))

    def _pieces(self, job: Job) -> Iterator[tuple[int | None, bytes]]:
        """Each sentence with the number of its turn, and each piece of a pause with None."""
        number = 0
        for passage in job.passages:
            gap = b""
            for turn in passage.turns:
                said = False
                for sentence in self._readers[job.voices[turn.speaker].name].read(turn.text):
                    yield number, gap + _pcm(sentence)
                    gap, said = GAP, True
                if not said and any(map(str.isalnum, turn.text)):
                    raise InvalidRequest(f"Piper cannot read turn {number + 1}. Its voices speak English.")
                number += 1
            silence = round(passage.pause * SAMPLE_RATE)
            for sent in range(0, silence, PAUSE_PIECE):
                yield None, bytes(min(PAUSE_PIECE, silence - sent) * SAMPLE_BYTES)


def _pcm(samples: Samples) -> bytes:
    """At one level, since the models differ in theirs."""
    gain = 32767 * PEAK / max(float(np.abs(samples).max()), 0.01)
    return (samples * gain).astype("<i2").tobytes()
