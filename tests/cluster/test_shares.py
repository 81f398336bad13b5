"""What a worker asks of Ray. These start no cluster."""

import sys

import pytest

from workerpool import SetupError, TTSServer
from workerpool.pool.ray.shares import demand, settle
from workerpool.pool.supervisor import plan_workers
from workerpool.settings import Settings

CPUS, GPUS = {"CPU": 16}, {"CPU": 16, "GPU": 2}


@pytest.mark.parametrize(
    ("flags", "node", "wanted", "device", "sharers"),
    [
        ({}, CPUS, {"CPU": 1}, "cpu", 1),
        ({"workers": 8, "ray_cpus": 5}, CPUS, {"CPU": 5}, "cpu", 3),
        ({"ray_cpus": 8, "ray_roles": True}, CPUS, {"CPU": 8, "direct": 1}, "cpu", 2),
        ({"device": "cpu", "memory_per_worker": 0.5}, GPUS, {"CPU": 1}, "cpu", 1),
        ({"workers": 8}, GPUS, {"CPU": 1, "GPU": 1}, "cuda:0", 1),
        ({"workers": 8, "memory_per_worker": "8GiB"}, GPUS, {"CPU": 1, "GPU": 1}, "cuda:0", 1),
        ({"workers": 8, "memory_per_worker": 0.3, "device": "cuda"}, GPUS, {"CPU": 1, "GPU": 0.3}, "cuda:0", 3),
    ],
)
def test_a_workers_share(flags, node, wanted, device, sharers):
    start = plan_workers(Settings.checked(ray="auto", **flags))[-1].start
    assert demand(start, node) == wanted
    settled = settle(start, wanted, node)
    assert (settled.device, settled.sharers) == (device, sharers)


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"ray": "local"}, "neither HOST:PORT nor auto"), ({"ray": "auto", "device": "cuda:1"}, "Ray chooses")],
)
def test_flags_that_ray_cannot_follow(flags, message):
    with pytest.raises(SetupError, match=message):
        Settings.checked(**flags)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("workerpool.pool.ray.RELAY_COMMAND", ("false",))  # Ray must never start out here.
    with pytest.raises(SetupError, match=r"pip install '\.\[ray\]'"):
        TTSServer(ray="auto").start()
