import pytest
import torch

from tests import parity
from tools import parity_cases
from tools.rig import Rig, torch_products
from workerpool.engine.runtime import compilation
from workerpool.model import native
from workerpool.model.layers import Norm

pytestmark = pytest.mark.compiler


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.set_stance("default")
    torch.compiler.reset()


@pytest.fixture
def as_on_a_gpu():
    """Without our CPU kernels, torch.compile takes their place."""
    with torch_products(torch.float32):
        yield


def operators_of_a_frame(rig):
    job = rig.add(**parity_cases.options(parity_cases.CASES[0]))
    while not rig.audio[job]:
        rig.step()
    with torch.profiler.profile() as profile:
        rig.step()
    rig.engine.cancel(job)
    return {event.name for event in profile.events()}


def test_nothing_compiles_while_serving_and_nothing_compiled_runs_eagerly(as_on_a_gpu):
    rig = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES)
    assert parity.score(parity_cases.CASES[1], rig.say(**parity_cases.options(parity_cases.CASES[1]))) >= 60
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert rig.engine.ready.mode == "compiled"
    for count in range(1, 9):  # Every batch size, then a prompt longer than any read.
        rig.add("word " * count, voice="alto", ddpm_steps=count + 6, max_frames=count)
    rig.add("Speaker 1: " + "A long script. " * 200 + "\nSpeaker 2: Yes.", voice=["bass", "tenor"], max_frames=2)
    rig.finish()
    assert len(rig.endings) == 10
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs

    inside_regions = {"aten::chunk"}
    assert not inside_regions & operators_of_a_frame(rig)
    assert inside_regions <= operators_of_a_frame(Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, no_compile=True))


def test_the_realtime_model_compiles_nothing_while_serving():
    with torch_products(torch.bfloat16):
        rig = Rig(parity_cases.REALTIME_CHECKPOINT, parity_cases.REALTIME_VOICES)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert rig.engine.ready.mode == "compiled"
    for count in range(1, 9):  # Batches of every size, with and without text, and any number of frames at once.
        rig.add("word " * 4 * count, voice="wren", ddpm_steps=count + 6, max_frames=3 * count)
    rig.finish()
    assert [len(rig.audio[job]) // 6400 for job in range(8)] == list(range(3, 25, 3))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize(
    ("model", "voices", "case"),
    [
        (parity_cases.CHECKPOINT, parity_cases.VOICES, parity_cases.CASES[1]),
        (parity_cases.REALTIME_CHECKPOINT, parity_cases.REALTIME_VOICES, parity_cases.REALTIME_CASES[0]),
    ],
)
def test_on_a_cpu_no_layer_runs_in_torch_even_for_a_brief_job(model, voices, case):
    def operators(rig):
        with torch.profiler.profile() as profile:
            rig.say(**parity_cases.options(case), max_frames=3)
        return {event.name for event in profile.events()}

    in_layers, rig = {"aten::silu", "aten::gelu", "aten::scaled_dot_product_attention"}, Rig(model, voices, brief=True)
    assert rig.engine.ready.mode == "compiled"
    assert not in_layers & operators(rig)
    assert in_layers <= operators(Rig(model, voices, no_compile=True))


def test_a_brief_job_does_not_wait_for_torch_compile(as_on_a_gpu):
    assert Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, brief=True).engine.ready.mode == "eager"


@pytest.mark.parametrize("part", [native.NativeStack, native.NativeHead, native.NativeCodec])
def test_a_wrong_native_part_falls_back_with_a_warning(part, monkeypatch, caplog):
    call = part.__call__
    monkeypatch.setattr(part, "__call__", lambda self, x, *rest: call(self, x.flip(-1), *rest))
    rig, case = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES), parity_cases.CASES[1]
    assert rig.engine.ready.mode == "eager"
    assert "differs from its eager form" in caplog.text
    assert parity.score(case, rig.say(**parity_cases.options(case))) >= 60


def test_a_miscompiled_region_falls_back_with_a_warning(as_on_a_gpu, monkeypatch, caplog):
    forward = Norm.forward
    monkeypatch.setattr(Norm, "forward", lambda *args: forward(*args) * (1.1 if torch.compiler.is_compiling() else 1))
    rig, case = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES), parity_cases.CASES[1]
    assert rig.engine.ready.mode == "eager"
    assert "differs from its eager form" in caplog.text
    assert parity.score(case, rig.say(**parity_cases.options(case))) >= 60


def test_a_disabled_compiler_is_not_reported_as_compiled(as_on_a_gpu, caplog):
    with torch._dynamo.config.patch(disable=True):
        assert Rig(parity_cases.CHECKPOINT, parity_cases.VOICES).engine.ready.mode == "eager"
    assert "Running eagerly" in caplog.text


def test_nan_is_a_mismatch():
    with pytest.raises(compilation.Mismatch):
        compilation.check_close("It", torch.tensor([torch.nan]), torch.ones(1), tolerance=1)
