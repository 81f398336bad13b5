"""What a CUDA graph needs, shown on a CPU; and the real thing where there is a GPU."""

import pytest
import torch
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import parity
from tests.engine.rig import Rig
from workerpool.engine.runtime import graphs
from workerpool.engine.runtime.trial import Trial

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
        outputs = call()

    def replay():
        fresh = {}
        for kernel, args, kwargs, recorded in tape.kernels:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: fresh.get(id(t), t), (args, kwargs))
            for old, new in zip(tree_leaves(recorded), tree_leaves(kernel(*args, **kwargs)), strict=True):
                assert old.shape == new.shape
                fresh[id(old)] = new
        for output in outputs:
            output.copy_(fresh[id(output)])
        return outputs

    return replay


def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, seqused_k, block_table, enable_gqa):
    """What the CUDA kernel computes for one query a row, up to 320 positions."""
    steps, size = torch.arange(320), key.shape[1]
    positions = torch.minimum(steps, seqused_k[:, None] - 1)
    blocks = block_table.gather(1, positions // size).long()
    keys, values = (part[blocks, positions % size].transpose(1, 2) for part in (key, value))
    mask = (steps < seqused_k[:, None])[:, None, None]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query[:, :, None], keys, values, mask, enable_gqa=enable_gqa)[:, :, 0]


@pytest.fixture(autouse=True)
def without_our_cpu_kernels(monkeypatch):
    """As on a GPU. The tape would not see them."""
    monkeypatch.setattr("workerpool.model.kernels.best", lambda: None)


def capture(rig, how):
    return graphs.capture_frame(rig.family, Trial(rig.family, rig.settings.batch_per_worker, 2), 1e-3, how)


def scores_in_a_batch(rig, cases):
    ids = [rig.add(**parity.options(case)) for case in cases]
    rig.finish()
    return [parity.score(case, rig.audio[job]) for case, job in zip(cases, ids, strict=True)]


def test_buckets_end_at_the_batch():
    assert [graphs.buckets(batch) for batch in (1, 5, 32)] == [
        (1,),
        (1, 2, 3, 4, 5),
        (1, 2, 3, 4, 6, 8, 12, 16, 24, 32),
    ]


def test_replayed_pieces_with_padding_rows_give_upstreams_audio(monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(graphs, "buckets", lambda _: [2, 6])
    rig = Rig(parity.CHECKPOINT, parity.VOICES, batch_per_worker=6, no_compile=True)
    assert capture(rig, capture_on_tape)
    assert isinstance(rig.family.pieces.language, graphs.Graphed)
    assert min(scores_in_a_batch(rig, parity.CASES[1:])) >= 60


def test_a_wrong_fused_kernel_is_caught_at_start_up(monkeypatch, caplog):
    def misplaced(*arguments, block_table, **options):
        return varlen_attn(*arguments, block_table=block_table.roll(2, 0), **options)

    monkeypatch.setattr(graphs, "buckets", lambda batch: [batch])
    monkeypatch.setattr(varlen, "varlen_attn", misplaced)
    rig = Rig(parity.CHECKPOINT, parity.VOICES, batch_per_worker=2, no_compile=True)
    assert capture(rig, capture_on_tape)
    assert rig.family.pieces.language == rig.family.language
    assert "The language graph differs" in caplog.text
    assert min(scores_in_a_batch(rig, parity.CASES[1:2])) >= 60


def test_graphs_that_ignore_new_inputs_are_dropped(caplog):
    def stale(call):
        outputs = call()
        return lambda: outputs

    rig = Rig(parity.CHECKPOINT, parity.VOICES, batch_per_worker=2, no_compile=True)
    assert not capture(rig, stale)
    assert rig.family.pieces.buckets == ()
    assert "The solver graph differs" in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
class TestOnCuda:
    @pytest.fixture(autouse=True)
    def fresh_compiler(self):
        yield
        torch.compiler.set_stance("default")

    @pytest.mark.parametrize("no_compile", [True, False])
    def test_float32_gives_upstreams_audio(self, no_compile):
        rig = Rig(parity.CHECKPOINT, parity.VOICES, device="cuda", no_compile=no_compile)
        assert min(scores_in_a_batch(rig, parity.CASES)) >= 60

    @pytest.mark.parametrize("quantize", ["none", "int8"])
    def test_bfloat16_is_captured_and_stays_near(self, quantize):
        settings = {"device": "cuda", "dtype": "bfloat16", "quantize": quantize}
        rigs = [Rig(parity.CHECKPOINT, parity.VOICES, no_compile=eager, **settings) for eager in (True, False)]
        assert rigs[1].engine.ready.mode == "cuda_graph"
        for case in parity.CASES:
            frames = (rig.say(**parity.options(case), max_frames=1) for rig in rigs)
            assert parity.snr(*(memoryview(frame).cast("h") for frame in frames)) > 20
