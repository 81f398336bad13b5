"""A stream that gives up its slot, or its blocks, goes on with the same audio."""

import pytest

from tests import parity
from tests.engine.rig import Rig, kv_blocks
from tests.engine.test_engine import each_family, said, snr
from tests.support import READBACK
from workerpool.messages import Hold


@each_family
@pytest.mark.parametrize("is_async", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_three_streams_take_turns_in_two_slots_and_each_has_the_audio_that_it_has_alone(model, voices, cases, is_async):
    rig = Rig(model, voices, batch_per_worker=1)
    rig.family.is_async, engine = is_async, rig.engine
    options = [parity.options(cases[1]) | {"max_frames": 20, "seed": seed} for seed in range(3)]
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
    text = "A chapter that goes on and on and on. " * 2 + "The end."
    download = rig.add(text, voice="a", listener=True)
    while len(rig.audio[download]) < 60 * 6400:
        rig.step()
    rig.engine.hold(Hold(download, listener=False, buffered_seconds=8))
    listener = rig.add(text, voice="b", listener=True)
    while listener not in rig.endings:
        rig.step()
    assert len(rig.audio[download]) == 60 * 6400
    rig.finish()
    assert said(rig.audio[download]) == said(rig.audio[listener]) == text
