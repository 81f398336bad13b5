import weakref

import pytest
import torch

from tests import parity
from tests.engine.rig import Rig, bfloat16_products
from workerpool.engine.runtime import compilation
from workerpool.model.layers import Norm

pytestmark = pytest.mark.compiler


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.set_stance("default")
    torch.compiler.reset()


def operators_of_a_frame(rig):
    job = rig.add(**parity.options(parity.CASES[0]))
    while not rig.audio[job]:
        rig.step()
    with torch.profiler.profile() as profile:
        rig.step()
    rig.engine.cancel(job)
    return {event.name for event in profile.events()}


def test_nothing_compiles_while_serving_and_nothing_compiled_runs_eagerly():
    rig = Rig(parity.CHECKPOINT, parity.VOICES, no_compile=False)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert rig.engine.ready.mode == "compiled"
    for count in range(1, 9):  # Every batch size, then a prompt longer than any read.
        rig.add("word " * count, voice="alto", ddpm_steps=count + 6, max_frames=count)
    rig.add("Speaker 1: " + "A long script. " * 200 + "\nSpeaker 2: Yes.", voice=["bass", "tenor"], max_frames=2)
    rig.finish()
    assert len(rig.endings) == 9
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs

    inside_regions = {"aten::chunk"}
    assert not inside_regions & operators_of_a_frame(rig)
    assert inside_regions <= operators_of_a_frame(Rig(parity.CHECKPOINT, parity.VOICES))


def test_the_realtime_model_compiles_nothing_while_serving():
    with bfloat16_products():  # With no kernels of ours, the codec's blocks are compiled too.
        rig = Rig(parity.REALTIME_CHECKPOINT, parity.REALTIME_VOICES, no_compile=False)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert rig.engine.ready.mode == "compiled"
    for count in range(1, 9):  # Batches of every size, with and without text, and any number of frames at once.
        rig.add("word " * 4 * count, voice="wren", ddpm_steps=count + 6, max_frames=3 * count)
    rig.finish()
    assert [len(rig.audio[job]) // 6400 for job in range(8)] == list(range(3, 25, 3))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


def test_a_region_meets_dynamo_once_for_each_small_layout_and_keeps_no_input():
    class Mix(torch.nn.Module):
        weight = torch.arange(4.0)

        def forward(self, a, b):
            total = b * self.weight
            return total - a, total

    region = compilation.Region(Mix(), exact=True)
    with torch.profiler.profile() as profile:
        for rows, stride in [(3, 1), (2, 1), (3, 2), (compilation.FEW_ROWS + 1, 1)] * 2:
            a, b = torch.randn(rows, 4 * stride)[:, ::stride], torch.randn(rows, 4)
            torch.testing.assert_close(region(a, b), Mix()(a, b))
    assert sum(event.name.startswith("Torch-Compiled Region") for event in profile.events()) == 3 + 2
    region(a := torch.randn(5, 4), torch.randn(5, 4))
    held = weakref.ref(a)
    del a
    assert held() is None


def test_a_miscompiled_region_falls_back_with_a_warning(monkeypatch, caplog):
    forward = Norm.forward
    monkeypatch.setattr(Norm, "forward", lambda *args: forward(*args) * (1.1 if torch.compiler.is_compiling() else 1))
    rig, case = Rig(parity.CHECKPOINT, parity.VOICES, no_compile=False), parity.CASES[1]
    assert rig.engine.ready.mode == "eager"
    assert "differs from its eager form" in caplog.text
    assert parity.score(case, rig.say(**parity.options(case))) >= 60


def test_a_disabled_compiler_is_not_reported_as_compiled(caplog):
    with torch._dynamo.config.patch(disable=True):
        assert Rig(parity.CHECKPOINT, parity.VOICES, no_compile=False).engine.ready.mode == "eager"
    assert "Running eagerly" in caplog.text


def test_nan_is_a_mismatch():
    with pytest.raises(compilation.Mismatch):
        compilation.check_close("It", torch.tensor([torch.nan]), torch.ones(1), exact=False)
