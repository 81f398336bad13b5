"""What a machine with no GPU can prove of the Triton kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import parity
from tools.parity_cases import CASES, CHECKPOINT, VOICES, options
from tools.rig import Rig, torch_products
from workerpool.engine.runtime import gpu_kernels
from workerpool.engine.runtime.trial import Trial
from workerpool.model import formats

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
# Bytes that one program may have. Cards of sm_86 and sm_89 run sm_80's kernels, with less than an A100's 163 KiB.
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}


@needs_triton
def test_the_kernels_pass_their_tests_under_the_interpreter():
    """In a process of its own, since Triton reads the variable once, as it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_kernels.py")]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(params=SHARED_MEMORY, ids="sm_{}".format)
def card(request, monkeypatch):
    """Launches go through Triton's own specialisation and compiler, for this target, and stop short of running."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    class Card:
        capability, kernels = request.param, set()

        def get_current_device(self):
            return f"sm_{self.capability}"  # Triton keeps its kernels by device.

        def get_current_stream(self, _):
            return None

        def get_current_target(self):
            return GPUTarget("cuda", self.capability, 32)

    def compile_only(kernel, grid):
        return lambda *args, **options: Card.kernels.add(kernel.run(*args, grid=grid, warmup=True, **options))

    monkeypatch.setattr(driver, "_active", Card())
    monkeypatch.setattr(JITFunction, "__getitem__", compile_only)
    return Card


def assert_compiled(card, count):
    """More kernels than `count` means that some batch size, length or address would compile while serving."""
    assert len(card.kernels) == count
    for kernel in card.kernels:
        assert kernel.asm["cubin"] and f".target sm_{card.capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[card.capability]
        assert "tf32" not in kernel.asm["ptx"]


def usual_type(card):
    return torch.float32 if card.capability < 80 else torch.bfloat16


def at_offset(offset, *shape, dtype=torch.float32):
    return torch.empty(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)


@needs_triton
@pytest.mark.parametrize(("heads", "size"), [(12, 128), (14, 64)])
def test_attention_compiles_once_for_any_batch_and_table(card, heads, size):
    from workerpool.model.gpu.attention import paged

    for rows, width, offset in ((1, 1, 0), (2, 16, 1), (16, 7, 2), (48, 256, 3), (512, 3, 0)):
        queries, kv = at_offset(offset, rows, heads, size, dtype=usual_type(card)), torch.empty(2, 3, 256, 2, size)
        positions = at_offset(offset, rows, width, dtype=torch.int64)[:, 0]
        paged(queries, kv.to(queries.dtype), positions, at_offset(offset, rows, width, dtype=torch.int32))
    assert_compiled(card, 2)


@needs_triton
@pytest.mark.parametrize("width", [32, 2048])
def test_the_codec_compiles_once_for_any_batch_and_time(card, width):
    from workerpool.model.gpu.codec import mix

    vectors = torch.empty(width), torch.empty(7, width), torch.empty(width)
    for rows, time, offset in ((1, 1, 0), (16, 3, 1), (3, 16, 2)):
        mix(at_offset(offset, rows, time, width), at_offset(offset, rows, 6, width), *vectors, 1e-5)
    assert_compiled(card, 1)


@needs_triton
def test_the_product_compiles_nothing_that_start_up_has_not(card):
    from workerpool.model.gpu.product import multiply

    def run(rows, offset):
        for stored in (torch.int8, torch.bfloat16) if card.capability < 80 else (torch.int8,):
            weight, x = torch.empty(64, 64, dtype=stored), at_offset(offset, rows, 64, dtype=usual_type(card))
            multiply(x, weight.view(torch.uint8), stored, torch.empty(64), torch.empty(64), rows)

    fewest = 1
    for limit in gpu_kernels.ROW_LIMITS:
        run(limit, 0)
        count = len(card.kernels)
        for rows in range(fewest, limit):
            run(rows, rows % 3)
        assert_compiled(card, count)
        fewest = limit + 1
    assert card.kernels


def test_without_triton_the_kernels_are_left_out_and_the_engine_speaks(monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith("workerpool.model.gpu.")]:
        monkeypatch.delitem(sys.modules, name)
    with torch_products(torch.float32):
        rig, case = Rig(CHECKPOINT, VOICES, no_compile=True), CASES[1]
    monkeypatch.setitem(sys.modules, "triton", None)
    assert gpu_kernels.choose(rig.family, Trial(rig.family, 2, 2), 1e-3) == []
    assert caplog.text.count("kernel is left out: ") == 2 and "triton" in caplog.text
    assert parity.score(case, rig.say(**options(case))) >= 60


def test_a_large_matrix_is_widened_in_pieces(monkeypatch):
    monkeypatch.setattr(formats, "WIDENED_AT_ONCE", 64 * 8)
    x, weight, ones = torch.arange(24.0).view(3, 8), (torch.arange(1200) % 101).view(150, 8), torch.ones(150)
    with torch.profiler.profile() as profile:
        y = formats.multiply(x, weight.to(torch.int8), 2 * ones, ones)
    assert torch.equal(y, 2 * x @ weight.float().T + 1)
    assert [event.name for event in profile.events()].count("aten::linear") == 3
