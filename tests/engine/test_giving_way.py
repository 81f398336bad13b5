"""A stream that gives up its slot, or its blocks, goes on with the same audio."""

import pytest

from tests.engine.blocks import kv_blocks
from tests.engine.test_engine import each_family, said, snr
from tests.support import READBACK
from tools import parity_cases
from tools.rig import Rig
from workerpool.engine.scheduling import admission
from workerpool.engine.scheduling.costs import Cost
from workerpool.messages import Hold, Refused

CHAPTER = "A chapter that goes on and on and on. " * 2 + "The end."  # Two of these do not fit in 40 blocks.


@each_family
@pytest.mark.parametrize("is_async", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_three_streams_take_turns_in_two_slots_and_each_has_the_audio_that_it_has_alone(model, voices, cases, is_async):
    rig = Rig(model, voices, batch_per_worker=1)
    rig.family.is_async, engine = is_async, rig.engine
    options = [parity_cases.options(cases[1]) | {"max_frames": 20, "seed": seed} for seed in range(3)]
    alone = [rig.say(**each) for each in options]
    jobs, moved = [rig.add(**each) for each in options], set()
    for turn in range(1000):
        for job in jobs:
            engine.pause(job, job != jobs[turn // 2 % 3])
        if engine.busy:
            rig.step()
        moved |= {job for job, each in engine.sequences.items() if each.frames and each.slot < 0}
    assert len(moved) >= 2
    assert min(snr(wanted, rig.audio[job]) for wanted, job in zip(alone, jobs, strict=True)) > 70
    assert (len(engine.slots.free), engine._saved_slots) == (2, {})


def test_a_stream_that_has_become_batch_work_gives_its_blocks_to_a_new_listener(tones):
    with kv_blocks(40):
        rig = Rig(READBACK, tones, batch_per_worker=4)
    download = rig.add(CHAPTER, voice="a", listener=True)
    while len(rig.audio[download]) < 60 * 6400:
        rig.step()
    rig.engine.hold(Hold(download, listener=False, buffered_seconds=8))
    listener = rig.add(CHAPTER, voice="b", listener=True)
    while listener not in rig.endings:
        rig.step()
    assert len(rig.audio[download]) == 60 * 6400
    rig.finish()
    assert said(rig.audio[download]) == said(rig.audio[listener]) == CHAPTER


def test_time_spent_paused_is_not_starvation_so_a_stream_that_goes_on_still_gives_way(tones, monkeypatch):
    with kv_blocks(40):
        rig = Rig(READBACK, tones, batch_per_worker=4)
    engine, download = rig.engine, rig.add(CHAPTER, voice="a")
    while not rig.audio[download]:
        rig.step()
    engine.pause(download, True)
    listener = rig.add(CHAPTER, voice="b", listener=True)
    rig.step()
    engine.sequences[download].served_at -= 3600
    monkeypatch.setattr(admission, "STARVED_SECONDS", 1800)
    engine.pause(download, False)
    rig.step()
    assert (bool(engine.sequences[listener].blocks), engine.sequences[download].blocks) == (True, None)


def test_a_live_listener_takes_blocks_even_from_batch_work_that_has_starved(tones):
    with kv_blocks(40):
        rig = Rig(READBACK, tones, batch_per_worker=4)
    book = rig.add(CHAPTER, voice="a")
    rig.step()
    rig.engine.sequences[book].starved = True
    listener = rig.add(CHAPTER, voice="b", listener=True, live=True)
    rig.step()
    assert rig.engine.sequences[listener].blocks


def test_a_live_listener_who_does_not_fit_beside_the_others_is_refused_at_once(tones):
    with kv_blocks(40):
        rig = Rig(READBACK, tones, batch_per_worker=4)
    live = {"listener": True, "live": True, "refusable": True}
    first, second, short = (
        rig.add(text, voice=voice, **live) for text, voice in zip((CHAPTER, CHAPTER, "Hi."), "aba", strict=True)
    )
    rig.step()
    assert [event for event in rig.events if isinstance(event, Refused)] == [Refused(second)]
    rig.finish()
    assert [said(rig.audio[job]) for job in (first, short)] == [CHAPTER, "Hi."]


@each_family
def test_an_idle_worker_that_was_timed_on_a_busy_machine_corrects_its_pace(model, voices, cases):
    rig = Rig(model, voices, batch_per_worker=1)
    engine, options = rig.engine, parity_cases.options(cases[1]) | {"max_frames": 5}
    before = rig.say(**options)
    engine.scheduler.prefill, engine.scheduler.decode = Cost(1e4, 1e4), Cost(1e4, 1e4)
    job = rig.add(**options)
    assert engine.measure() == []
    engine.cancel(job)
    [stats] = engine.measure()
    assert stats.pace.seconds(1) < 100
    assert snr(before, rig.say(**options)) > 70
