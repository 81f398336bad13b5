"""The real cache, scheduler and families on very few blocks, with commands in an order that Hypothesis picks."""

import collections
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.engine.blocks import kv_blocks
from tests.support import READBACK, REALTIME_READBACK, REALTIME_VOICES, TONES
from tools.readback import Run, read
from tools.rig import Rig
from workerpool.engine import engine
from workerpool.engine.scheduling import admission
from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.sequence import State
from workerpool.messages import Append, Turn

TEXT = "So it goes, and on it goes, till every word of it is said"
picks = st.integers(0, 11)


class Commands(RuleBasedStateMachine):
    def __init__(self, rig, voices, seen):
        super().__init__()
        self.rig, self.engine, self.voices, self.seen = rig, rig.engine, voices, seen
        self.wanted, self.unsent = {}, {}

    def pick(self, number):
        return list(self.engine.sequences)[number % len(self.engine.sequences)]

    @precondition(lambda self: len(self.engine.sequences) < 8)
    @rule(size=st.sampled_from([2, 21, 36, 57]), voice=picks, listener=st.booleans(), is_open=st.booleans())
    def add(self, size, voice, listener, is_open):
        """These checkpoints take a frame or more for each byte, so the longer texts outgrow what they are given."""
        text, (name, hz) = TEXT[:size], list(self.voices.items())[voice % len(self.voices)]
        is_open &= self.rig.model.takes_pieces
        fields = {"turns": [Turn(0, "")], "final": False} if is_open else {}
        job = self.rig.add(text, voice=name, listener=listener, ddpm_steps=1, max_frames=10**6, **fields)
        self.wanted[job] = Run(text.strip(), hz)
        self.unsent |= {job: text} if is_open else {}

    @precondition(lambda self: self.unsent)
    @rule(pick=picks, size=st.integers(0, 40))
    def append(self, pick, size):
        job = list(self.unsent)[pick % len(self.unsent)]
        text = self.unsent.pop(job)
        self.engine.append(Append(job, text[:size], size >= len(text), 10**6))
        self.unsent |= {job: text[size:]} if size < len(text) else {}

    @precondition(lambda self: self.engine.sequences)
    @rule(pick=picks, paused=st.booleans())
    def pause(self, pick, paused):
        self.engine.pause(self.pick(pick), paused)

    @precondition(lambda self: len(self.engine.sequences) > 2)
    @rule(pick=picks)
    def cancel(self, pick):
        job = self.pick(pick)
        self.seen.add("cancelled")
        self.engine.cancel(job)
        del self.wanted[job]

    @rule(steps=st.sampled_from([1, 3, 15]))
    def run(self, steps):
        for _ in range(steps):
            self.rig.step()
            self.no_block_has_two_owners()

    @invariant()
    def no_block_has_two_owners(self):
        cache, held = self.engine.cache, [each.blocks for each in self.engine.sequences.values() if each.blocks]
        shared = [table for prefix in cache._prefixes.values() for table in prefix.tables]
        owners = collections.Counter(itertools.chain(cache._free, *shared, *(each.owned for each in held)))
        assert owners == collections.Counter(range(cache.blocks))
        self.seen |= {each.state for each in self.engine.sequences.values()}

    def teardown(self):
        """Those that can run all end, even beside those that never go on. Then the rest do."""
        self.finish()
        assert all(each.is_idle for each in self.engine.sequences.values())
        while self.unsent:
            self.append(0, len(TEXT))
        for job in self.engine.sequences:
            self.engine.pause(job, False)
        self.finish()
        assert (self.engine.cache.available, len(self.engine.slots.free)) == (self.engine.cache.blocks, 8)
        for job, wanted in self.wanted.items():
            assert self.rig.endings[job].ending == "stop"
            assert read(np.frombuffer(self.rig.audio.pop(job), "<i2") / 32768) == [wanted]

    def finish(self):
        for _ in range(2000):
            if not self.engine.busy:
                return
            self.run(1)
        pytest.fail("it makes no progress")


@pytest.mark.parametrize("is_async", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("family", ["longform", "realtime"])
def test_every_sequence_ends_with_its_own_words_and_every_block_comes_back(family, is_async, tones, monkeypatch):
    realtime, seen, clock = family == "realtime", set(), itertools.count()
    with kv_blocks(36):
        rig = Rig(*((REALTIME_READBACK, REALTIME_VOICES) if realtime else (READBACK, tones)), batch_per_worker=4)
    rig.family.is_async = is_async
    # Nothing may depend on real time, or the orders that are tried would differ from run to run.
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=lambda: next(clock) / 500))
    monkeypatch.setattr(Cost, "observe", lambda *_: None)
    rig.engine.scheduler.prefill, rig.engine.scheduler.decode = Cost(1e-3, 1e-4), Cost(0.02, 0.04)
    grow = admission.grow

    def watched_grow(batch, sequences, cache):
        before = sum(bool(each.blocks) for each in sequences)
        kept = grow(batch, sequences, cache)
        seen.update(["outgrown"] * (before > sum(bool(each.blocks) for each in sequences)))
        return kept

    monkeypatch.setattr(admission, "grow", watched_grow)
    voices = {"hz200": 200, "hz800": 800, "hz3200": 3200} if realtime else TONES
    run_state_machine_as_test(
        lambda: Commands(rig, voices, seen),
        settings=settings(
            max_examples=10,
            stateful_step_count=30,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],  # Shrinking over a real engine takes many minutes.
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert seen >= {"outgrown", "cancelled", State.WAITING, State.PAUSED, State.DECODE}
    assert (State.WAITING_FOR_TEXT in seen) == realtime
