"""The real dispatcher and the real scheduler together, on a simulated machine and its clock."""

import heapq
import itertools

from tests.engine.test_scheduler import CLIENT_BUFFER, Machine, Simulated
from tests.pool.puppets import ONE_SPEAKER, Puppets
from workerpool import QueueFull
from workerpool.engine.scheduling.scheduler import Prefill, restart_deadline
from workerpool.loadtest.playback import play
from workerpool.messages import Admitted, Audio, Cancel, Finished, Hold, Job, Pause, Stats
from workerpool.pool import Listener
from workerpool.pool.pool import TICK_SECONDS
from workerpool.units import FRAME_SAMPLES, FRAME_SECONDS, SAMPLE_BYTES

FRAME = bytes(FRAME_SAMPLES * SAMPLE_BYTES)


class Caller:
    """It sends each sentence when the one before begins to play, as a socket does."""

    def __init__(self, at, sentences, frames, reads, options):
        self.at, self.unsent, self.frames, self.reads, self.options = at, sentences, frames, reads, options
        self.listener, self.requests, self.playing = Listener(), [], 0
        self.chunks, self.refusal = [], None

    @property
    def first_audio(self):
        return self.chunks[0][0] - self.at

    @property
    def stalls(self):
        return len(play(self.chunks, CLIENT_BUFFER).stalls)

    @property
    def is_done(self):
        return bool(self.refusal) or (not self.unsent and self.playing == len(self.requests))


class Simulation:
    def __init__(self, costs, batch=32, prompt=32):
        self.machine, self.prompt = Machine(costs, batch), prompt
        self.pool = Puppets(ONE_SPEAKER, batch_per_worker=batch, pace=self.machine.scheduler.pace)
        self.machine.now, self._ticked_at = self.pool.now, self.pool.now
        [self.worker], self.callers = self.pool.workers, []
        self._arrivals, self._active, self._order = [], [], itertools.count()
        self._sequences = {}

    def call(self, at, seconds=30, sentences=1, reads=True, **options):
        caller = Caller(
            self.pool.now + at, sentences, round(seconds / FRAME_SECONDS), reads, {"stream": True} | options
        )
        heapq.heappush(self._arrivals, (caller.at, next(self._order), caller))
        self.callers.append(caller)
        return caller

    def run(self, until=None):
        """Until these callers are done, or all. Returns the seconds that took."""
        began = self.pool.now
        while not all(caller.is_done for caller in until or self.callers):
            assert self.pool.now - began < 3600, "it makes no progress"
            while self._arrivals and self._arrivals[0][0] <= self.pool.now:
                self._active.append(heapq.heappop(self._arrivals)[-1])
            self._active = [caller for caller in self._active if not caller.is_done]
            for caller in self._active:
                self._act(caller)
            if self.pool.now - self._ticked_at >= TICK_SECONDS:
                self._ticked_at = self.pool.now
                self.pool.wait(0)
            self._obey()
            self._step()
        return self.pool.now - began

    def _act(self, caller):
        while caller.reads and caller.playing < len(caller.requests):
            request = caller.requests[caller.playing]
            while pcm := request.take():
                caller.chunks.append((self.pool.now, len(pcm) / len(FRAME) * FRAME_SECONDS))
            if pcm is not None:
                break
            caller.playing += 1
        ahead = caller.requests[caller.playing :]
        if caller.unsent and (not ahead or (len(ahead) == 1 and ahead[0].samples)):
            try:
                options = {"max_seconds": caller.frames * FRAME_SECONDS} | caller.options
                caller.requests.append(self.pool.submit(listener=caller.listener, patient=True, **options))
            except QueueFull as refusal:
                caller.refusal = refusal
            caller.unsent -= 1
            if not caller.unsent:
                caller.listener.close()

    def _obey(self):
        commands, self.worker.link[:], now = list(self.worker.link), [], self.pool.now
        for command in commands:
            match command, self._sequences.get(getattr(command, "id", None)):
                case Job(), _:
                    how = command.max_frames, self.prompt, command.speed, command.buffered_seconds, command.steps
                    self._sequences[command.id] = sequence = Simulated(now, command.listener, *how)
                    sequence.job.live, sequence.job.arrived, sequence.id = command.live, command.arrived, command.id
                    self.pool.say(self.worker, Admitted(command.id))
                case Cancel(), _:
                    self._sequences.pop(command.id, None)
                case Pause(), Simulated() as sequence:
                    sequence.paused = command.paused
                case Hold(), Simulated() as sequence:
                    sequence.job.listener, sequence.job.buffered_seconds = command.listener, command.buffered_seconds
                    if command.listener:
                        restart_deadline(sequence, command.buffered_seconds, now)

    def _step(self):
        sequences = list(self._sequences.values())
        assert sum(not each.paused for each in sequences) <= 2 * self.worker.batch
        plan, events = self.machine.scheduler.plan(sequences, self.pool.now), []
        if plan is None:
            self.machine.now += 0.01
        elif isinstance(plan, Prefill):
            self.machine.run_prefill(plan)
        else:
            self.machine.run_decode(plan.sequences)
            for each in plan.sequences:
                events.append(Audio(each.id, FRAME))
                if len(self.machine.frames[each]) == each.wanted:
                    events.append(Finished(self._sequences.pop(each.id).id, "stop", []))
        self.pool.now = self.machine.now
        self.pool.say(self.worker, *events, Stats(pace=self.machine.scheduler.pace))
