"""`--device auto` on a machine with several cards, and the batch that each worker reports."""

import argparse
import os
import sys

import msgspec
import pytest
import torch

from tests.pool.puppets import Puppets
from tests.support import Daemon, heard
from workerpool.cli import say
from workerpool.messages import CannotStart, Card
from workerpool.model import kernels
from workerpool.pool import Pool, gpus
from workerpool.settings import Settings

THREE = ["cuda:0", "cuda:2", "cuda:3"]


@pytest.fixture
def four_cards(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\nprintf 'A\\nB\\nC\\nD\\n'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def one_is_too_old(four_cards, monkeypatch):
    probe_finds(monkeypatch, Card("cuda:0"), Card("cuda:1", problem="it is too old"), Card("cuda:2"), Card("cuda:3"))


def probe_finds(monkeypatch, *cards):
    answer = msgspec.json.encode(cards).decode()
    monkeypatch.setattr(gpus, "PROBE_COMMAND", ("printf", f"A library's greeting\n{answer}\n"))


def devices(pool):
    return [worker.device for worker in pool.health().worker_states]


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({}, THREE),
        ({"workers": 2}, THREE[:2]),
        ({"workers": 4}, [*THREE, "cuda:0"]),
        ({"workers": 2, "prefill_workers": 1}, THREE),
        ({"workers": 1}, ["auto"]),
        ({"device": "cuda"}, ["cuda"]),
        ({"ray": "auto"}, ["auto"]),
        ({"model": "piper"}, ["auto"]),
    ],
)
def test_auto_takes_every_card_that_works(one_is_too_old, caplog, flags, wanted):
    assert devices(Pool(Settings.checked(**flags))) == wanted
    assert ("cannot use cuda:1: it is too old" in caplog.text) == (len(wanted) > 1)


@pytest.mark.parametrize(
    ("free", "total", "workers", "wanted"),
    [
        pytest.param(5000, 24000, 2, ["cuda:1", "cuda:1"], id="nearly full"),
        pytest.param(5000, 24000, None, ["cuda:1", "cuda:0"], id="tried if workers are not counted"),
        pytest.param(7900, 8000, 2, ["cuda:1", "cuda:0"], id="small but empty"),
        pytest.param(20000, 80000, 3, ["cuda:1", "cuda:0", "cuda:1"], id="busy but large"),
    ],
)
def test_counted_workers_avoid_a_full_card(four_cards, monkeypatch, caplog, free, total, workers, wanted):
    probe_finds(monkeypatch, Card("cuda:1", 23000, 24000), Card("cuda:0", free, total))
    assert devices(Pool(Settings(workers=workers))) == wanted
    assert ("passes over cuda:0: only 4.9 GiB" in caplog.text) == ("cuda:0" not in wanted)


def test_say_takes_one_card(one_is_too_old):
    pool, _ = say._local(argparse.Namespace(), {"text": "Hi.", "voice": None}, piped=False)
    assert devices(pool) == ["auto"]


def test_cards_that_cannot_be_listed_leave_the_choice_to_one_worker(four_cards, monkeypatch, caplog):
    monkeypatch.setattr(gpus, "PROBE_COMMAND", (sys.executable, "-c", "raise SystemExit(3)"))
    assert devices(Pool(Settings())) == ["auto"]
    assert "could not be listed" in caplog.text


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a torch that is built without CUDA")
def test_with_a_cpu_build_of_torch_it_says_so_once_and_health_names_what_runs(four_cards, tones):
    with Daemon("--voices", tones) as daemon:
        assert heard(daemon.tts("Hi.", voice="a").body) == [("a", "Hi.")]
        [worker] = daemon.health()["worker_states"]
    assert (worker["device"], worker["batch"], worker["kernels"]) == ("cpu", 32, [kernels.best().target])
    assert (daemon.log.count("is built without CUDA"), "could not be listed" in daemon.log) == (1, False)


def test_a_card_on_which_the_model_does_not_fit_is_left_out_for_good(caplog):
    pool = Puppets(gpus=THREE, warm=False)
    pool.say(pool.workers[0], CannotStart("the model does not fit"))
    pool.wait(0)
    request = pool.submit()
    pool.wait(60)
    assert [worker.state for worker in pool.workers] == ["stopped", "ready", "ready"]
    assert (pool.supervisor.failure, pool.holder(request).id) == (None, 1)
    assert "goes on without cuda:0: the model does not fit" in caplog.text


@pytest.mark.parametrize(("flags", "failing"), [({}, 3), ({"workers": 3}, 1)])
def test_the_last_card_and_workers_that_were_asked_for_are_not_left_out(flags, failing):
    pool = Puppets(gpus=THREE, warm=False, **flags)
    for worker in pool.workers[:failing]:
        pool.say(worker, CannotStart("the model does not fit"))
    assert "the model does not fit" in pool.supervisor.failure.message


def test_the_pool_gets_ready_without_the_card_that_was_left_out(one_is_too_old, monkeypatch):
    class Link:
        def __init__(self, start, on_events, on_exit):
            self.kill = lambda: None
            replies.append(lambda: on_events([CannotStart("no") if start.device == "cuda:2" else Puppets().ready]))

    replies = []
    monkeypatch.setattr("workerpool.pool.pool.ProcessLink", Link)
    pool = Pool(Settings())
    pool._supervisor.tick(1)
    for reply in replies:
        assert not pool.wait_ready(0)
        reply()
    assert pool.wait_ready(0)
    assert [worker.id for worker in pool.health().worker_states] == [0, 2]


@pytest.mark.parametrize(("flags", "held"), [({}, [3, 48]), ({"batch_per_worker": 8}, [6, 6])])
def test_each_worker_is_filled_to_its_own_batch(flags, held):
    pool = Puppets(workers=2, warm=False, **flags)
    for worker, batch in zip(pool.workers, (4, 64), strict=True):
        pool.say(worker, msgspec.structs.replace(pool.ready, batch=batch))
    pool.submit("A line. [pause 1s] " * 100)
    assert [len(worker.jobs) for worker in pool.workers] == held
