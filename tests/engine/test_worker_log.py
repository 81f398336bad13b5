"""A real worker logs INFO lines only if its front does."""

import logging

import pytest

from tools import parity_cases
from workerpool import TTSServer
from workerpool.model import kernels


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING])
def test_a_worker_says_how_it_runs_unless_its_front_is_quiet(level, caplog, capfd):
    if not (ours := kernels.best()) or ours.target == "portable":
        pytest.skip("needs an x86 CPU with AVX2")
    caplog.set_level(level, "workerpool")
    with TTSServer(model_path=str(parity_cases.CHECKPOINT), device="cpu", quantize="w8a8", batch_per_worker=1):
        pass
    assert ("runs in 8 bits" in capfd.readouterr().err) == (level == logging.INFO)
