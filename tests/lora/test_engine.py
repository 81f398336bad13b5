"""Adapters through the engine's caches, formats, graphs and checks. It needs only torch and safetensors."""

import math

import pytest
import torch

from tests.engine.test_graphs import capture, few_graphs  # noqa: F401
from tests.lora.saved import decibels, factors, in_one_batch, two_adapters, write
from tools import parity_cases
from tools.rig import Rig, torch_products
from workerpool.engine.check.examine import inspect
from workerpool.engine.program import Program
from workerpool.engine.runtime import compilation, memory
from workerpool.engine.runtime.trial import Trial
from workerpool.engine.scheduling.admission import _swap_out
from workerpool.errors import SetupError
from workerpool.messages import Prefilled, Start, Stats
from workerpool.model import kernels
from workerpool.model.formats import TorchFormat
from workerpool.model.longform import LongForm
from workerpool.model.placement import Placement
from workerpool.model.source import open_adapters, open_model
from workerpool.model.weights import Weights
from workerpool.settings import Settings

REQUEST = parity_cases.options(parity_cases.CASES[1]) | {
    "text": "Speaker 1: Hi.\nSpeaker 2: No.",
    "max_frames": 6,
    "ddpm_steps": 4,
}
MIXED = [REQUEST | {"lora": lora, "solver": solver} for solver in ("ode", "sde") for lora in ("heavy", None, "light")]


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return two_adapters(tmp_path_factory.mktemp("adapters"))


def load(lora, *arguments, **settings):
    return Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, *arguments, lora=lora, **settings)


@pytest.fixture(scope="module")
def wanted(lora):
    """Each of MIXED alone, on an engine that has only its own adapter."""
    rigs = {name: load({name: lora[name]} if name else {}) for name in (None, *lora)}
    audio = [rigs[request["lora"]].say(**request) for request in MIXED]
    assert max(decibels(one, other) for at, one in enumerate(audio) for other in audio[:at]) < 25
    return audio


def worst(wanted, got):
    return min(decibels(*pair) for pair in zip(wanted, got, strict=True))


def first_frames(rig, wanted):
    """In dB. Later frames would show how the model amplifies rounding."""
    return worst([each[:6400] for each in wanted], in_one_batch(rig, [each | {"max_frames": 1} for each in MIXED]))


@pytest.mark.compiler
def test_other_adapters_change_no_bit_of_a_request_and_each_has_its_own_prefix(lora, wanted):
    rig = load(lora)
    assert in_one_batch(rig, MIXED) == in_one_batch(rig, MIXED[::-1])[::-1] == wanted
    stats = [event for event in rig.events if isinstance(event, Stats)]
    assert (sum(each.cache_misses for each in stats), sum(each.cache_hits for each in stats)) == (3, 9)


def test_parts_that_were_saved_untrained_are_not_copied(lora):
    model = load(lora).family.model
    for variants in model.heads, model.acoustic_connectors, model.semantic_connectors:
        assert variants.of(0) is variants.of(1) is not variants.of(2)


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("settings", "least"),
    [({"dtype": "bfloat16"}, 30), ({"quantize": "int8"}, 28), ({"quantize": "w8a8"}, 20), ({"sharers": 2}, 60)],
)
def test_every_format_is_compiled_and_near_even_with_converted_weights_in_the_cache(lora, wanted, settings, least):
    if settings.get("quantize") == "w8a8" and kernels.best().target == "portable":
        pytest.skip("needs an x86 CPU")
    rig = load(lora, **settings)
    assert rig.engine.ready.mode == "compiled"
    assert first_frames(rig, wanted) > least


def test_the_arithmetic_of_a_gpu_stays_near(lora, wanted):
    with torch_products(torch.bfloat16):
        assert first_frames(load(lora, no_compile=True), wanted) > 22


def test_an_adapter_that_would_overflow_into_every_row_is_refused(lora, tmp_path):
    diverged = write(tmp_path, {name: 1e7 * t if "lora_B" in name else t for name, t in factors().items()})
    with pytest.raises(SetupError, match=r"--lora diverged: its weights are too large for torch\.float16"):
        load(lora | {"diverged": diverged}, dtype="float16", no_compile=True)


def test_swapping_out_at_every_step_changes_nothing(lora, wanted):
    rig = load(lora)
    jobs = [rig.add(**each) for each in MIXED]
    while rig.engine.busy:
        for sequence in rig.engine.sequences.values():
            if sequence.blocks and any(sequence.lengths):
                _swap_out(sequence, rig.engine.cache)
        rig.step()
    assert worst(wanted, [rig.audio[job] for job in jobs]) >= 60


def test_work_from_a_prefill_worker_keeps_its_adapter(lora, wanted):
    in_one_batch(prefill := load(lora, "prefill"), MIXED)
    handed = {event.id: event.kv for event in prefill.events if isinstance(event, Prefilled)}
    requests = [each | {"kv": handed[job]} for job, each in enumerate(MIXED)]
    assert worst(wanted, in_one_batch(load(lora, "decode"), requests)) >= 60


def as_on_a_gpu(lora):
    with torch_products(torch.float32):
        rig = load(lora, batch_per_worker=len(MIXED), no_compile=True)
    rig.family.is_async = True
    return rig


@pytest.mark.usefixtures("few_graphs")
def test_graphs_of_frames_and_prompts_replay_any_mix(lora, wanted, monkeypatch):
    rig = as_on_a_gpu(lora)
    assert capture(rig, steps=4) and rig.family.prefill_program.graphs
    monkeypatch.setattr(Program, "run_directly", None)
    assert worst(wanted, in_one_batch(rig, MIXED)) >= 60


@pytest.mark.compiler
@pytest.mark.usefixtures("few_graphs")
def test_what_the_warm_up_compiled_takes_any_mix(lora, wanted, caplog, monkeypatch):
    rig = as_on_a_gpu(lora)
    model = rig.family.model
    regions = [region for region in rig.family.regions if region not in model.decoder.blocks + model.semantic.blocks]
    try:
        # One row warms up only the first adapter, so the head of the second is first run while serving.
        assert compilation.compile_regions(regions, 1e-3, Trial(rig.family, 1, 2).warm_up)
        assert worst(wanted, in_one_batch(rig, MIXED)) >= 60
        assert capture(rig, how=lambda call: call, steps=4) and "left out" not in caplog.text
        assert worst(wanted, in_one_batch(rig, MIXED)) >= 60
        assert wrong_parts(rig, monkeypatch) == set()
    finally:
        torch.compiler.set_stance("default")
        torch.compiler.reset()


def wrong_parts(rig, monkeypatch):
    monkeypatch.setattr("workerpool.engine.check.examine.time_frames", lambda *_: [])
    return {part.name for part in inspect(rig.engine, rig.settings, [], lambda _: None).parts if not part.is_right}


def test_check_passes_and_sees_a_fault_in_one_adapter(lora, monkeypatch):
    rig = load(lora)
    assert wrong_parts(rig, monkeypatch) == set()
    rig.family.model.language.outputs[1].out.low_rank.up *= 2
    rig.family.model.heads.of(2).time_embeddings *= 2
    assert wrong_parts(rig, monkeypatch) == {"language model", "diffusion head of heavy"}


def test_the_memory_plan_counts_what_the_adapters_hold(lora):
    settings = Settings.checked(model=parity_cases.CHECKPOINT, lora=lora, batch_per_worker=1)
    checkpoint, tokenizer = open_model(settings.model)
    placement = Placement(torch.device("cpu"), torch.float32, TorchFormat(torch.float32, torch.float32))

    def planned_and_held(adapters):
        model = LongForm(Weights(checkpoint, placement), tokenizer.control_ids, adapters)
        tensors = [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
        held = sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())
        return memory.plan(
            Start(settings, "direct", "cpu", 1), placement, checkpoint, 2**34, 2**34, adapters
        ).bytes, held

    (planned, held), (base_planned, base_held) = map(planned_and_held, (open_adapters(settings, checkpoint), []))
    assert math.isclose(planned - base_planned, held - base_held, rel_tol=0.1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
class TestOnCuda:
    @pytest.fixture(autouse=True)
    def fresh_compiler(self):
        yield
        torch.compiler.set_stance("default")
        torch.compiler.reset()

    def on_cuda(self, lora, caplog, **settings):
        rig = load(lora, device="cuda", batch_per_worker=len(MIXED), **settings)
        assert rig.engine.ready.mode == "cuda_graph" and rig.family.prefill_program.graphs
        assert "Running eagerly" not in caplog.text and "graphs are left out" not in caplog.text
        return rig

    def test_compiled_graphs_serve_any_mix_as_the_cpu_does(self, lora, wanted, caplog, monkeypatch):
        longer = [each | {"ddpm_steps": 12} for each in MIXED]  # No graph holds so many steps.
        longer_on_cpu, rig = in_one_batch(load(lora, no_compile=True), longer), self.on_cuda(lora, caplog)
        with monkeypatch.context() as patch:
            patch.setattr(rig.family.frame_program, "run_directly", None)
            print(db := worst(wanted, in_one_batch(rig, MIXED)))
        assert db >= 60
        assert worst(longer_on_cpu, in_one_batch(rig, longer)) >= 60
        assert wrong_parts(rig, monkeypatch) == set()

    @pytest.mark.parametrize("quantize", ["none", "int8"])
    def test_bfloat16_stays_near(self, lora, wanted, caplog, quantize):
        rig = self.on_cuda(lora, caplog, dtype="bfloat16", quantize=quantize, no_compile=True)
        print(db := first_frames(rig, wanted))
        assert db > 22
