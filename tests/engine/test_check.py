"""The comparisons of `workerpool check`, on real engines that are right, and that are broken after start-up."""

import functools
import math
from pathlib import Path

import pytest
import torch

from tests.engine.blocks import kv_blocks
from tests.engine.test_compilation import fresh_compiler  # noqa: F401
from tests.engine.test_graphs import as_on_a_gpu, capture, few_graphs  # noqa: F401
from tools import parity_cases
from tools.rig import Rig, torch_products
from workerpool.engine.check import timing
from workerpool.engine.check.examine import examine, inspect
from workerpool.engine.check.scores import BEST_DB, worst_db
from workerpool.messages import Start
from workerpool.model import attention, kernels, native
from workerpool.model.formats import Linear
from workerpool.settings import Settings

pytestmark = pytest.mark.compiler
CHECKPOINTS = {"longform": parity_cases.CHECKPOINT, "realtime": parity_cases.REALTIME_CHECKPOINT}
each_family = pytest.mark.parametrize("family", CHECKPOINTS)
each_format = pytest.mark.parametrize("quantize", ["none", "int8", "w8a8"])


@pytest.fixture(autouse=True)
def no_timing(monkeypatch):
    """Measuring the machine's limits takes seconds."""
    monkeypatch.setattr("workerpool.engine.check.examine.time_frames", lambda *_: [])


def load(family="longform", quantize="none", dtype="bfloat16"):
    if quantize == "w8a8" and kernels.best().target == "portable":
        pytest.skip("needs an x86 CPU")
    return Rig(CHECKPOINTS[family], Path(), quantize=quantize, dtype=dtype, batch_per_worker=2)


def findings_of(rig):
    return inspect(rig.engine, rig.settings, [], lambda _: None)


def wrong_parts(rig):
    findings = findings_of(rig)
    assert all(math.isfinite(part.db) for part in findings.parts)
    wrong = {part.name for part in findings.parts if not part.is_right}
    assert findings.ok == (not wrong)
    return wrong


@each_family
@each_format
def test_our_kernels_pass_in_every_format(family, quantize):
    assert wrong_parts(load(family, quantize)) == set()


@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_arithmetic_of_a_gpu_passes(family, dtype):
    with torch_products(dtype):
        rig = Rig(CHECKPOINTS[family], Path(), no_compile=True, batch_per_worker=1)
    rig.family.attention = attention.gathered
    assert wrong_parts(rig) == set()


@each_family
def test_compiled_parts_pass_and_nothing_compiles_again(family):
    with torch_products(torch.float32 if family == "longform" else torch.bfloat16):  # As test_compilation caches them.
        rig = Rig(CHECKPOINTS[family], Path())
    assert rig.engine.ready.mode == "compiled"
    assert wrong_parts(rig) == set()
    assert timing.Limit.measure(rig.family, 1).frame_bytes > 0


@each_family
def test_the_least_memory_is_enough_and_is_all_given_back(family):
    with kv_blocks(63):
        rig = Rig(CHECKPOINTS[family], Path(), batch_per_worker=32)
    assert findings_of(rig).ok
    assert [frame.rows for frame in timing.time_frames(rig.family, rig.engine.scheduler.batch, 1)] == [1, 8, 21]
    assert rig.family.cache.available == 63


def test_it_touches_no_more_of_the_kv_than_it_needs():
    """On a CPU the KV takes memory as it is touched, in huge pages."""
    rig = load()
    kv = rig.family.cache.kv.zero_()
    assert findings_of(rig).ok
    assert kv.shape[2] > 400 and not kv[:, :, 200:].any()


def forgets_its_state(forward, x, state):
    return forward(x, torch.zeros_like(state))


def keeps_its_state(forward, x, state):
    return forward(x, state)[0], state


def shares_one_state(forward, x, state):
    return forward(x, state[:1].expand_as(state))


def takes_every_rows_steps_as_the_first(forward, noise, hidden, cfg_scale, steps):
    return forward(noise, hidden, cfg_scale, steps[:1].expand_as(steps))


def reads_blocks_out_of_order(forward, x, layout, kv):
    return forward(x, layout._replace(tables=layout.tables.sort(1).values), kv)


def writes_to_the_wrong_position(forward, x, layout, kv):
    return forward(x, layout._replace(indices=layout.indices ^ 1), kv)


def spoils_its_last_row(forward, x, layout, kv):
    y = forward(x, layout, kv)
    return torch.cat([y[:-1], y[-1:].roll(1, 1)])


@each_format
def test_a_wrong_part_is_named_whatever_the_format(quantize, monkeypatch):
    rig = load(quantize=quantize)
    for attribute, name, fault in [
        ("decoder", "decoder", forgets_its_state),
        ("decoder", "decoder", shares_one_state),
        ("semantic", "semantic encoder", keeps_its_state),
        ("acoustic", "voice encoder", forgets_its_state),
        ("head", "diffusion head", takes_every_rows_steps_as_the_first),
        ("language", "language model", reads_blocks_out_of_order),
        ("language", "language model", writes_to_the_wrong_position),
        ("language", "language model", spoils_its_last_row),
    ]:
        module = getattr(rig.family.model, attribute)
        with monkeypatch.context() as patch:
            patch.setattr(module, "forward", functools.partial(fault, module.forward))
            assert wrong_parts(rig) == {name}, fault.__name__


@pytest.mark.parametrize(("quantize", "product"), [("int8", "products in int8"), ("w8a8", "products in w8a8")])
def test_an_8_bit_product_that_is_five_percent_off_is_wrong(quantize, product):
    rig = load(quantize=quantize)
    for linear in rig.family.model.language.modules():
        if isinstance(linear, Linear):
            linear.forward = lambda x, right=linear.forward: right(1.05 * x if len(x) == 2 else x)
    assert product in wrong_parts(rig)


@pytest.mark.parametrize(
    "fault", [lambda at: (at - 1).clamp(min=0), lambda at: at.clamp(max=255), lambda at: at + (at == 5)], ids=range(3)
)
def test_attention_over_the_wrong_positions_is_wrong(fault):
    with torch_products(torch.bfloat16):
        rig = Rig(parity_cases.CHECKPOINT, Path(), no_compile=True, batch_per_worker=1)
    rig.family.attention = lambda queries, kv, positions, tables: attention.gathered(
        queries, kv, fault(positions), tables
    )
    assert "attention" in wrong_parts(rig)


@each_family
@pytest.mark.usefixtures("few_graphs")
def test_graphs_are_compared_and_one_that_reads_stale_inputs_is_wrong(family):
    rig = as_on_a_gpu(CHECKPOINTS[family], Path())
    assert capture(rig)
    findings, graphs = findings_of(rig), rig.family.frame_program.graphs
    assert findings.ok
    names = [part.name for part in findings.parts if "graphs" in part.name]
    assert names == ["frame graphs", "prefill graphs"][: 1 + (family == "longform")]
    graphs.update({shape: (buffer.clone(), replay) for shape, (buffer, replay) in graphs.items()})
    assert wrong_parts(rig) == {"frame graphs"}


def examined():
    settings = Settings.checked(model=parity_cases.CHECKPOINT, batch_per_worker=1)
    return examine(Start(settings, "direct", "cpu", 1), lambda _: None)


def test_a_part_that_start_up_dropped_fails_the_check(monkeypatch):
    right = native.NativeCodec.__call__
    with monkeypatch.context() as patch:
        patch.setattr(native.NativeCodec, "__call__", lambda self, x, state: right(self, 2 * x + 1, state))
        findings = examined()
    assert all(part.is_right for part in findings.parts)
    assert "eager" in findings.about["Runs"]
    assert not findings.ok and "Codec differs" in findings.dropped[0]
    assert examined().ok


def test_a_build_that_start_up_dropped_fails_the_check(monkeypatch):
    right, target = kernels.matrix.multiply, kernels.best().target
    monkeypatch.setattr(kernels.matrix, "multiply", lambda *arguments: -right(*arguments))
    monkeypatch.setattr(kernels, "targets_here", lambda: [target])
    monkeypatch.setattr(kernels, "best", kernels.best.__wrapped__)
    monkeypatch.setattr("workerpool.engine.runtime.compilation.compile_regions", lambda *_: False)  # It takes minutes.
    findings = examined()
    assert not findings.ok and "product is wrong" in findings.dropped[0]


def test_the_limit_counts_each_product_of_a_frame():
    rig = load(dtype="float32")
    model, steps = rig.family.model, 3

    def weights(*modules):
        return sum(m.inputs * m.outputs for each in modules for m in each.modules() if isinstance(m, Linear))

    one, more = (timing.Limit.measure(rig.family, count) for count in (1, steps))
    per_step = 2 * weights(model.head.modulate, model.head.step) - weights(model.head.step.first)
    assert more.row_flop - one.row_flop == 2 * (steps - 1) * per_step
    assert one.frame_bytes >= 4 * weights(model.language, model.head, model.decoder, model.semantic)


def test_scores_are_finite_and_go_by_the_worst_row():
    wanted = torch.ones(3, 4)
    assert worst_db([(wanted, wanted)]) == worst_db([(0 * wanted, 0 * wanted)]) == BEST_DB
    assert worst_db([(wanted * torch.tensor([[1], [1.1], [1]]), wanted)]) == pytest.approx(20, abs=0.01)
    for value in torch.nan, torch.inf, 1e30:
        assert worst_db([(wanted, wanted), (wanted * value, wanted)]) == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@each_family
def test_on_a_card_the_graphs_pass(family):
    settings = Settings.checked(model=CHECKPOINTS[family], batch_per_worker=4, no_compile=True)
    findings = examine(Start(settings, "direct", "cuda", 1), lambda _: None)
    assert findings.ok, findings
    assert "frame graphs" in [part.name for part in findings.parts]
