"""The real pool and real engines, with each message, failure and tick in an order that Hypothesis picks."""

import collections
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support import READBACK, TONES
from tools.readback import Run, read
from tools.rig import Rig
from workerpool import Cancelled, EngineError, QueueFull, TTSError, Unavailable
from workerpool.engine import engine as engine_module
from workerpool.engine.scheduling.costs import Cost
from workerpool.messages import Accepted, Cancel, Died, Hold, Job, Pause
from workerpool.options import Options
from workerpool.pool import Pool, State, dispatcher
from workerpool.pool import pool as pool_module
from workerpool.settings import Settings

BATCH, MAX_QUEUE, TIMEOUT = 2, 3, 100
picks = st.integers(0, 11)


@cache
def engine_for(voices, role, _worker_id):
    engine = Rig(READBACK, voices, role, batch_per_worker=BATCH).engine
    engine.scheduler.prefill, engine.scheduler.decode = Cost(1e-3, 1e-5), Cost(4e-3, 5e-4)
    return engine


def assert_holds_nothing(engine):
    assert (engine.sequences, engine.cache.available) == ({}, engine.cache.blocks)
    assert sorted(engine.slots.free) == list(range(2 * BATCH))


class HandLink:
    """One life of a worker. Commands and events wait in their pipes until the test moves them."""

    def __init__(self, engine, on_events, on_exit):
        for job_id in list(engine.sequences):  # A new process would start empty.
            engine.cancel(job_id)
        self.engine, self.on_events, self.on_exit = engine, on_events, on_exit
        self.commands, self.events = [], [[engine.ready]]
        self.alive = True

    def send(self, command):
        self.commands.append(command)

    def kill(self):
        self.alive = False

    def work(self):
        commands, self.commands = self.commands, []
        self.events.append([Accepted(command.id) for command in commands if isinstance(command, Job)])
        for command in commands:
            match command:
                case Job():
                    self.engine.add(command)
                case Cancel():
                    self.engine.cancel(command.id)
                case Pause():
                    self.engine.pause(command.id, command.paused)
                case Hold():
                    self.engine.hold(command)
        self.events.append(self.engine.step() if self.engine.busy else [])

    def deliver(self):
        while self.events:
            self.on_events(self.events.pop(0))


class AnyOrder(RuleBasedStateMachine):
    def __init__(self, voices, clock, seen, flags):
        super().__init__()
        self.voices, self.clock, self.seen, self.links = voices, clock, seen, []
        limits = dict.fromkeys(("queue_timeout", "reader_timeout", "worker_timeout"), TIMEOUT)
        plan = {"voices": voices, "batch_per_worker": BATCH, "max_queue": MAX_QUEUE, "ddpm_steps": 1, "idle_unload": 30}
        self.pool = Pool(Settings.checked(**plan, **limits, **flags), self.launch)
        self.endings = collections.Counter()
        self.pool.observers.append(lambda request: self.endings.update([request]))
        # The model: what each caller asked for and did, and what happened around it.
        self.pcm, self.cancelled, self.deaths = {}, set(), collections.Counter()
        self.draining = False
        self.advance(1)

    def launch(self, start, on_events, on_exit):
        [worker_id] = (worker.id for worker in self.pool._workers if worker.start is start)
        self.links.append(HandLink(engine_for(self.voices, start.role, worker_id), on_events, on_exit))
        return self.links[-1]

    @property
    def living(self):
        return [link for link in self.links if link.alive]

    @initialize(live=st.booleans())
    def begin_with_work_under_way(self, live):
        self.submit(2, live, takes=1)
        for pick in range(len(self.links)):
            self.work(pick, steps=1, delivered=True)

    @rule(count=st.integers(1, 4), live=st.booleans(), takes=st.integers(1, 2))
    def submit(self, count, live, takes):
        for _ in range(count):
            number, waiting = len(self.pcm), self.pool.health().queue_size
            how = {"stream": True} if live else {"n": takes, "response": "json"}
            order = self.pool.prepare(Options.checked({"text": f"N{number}", "voice": "abcd"[number % 4], **how}))
            try:
                self.pcm |= dict.fromkeys(self.pool.submit(order), b"")
                assert not self.draining
            except Unavailable:
                assert self.draining
            except QueueFull:
                assert waiting + takes > MAX_QUEUE
                self.seen.add("full")

    @precondition(lambda self: self.pcm)
    @rule(pick=picks)
    def cancel(self, pick):
        request = list(self.pcm)[pick % len(self.pcm)]
        if not request.ended.is_set():
            self.cancelled.add(request)
        request.cancel()
        assert request.ended.is_set()

    @rule()
    def listen(self):
        for request in self.pcm:
            while request.unread_seconds:
                self.pcm[request] += request.take()

    @precondition(lambda self: self.living)
    @rule(pick=picks, steps=st.integers(1, 6), delivered=st.booleans())
    def work(self, pick, steps, delivered):
        link = self.living[pick % len(self.living)]
        for _ in range(steps):
            link.work()
            if delivered:
                link.deliver()

    @precondition(lambda self: self.living)
    @rule(pick=picks, killed=st.sampled_from([True, False]), last_words=st.booleans())
    def crash(self, pick, killed, last_words):
        link = self.living[pick % len(self.living)]
        if last_words or not link.commands:
            link.deliver()
        link.alive = False
        self.bury(link, killed)

    @rule(seconds=st.sampled_from([1, 1, 1, 31, TIMEOUT + 1]))
    def advance(self, seconds):
        """The longest wait passes every deadline, so all workers count as frozen."""
        self.clock.now += seconds
        self.deaths.update(list(self.pcm) if seconds > 1 else ())
        self.pool._supervisor.tick(self.clock.now)
        for link in list(self.links):
            link.deliver()  # From a killed worker too, whose late words must be ignored.
            if not link.alive:
                self.bury(link, killed=True)

    @precondition(lambda self: len(self.pcm) > 6)
    @rule()
    def drain(self):
        self.pool.drain()
        self.draining = True

    def bury(self, link, killed):
        self.deaths.update(request for request in self.pcm if not request.ended.is_set())
        self.links.remove(link)
        link.on_exit(Died("it is gone", killed))

    @invariant()
    def each_request_is_in_one_place(self):
        places = collections.Counter(list(self.pool._dispatcher.requests)) + self.endings
        assert places == collections.Counter(list(self.pcm))
        assert all(request.ended.is_set() == (request in self.endings) for request in self.pcm)
        for worker in self.pool._workers:
            assert sum(not request.is_stream for request, _ in worker.jobs.values()) <= BATCH
            assert worker.slots_taken().total() <= (2 * BATCH if worker.state == "ready" else 0)

    def teardown(self):
        """Left in peace, the pool finishes all that it accepted, and then holds nothing."""
        for _ in range(300):
            self.clock.now += 0.2
            self.pool._supervisor.tick(self.clock.now)
            for link in self.living:
                link.work()
                link.deliver()
            self.listen()
            busy = any(link.commands or link.engine.busy for link in self.living)
            if not busy and not self.pool._dispatcher.requests:
                break
        if self.pool.failure:
            self.pool.stop()
        assert self.endings == collections.Counter(list(self.pcm))
        for link in self.living:
            assert_holds_nothing(link.engine)
        for request, pcm in self.pcm.items():
            self.check_ending(request, pcm)

    def check_ending(self, request, pcm):
        asked = request.prepared.options
        assert (request.state is State.CANCELLED) >= (request in self.cancelled)
        if request.state is State.DONE:
            if not request.is_stream:
                pcm = b"".join(request._audio.read())
            assert read(np.frombuffer(pcm, "<i2") / 32768) == [Run(asked.text, TONES[asked.voice])]
            self.seen.add("done after a crash" if request.crashes else "done")
        else:
            assert request in self.cancelled or self.deaths[request], request.error
            assert not isinstance(request.error, EngineError) or request.crashes >= 2
            with pytest.raises(TTSError):
                request.take()
            self.seen.add(type(request.error))


@pytest.mark.parametrize("flags", [{"workers": 2}, {"workers": 1, "prefill_workers": 1}], ids=["direct", "prefill"])
def test_each_request_ends_once_and_nothing_is_held_when_idle(tones, monkeypatch, flags):
    clock, seen = SimpleNamespace(now=1.0), set()
    # Nothing may depend on real time, or the outcomes that are seen would differ from run to run.
    for module in pool_module, engine_module:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Cost, "observe", lambda *_: None)
    monkeypatch.setattr(pool_module, "EXIT_SECONDS", 0)
    monkeypatch.setattr(dispatcher, "PAUSE_AT", 0.2)
    monkeypatch.setattr(dispatcher, "RESUME_AT", 0.1)
    run_state_machine_as_test(
        lambda: AnyOrder(tones, clock, seen, flags),
        settings=settings(
            max_examples=20,
            stateful_step_count=30,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],  # Shrinking over real engines takes many minutes.
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert seen >= {"done", "done after a crash", "full", Cancelled, Unavailable}
