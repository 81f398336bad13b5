"""The batch that follows from a machine's step times."""

from unittest import mock

import pytest

from tests.support import READBACK
from tools.rig import Rig
from workerpool.engine.runtime.trial import Trial, best_batch


@pytest.mark.parametrize(
    ("fixed", "each", "most", "batch"),
    [
        pytest.param(0.34, 0.075, 256, 32, id="the 1.5B on two cores"),
        pytest.param(0.055, 0.031, 256, 32, id="the 0.5B on two cores"),
        pytest.param(0.08, 0.004, 256, 128, id="many cores"),
        pytest.param(0.02, 0.004, 256, 32, id="a card that is bound by arithmetic"),
        pytest.param(0.003, 0.00003, 256, 256, id="an H100"),
        pytest.param(0.003, 0.00003, 85, 85, id="an H100 with little KV"),
        pytest.param(0.003, 0.00003, 8, 8, id="a small budget"),
    ],
)
def test_it_grows_while_that_pays_and_no_larger_size_is_run(fixed, each, most, batch):
    run = []
    assert best_batch(lambda rows: run.append(rows) or fixed + each * rows, 32, most) == batch
    assert max(run, default=0) <= batch


@pytest.mark.parametrize(
    ("is_cuda", "fixed", "each", "batch"), [(True, 0.02, 0.03, 4), (True, 0.003, 0.00003, 256), (False, 0.02, 0.03, 32)]
)
def test_on_cuda_only_the_times_decide(monkeypatch, is_cuda, fixed, each, batch):
    monkeypatch.setattr(Trial, "decode", lambda self, rows, steps: fixed + each * rows)
    monkeypatch.setattr(Trial, "prefill", lambda self, tokens: 0.001 * tokens)
    family = mock.Mock(**{"cache.blocks": 1000, "cache.kv.is_cuda": is_cuda})
    assert Trial(family, 256, 10).scheduler(choose_batch=True).batch == batch


def test_it_stops_where_frames_turn_out_slower_than_promised():
    assert best_batch(lambda rows: 0.01 if rows <= 32 else 0.01 * rows, 32, 256) == 64


@pytest.mark.parametrize(("each", "given", "batch"), [(1e-5, None, 64), (0.1, None, 32), (0.1, 40, 40)])
def test_a_worker_reports_its_batch_and_has_slots_for_it(tones, monkeypatch, each, given, batch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setattr(Trial, "decode", lambda self, rows, steps: 0.003 + each * rows)
    rig = Rig(READBACK, tones, batch_per_worker=given, no_compile=True)
    assert rig.engine.ready.batch == rig.engine.scheduler.batch == batch
    jobs = [rig.add("Hi.", voice="a", max_frames=1) for _ in range(2 * batch)]
    rig.finish()
    assert all(rig.audio[job] for job in jobs)
