"""A request's jobs: which runs next, what it may make, and when it and its pause join the recording."""

import collections
import hashlib
import itertools
from dataclasses import dataclass
from typing import Literal

from workerpool.errors import CutSpeech
from workerpool.messages import Append, Finished, Job, Turn, Voice
from workerpool.pool.buffers import Spool, StreamBuffer
from workerpool.pool.cutting import cut_into_jobs
from workerpool.pool.faults import Fault
from workerpool.pool.prepared import Prepared
from workerpool.pool.recording import Recording
from workerpool.text.script import Passage
from workerpool.units import FRAME_SAMPLES, SAMPLE_BYTES, SAMPLE_RATE

# The text was all spoken; or the caller's own `max_seconds`, or a random model's limit, was reached.
Ending = Literal["stop", "limit"]

_job_ids = itertools.count()


@dataclass(eq=False)
class JobRecord:
    """What the front knows of one job, through all its attempts."""

    id: int
    passage: int  # An index into the request's passages.
    expected: int  # Samples of its speech and pause. Until it finishes, the most that the run-away guard allows.
    worker: int | None = None  # The id of the worker that holds it.
    paused: bool = False  # Its worker keeps it, and it has no slot.
    listener: bool = False  # Whether its worker was last told that it has a listener.
    accepted: bool = False
    admitted: bool = False
    prefilled: bool = False
    kv: bytes | None = None  # From a prefill worker, until a decode worker has it.
    prompt_tokens: int = 0
    sent_characters: int | None = None  # How much text its worker has. None once the worker has all of it.
    samples: int = 0
    finished: Finished | None = None
    retakes: int = 0  # How often it was made again with another seed.
    crashes: int = 0
    crashed_at: int = 0  # The most samples that it had when a worker died.
    suspect: bool = False  # Of causing a crash: see `crashes`.


class Jobs:
    """Records are made as jobs are needed and dropped as they are joined, so no step looks at the whole script."""

    def __init__(self, prepared: Prepared, seed: int, audio: StreamBuffer | Spool, *, final: bool) -> None:
        self.final = final  # False while more text may come.
        self.unfinished: dict[int, JobRecord] = {}  # By id, in the order of the script.
        self.samples = 0  # Made so far, in any order.
        self.written_seconds = 0.0  # Of speech, counting attempts that were dropped.
        self.recording = Recording(prepared.options, audio)
        self.ending: Ending | None = None
        self._prepared, self._seed, self._audio = prepared, seed, audio
        self._voices, self._labels = list(prepared.voices), list(prepared.labels)
        # The first passage is the pause before any speech, and each of the others is a job.
        opening = [Passage([])] if prepared.passages[0].turns else []
        self._passages = opening + prepared.passages
        self._joined = 1  # How many passages have their speech in the recording.
        self._unjoined: collections.deque[JobRecord] = collections.deque()  # Records of the passages after those.
        self._unjoined_samples = 0  # The sum of their `expected`.
        self._spoken_whole = 0  # How many of the joined jobs were not cut by the limit.
        self._joined_pause = 0  # How many samples of the last joined passage's pause have been added.
        self._cut_short = False  # A job has reached the limit, so no later one is of any use.
        self._join()

    @property
    def running(self) -> list[JobRecord]:
        """Those that a worker holds."""
        return [job for job in self.unfinished.values() if job.worker is not None]

    def next_job(self) -> JobRecord | None:
        """The job that should be given a slot next, if there is one now."""
        if waiting := [job for job in self.unfinished.values() if job.worker is None or job.paused]:
            # Prefilled jobs go first, or their KV would keep an earlier job from being prefilled again.
            return next((job for job in waiting if job.prefilled), waiting[0])
        index = self._joined + len(self._unjoined)
        if index == len(self._passages) or self._cut_short or (self._unjoined and self._in_order):
            return None
        passage = self._passages[index]
        guard = FRAME_SAMPLES * self._prepared.model.guard_frames(passage.turns)
        # Near the limit, wait to learn how much of it the earlier jobs leave.
        if self._unjoined and self._unjoined_samples + guard > self.recording.samples_left:
            return None
        job = JobRecord(next(_job_ids), index, guard + _pause_samples(passage))
        self.unfinished[job.id] = job
        self._unjoined.append(job)
        self._unjoined_samples += job.expected
        return job

    def is_open(self, job: JobRecord) -> bool:
        """Whether its turn may still grow."""
        return not self.final and job.passage == len(self._passages) - 1 and not self._passages[-1].pause

    def start(self, job: JobRecord, buffered_seconds: float, arrived: float, *, refusable: bool) -> Job:
        """The message that starts the job, with all the text that it has by now."""
        prepared, turns = self._prepared, self._passages[job.passage].turns
        speakers = sorted({turn.speaker for turn in turns})
        kv, job.kv = job.kv, None
        job.sent_characters = len(turns[0].text) if self.is_open(job) else None
        return Job(
            id=job.id,
            turns=[Turn(speakers.index(turn.speaker), turn.text) for turn in turns],
            voices=[self._voices[speaker] for speaker in speakers],
            seed=job_seed(self._seed, job.passage - 1, job.retakes),
            cfg_scale=prepared.cfg_scale,
            steps=prepared.steps,
            solver=prepared.options.solver,
            lora=prepared.options.lora,
            max_frames=self._max_frames(turns),
            required_frames=min(self._max_frames(turns), prepared.model.guard_frames(turns)),
            check_ending=prepared.options.normalize,
            listener=job.listener,
            live=prepared.options.priority == "live",
            arrived=arrived,
            refusable=refusable,
            speed=prepared.options.speed,
            buffered_seconds=buffered_seconds,
            final=job.sent_characters is None,
            kv=kv,
        )

    def catch_up(self, job: JobRecord) -> Append | None:
        """The message that brings a running job's worker up to date with its text, if one is needed."""
        if job.sent_characters is None:
            return None
        [turn] = self._passages[job.passage].turns
        text, final = turn.text[job.sent_characters :], not self.is_open(job)
        job.sent_characters = None if final else len(turn.text)
        return Append(job.id, text, final, self._max_frames([turn])) if text or final else None

    def cut_more(self, passages: list[Passage], voices: list[Voice], *, continues: bool) -> list[Passage]:
        """The last passage and those that follow it, once this text is added. It changes no passage."""
        last = self._passages[-1]
        more = [Passage([Turn(self._speaker(voices[t.speaker]), t.text) for t in p.turns], p.pause) for p in passages]
        if continues and more and more[0].turns and not last.pause:
            first = more.pop(0)
            joined = Turn(last.turns[-1].speaker, f"{last.turns[-1].text} {first.turns[0].text}")
            last = Passage([joined, *first.turns[1:]], first.pause)
        cut_turns = self._prepared.options.normalize
        tail: list[Passage] = []
        for passage in cut_into_jobs([last, *more], self._voices, self._prepared.model, cut_turns=cut_turns):
            if passage.turns:
                tail.append(passage)
            else:
                tail[-1] = Passage(tail[-1].turns, tail[-1].pause + passage.pause)
        return tail

    def extend(self, tail: list[Passage], *, final: bool) -> None:
        """Replace the last passage with the result of `cut_more`."""
        self._passages[-1:], self.final = tail, final
        self._join()

    def write(self, job: JobRecord, pcm: bytes) -> None:
        self._audio.write(job.id, pcm)
        job.samples += len(pcm) // SAMPLE_BYTES
        self.samples += len(pcm) // SAMPLE_BYTES
        self.written_seconds += len(pcm) / SAMPLE_BYTES / SAMPLE_RATE

    def rewind(self, job: JobRecord) -> bool:
        """Forget the job's work, in order to run it again. False if the reader already has some of its audio."""
        if not self._audio.discard(job.id):
            return False
        self.samples -= job.samples
        job.samples, job.prefilled = 0, False
        return True

    def fault(self, job: JobRecord, event: Finished) -> Fault | None:
        """Why this ending of a job cannot be used, if it cannot."""
        if event.ending == "length":
            at_limit = job.samples >= FRAME_SAMPLES * self.recording.frames_left
            return None if at_limit or self._prepared.model.endless else Fault.RAN_AWAY
        return Fault.TOO_SOON if event.ending == "early" or job.sent_characters is not None else None

    def error(self, job: JobRecord, fault: Fault) -> CutSpeech:
        error = fault.error(job.passage, self._passages[job.passage].turns, job.retakes + 1)
        error.retryable = self._prepared.options.seed < 0 and not job.retakes  # Sending it again draws a new seed.
        return error

    def error_at_end(self) -> CutSpeech | None:
        """Call it once there is an ending. Reaching a limit that the caller did not set is a failure."""
        if self.ending == "stop" or self._prepared.options.max_seconds is not None or self._prepared.model.endless:
            return None
        number = min(self._spoken_whole + 1, len(self._passages) - 1)
        return Fault.TOO_LONG.error(number, self._passages[number].turns)

    def finish(self, job: JobRecord, event: Finished) -> None:
        if isinstance(self._audio, Spool):
            self._audio.flush(job.id)
        del self.unfinished[job.id]
        job.finished = event
        self._cut_short |= event.ending == "length"
        self._unjoined_samples -= job.expected
        job.expected = job.samples + _pause_samples(self._passages[job.passage])
        self._unjoined_samples += job.expected
        self._join()

    @property
    def _in_order(self) -> bool:
        """Whether its jobs run one after another."""
        return self._prepared.options.stream or self._prepared.options.priority == "live"

    def _max_frames(self, turns: list[Turn]) -> int:
        if self._prepared.options.max_seconds is not None:  # The caller's own limit replaces the guard.
            return self.recording.frames_left
        return min(self.recording.frames_left, self._prepared.model.guard_frames(turns))

    def _speaker(self, voice: Voice) -> int:
        """The index of this voice, which is added if it is new."""
        if voice not in self._voices:
            self._labels.append(voice.name)
            self._voices.append(voice)
        return self._voices.index(voice)

    def _join(self) -> None:
        """Add pauses and finished jobs to the recording, in order, until one is missing or the request ends."""
        self.ending = self._join_pause()
        while not self.ending and self._unjoined and self._unjoined[0].finished:
            self.ending = self._join_speech(self._unjoined.popleft()) or self._join_pause()
        if self.ending:
            self.samples = self.recording.samples

    def _join_pause(self) -> Ending | None:
        wanted = _pause_samples(self._passages[self._joined - 1]) - self._joined_pause
        samples = self.recording.add_silence(wanted)
        self._joined_pause += samples
        self.samples += samples
        more_speech = self._joined < len(self._passages)
        if samples < wanted or (more_speech and self.recording.frames_left < 1):
            return "limit"
        return "stop" if self.final and not more_speech else None

    def _join_speech(self, job: JobRecord) -> Ending | None:
        assert job.finished
        turns = self._passages[job.passage].turns
        samples = self.recording.add_speech(job.id, job.samples, job.finished.segments, turns, self._labels)
        self._unjoined_samples -= job.expected
        self._joined, self._joined_pause = self._joined + 1, 0
        if job.finished.ending != "stop" or samples < job.samples:
            return "limit"
        self._spoken_whole += 1
        return None


def job_seed(seed: int, number: int, retakes: int) -> int:
    """A request's first job has its seed. Each later one, and each retake, derives its own."""
    if not number and not retakes:
        return seed
    place = f"{seed}/{number}/{retakes}" if retakes else f"{seed}/{number}"
    return int.from_bytes(hashlib.sha256(place.encode()).digest()[:4])


def _pause_samples(passage: Passage) -> int:
    return round(passage.pause * SAMPLE_RATE)
