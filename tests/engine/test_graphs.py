"""What a CUDA graph needs, shown on a CPU; and the real thing where there is a GPU."""

import msgspec
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import parity
from tests.model.builds import draw
from tests.model.test_native import paged
from tools import parity_cases
from tools.rig import Rig, torch_products
from workerpool.engine.program import Download, Program
from workerpool.engine.runtime import compilation, graphs
from workerpool.engine.runtime.made_up import live
from workerpool.engine.runtime.trial import Trial
from workerpool.model import attention

FAMILIES = {
    "longform": (parity_cases.CHECKPOINT, parity_cases.VOICES, parity_cases.CASES),
    "realtime": (parity_cases.REALTIME_CHECKPOINT, parity_cases.REALTIME_VOICES, parity_cases.REALTIME_CASES),
}
each_family = pytest.mark.parametrize(("model", "voices", "cases"), FAMILIES.values(), ids=FAMILIES)
HOST_SYNCS = ("_local_scalar_dense", "item", "nonzero", "masked_select", "lift_fresh", "equal", "unique")


class Tape(TorchDispatchMode):
    """Like a CUDA graph: it replays the same kernels on the same addresses, runs no Python, and allows no sync."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        assert kernel.__name__.split(".")[0] not in HOST_SYNCS, f"{kernel} needs the host"
        assert not any(
            index is not None and index.dtype == torch.bool
            for index in (args[1] if kernel is torch.ops.aten.index.Tensor else ())
        )
        result = kernel(*args, **kwargs or {})
        self.kernels.append((kernel, args, kwargs or {}, result))
        return result


def capture_on_tape(call):
    with Tape() as tape:
        result = call()

    def replay():
        fresh = {}
        for kernel, args, kwargs, recorded in tape.kernels:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: fresh.get(id(t), t), (args, kwargs))
            for old, new in zip(tree_leaves(recorded), tree_leaves(kernel(*args, **kwargs)), strict=True):
                assert old.shape == new.shape
                fresh[id(old)] = new
        return result.copy_(fresh[id(result)])

    return replay


@pytest.fixture
def few_graphs(monkeypatch):
    """A tape is slow."""
    monkeypatch.setattr(graphs, "buckets", lambda batch: [2, batch])
    monkeypatch.setattr(graphs, "POSITIONS", (512,))
    monkeypatch.setattr(graphs, "PREFILL_TOKENS", (32, 256))


def as_on_a_gpu(model=parity_cases.CHECKPOINT, voices=parity_cases.VOICES, batch=3):
    with torch_products(torch.float32):  # A tape would not see our CPU kernels.
        rig = Rig(model, voices, batch_per_worker=batch, no_compile=True)
    rig.family.is_async = True
    return rig


def capture(rig, how=capture_on_tape, steps=2):
    return graphs.capture_all(rig.family, Trial(rig.family, rig.engine.scheduler.batch, steps), 1e-3, how)


def scores_in_a_batch(rig, cases):
    ids = [rig.add(**parity_cases.options(case)) for case in cases]
    rig.finish()
    return [parity.score(case, rig.audio[job]) for case, job in zip(cases, ids, strict=True)]


def test_buckets_end_at_the_batch():
    assert [graphs.buckets(batch) for batch in (1, 5, 32)] == [
        (1,),
        (1, 2, 3, 4, 5),
        (1, 2, 3, 4, 6, 8, 12, 16, 24, 32),
    ]


@each_family
def test_whole_frames_and_prompts_replayed_with_padding_give_upstreams_audio(
    model, voices, cases, few_graphs, monkeypatch
):
    rig = as_on_a_gpu(model, voices, batch=6)
    cases = [case for case in cases if parity_cases.options(case).get("ddpm_steps", 0) <= 10]
    assert capture(rig, steps=10)
    assert rig.family.prefill_program is None or rig.family.prefill_program.graphs
    monkeypatch.setattr(Program, "run_directly", None)
    assert len(cases) > 2 and min(scores_in_a_batch(rig, cases)) >= 60


@pytest.mark.compiler
@each_family
def test_what_was_compiled_in_the_warm_up_takes_every_graphs_shape(model, voices, cases, few_graphs):
    rig = as_on_a_gpu(model, voices)
    try:
        assert compilation.compile_regions(rig.family.regions, 1e-3, Trial(rig.family, 3, 2).warm_up)
        assert capture(rig, how=lambda call: call, steps=10)  # A tape would not see compiled code.
        assert min(scores_in_a_batch(rig, cases[:3])) >= 60
    finally:
        torch.compiler.set_stance("default")
        torch.compiler.reset()


@each_family
def test_what_no_graph_is_large_enough_for_runs_directly(model, voices, cases, few_graphs):
    rig = as_on_a_gpu(model, voices)
    assert capture(rig, steps=1)
    assert min(scores_in_a_batch(rig, cases[:3])) >= 60


@each_family
def test_a_step_is_one_upload_and_one_replay_and_the_host_goes_on_before_its_download(
    model, voices, cases, few_graphs, monkeypatch
):
    def counted(call):
        replay = capture_on_tape(call)
        return lambda: (happened.append("replay"), replay())[1]

    def note(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (happened.append(name), method(*arguments))[1])

    rig, happened = as_on_a_gpu(model, voices), []
    assert capture(rig, counted)
    job = rig.add(**parity_cases.options(cases[0]) | {"ddpm_steps": 2})
    while not rig.audio[job]:
        rig.step()
    note(rig.family, "audio")
    for owner, name in (Program, "_pack"), (Download, "wait"), (rig.engine.scheduler, "plan"), (rig, "step"):
        note(owner, name)
    happened.clear()
    rig.step(), rig.step()
    assert happened == ["step", "plan", "wait", "_pack", "replay", "audio"] * 2


@each_family
def test_attention_that_is_wrong_only_for_a_long_row_is_caught_at_start_up(model, voices, cases, few_graphs, caplog):
    rig = as_on_a_gpu(model, voices)
    rig.family.attention = lambda queries, kv, positions, tables: attention.gathered(
        queries, kv, positions.clamp(max=300), tables[:, :20]
    )
    assert not capture(rig)
    assert "of the graph for Shape" in caplog.text
    assert not rig.family.frame_program.graphs


@each_family
def test_a_graph_that_uses_the_wrong_slot_is_caught_at_start_up(model, voices, cases, few_graphs, monkeypatch, caplog):
    def with_slots_in_order(call):
        with monkeypatch.context() as patch:
            select = torch.Tensor.index_select
            patch.setattr(
                torch.Tensor, "index_select", lambda x, dim, at: select(x, dim, at.sort().values if x is state else at)
            )
            return capture_on_tape(call)

    rig = as_on_a_gpu(model, voices)
    state = rig.family.slots.codec_state
    assert not capture(rig, with_slots_in_order)
    assert "of the graph for Shape" in caplog.text


@each_family
def test_a_graph_whose_decisions_are_wrong_is_left_out_alone(model, voices, cases, few_graphs, caplog):
    def wrong_for_two_rows(call):
        def replay():
            result = call()
            result[:, 0] += len(result) == 2
            return result

        return replay

    rig = as_on_a_gpu(model, voices)
    assert capture(rig, lambda call: wrong_for_two_rows(call) if call().dtype == torch.int16 else call)
    assert "The decision of the graph" in caplog.text
    assert {shape.rows for shape in rig.family.frame_program.graphs} == {3}


def test_long_rows_and_those_with_more_steps_run_apart_from_the_rest(few_graphs, monkeypatch):
    monkeypatch.setattr(graphs, "POSITIONS", (128, 256))
    monkeypatch.setattr(graphs, "WIDE_POSITIONS", 2 * 256)
    rig = as_on_a_gpu(batch=8)
    assert capture(rig, lambda call: call)
    with live(rig.family, [10, 200, 20, 201, 202, 300, 30], steps=2) as rows:
        rows[6].job = msgspec.structs.replace(rows[6].job, steps=3)
        parts = [[rows.index(row) for row in part] for part in rig.family.parts(rows)]
    assert parts == [[0, 2], [1, 3], [4], [5, 6]]


def test_graphs_that_ignore_new_inputs_are_dropped(few_graphs, caplog):
    def stale(call):
        result = call()
        return lambda: result

    rig = as_on_a_gpu()
    assert not capture(rig, stale)
    assert "CUDA graphs are left out" in caplog.text
    assert min(scores_in_a_batch(rig, parity_cases.CASES[1:2])) >= 60


def test_gathered_attention_reads_only_its_own_positions_however_many_rows_it_takes_at_once(monkeypatch):
    monkeypatch.setattr(attention, "GATHERED_AT_ONCE", 200)
    kv, spans = paged([(0, 1), (70, 1), (15, 3), (31, 1)], kv_heads=2, size=8)
    layout, queries = attention.for_spans(spans, kv), draw(6, 6, 8)
    kv.flatten(2, 3)[0, :, layout.indices] = draw(2, 6, 2, 8)
    got = attention.gathered(queries, kv[0], layout.positions, layout.tables)
    torch.testing.assert_close(got, layout.attend(queries, kv[0]))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@each_family
class TestOnCuda:
    @pytest.fixture(autouse=True)
    def fresh_compiler(self):
        yield
        torch.compiler.set_stance("default")

    @pytest.mark.parametrize("no_compile", [True, False])
    def test_float32_is_captured_and_gives_upstreams_audio(self, model, voices, cases, no_compile):
        rig = Rig(model, voices, device="cuda", no_compile=no_compile)
        assert rig.engine.ready.mode == "cuda_graph"
        assert rig.family.prefill_program is None or rig.family.prefill_program.graphs
        assert min(scores_in_a_batch(rig, cases)) >= 60

    @pytest.mark.parametrize("quantize", ["none", "int8"])
    def test_bfloat16_is_captured_and_stays_near(self, model, voices, cases, quantize):
        rigs = [
            Rig(model, voices),
            Rig(model, voices, device="cuda", dtype="bfloat16", quantize=quantize, no_compile=True),
        ]
        assert rigs[1].engine.ready.mode == "cuda_graph"
        for case in cases:
            frames = (rig.say(**parity_cases.options(case), max_frames=1) for rig in rigs)
            assert parity_cases.snr(*(memoryview(frame).cast("h") for frame in frames)) > 20
