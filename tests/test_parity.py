"""Upstream's audio, through /tts."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests import parity
from tests.support import Daemon, until
from tools import parity_cases

LAYOUTS = {"untied": parity.untied, "transformers": parity.transformers_layout}


@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=pytest.mark.compiler)])
@pytest.mark.parametrize("layout", ["original", *LAYOUTS, "realtime"])
def test_every_case_alone_and_in_a_mixed_batch(layout, mode, tmp_path):
    model, voices, cases = parity_cases.CHECKPOINT, parity_cases.VOICES, parity_cases.CASES
    if layout == "realtime":
        model, voices, cases = (
            parity_cases.REALTIME_CHECKPOINT,
            parity_cases.REALTIME_VOICES,
            parity_cases.REALTIME_CASES,
        )
    elif layout in LAYOUTS:
        model = parity_cases.rewritten(tmp_path, LAYOUTS[layout])
    flags = "--voices", voices, "--batch_per_worker", 8
    with Daemon(*flags, model=model, compiled=mode == "compiled") as daemon:

        def score(case):
            reply = daemon.tts(**parity_cases.options(case))
            assert (reply.status, reply.headers["X-Finish-Reason"]) == (200, "stop")
            return parity.score(case, reply.body)

        assert daemon.health()["worker_states"][0]["mode"] == mode
        worker = psutil.Process(daemon.health()["worker_states"][0]["pid"])
        with ThreadPoolExecutor(len(cases)) as threads:
            worker.suspend()  # So that it finds all the cases waiting.
            scores = threads.map(score, cases)
            until(lambda: daemon.health()["queue_size"] == len(cases))
            worker.resume()
            assert min(scores) >= 60
        metrics = dict(
            line.split()
            for line in daemon.call("/metrics").body.decode().splitlines()
            if "_batch_size_" in line and "#" not in line
        )
        assert float(metrics["workerpool_batch_size_sum"]) > 2 * float(metrics["workerpool_batch_size_count"])
        assert min(map(score, cases)) >= 60


def test_without_a_compiler_it_warns_and_still_speaks_right(tmp_path):
    env = {"CXX": str(tmp_path / "missing"), "XDG_CACHE_HOME": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with Daemon("--voices", parity_cases.VOICES, model=parity_cases.CHECKPOINT, compiled=True, env=env) as daemon:
        assert daemon.health()["worker_states"][0]["mode"] == "eager"
        assert "Running eagerly" in daemon.log
        assert "Install g++" in daemon.log
        assert parity.score(parity_cases.CASES[2], daemon.tts(**parity_cases.options(parity_cases.CASES[2])).body) >= 60
