"""What loading does on a card, as far as a CPU can show it."""

import numpy as np
import pytest
import torch

from tests.engine.test_graphs import as_on_a_gpu, capture_on_tape, each_family, few_graphs  # noqa: F401
from tools import parity_cases
from tools.rig import Rig, torch_products
from workerpool.engine.runtime import load
from workerpool.engine.runtime.trial import Trial
from workerpool.messages import Start
from workerpool.model.formats import TorchFormat
from workerpool.model.placement import Placement
from workerpool.settings import Settings


@each_family
@pytest.mark.usefixtures("few_graphs")
@pytest.mark.parametrize("brief", [False, True], ids=["no_compile", "brief"])
def test_graphs_are_captured_with_no_compiler(model, voices, cases, brief, monkeypatch):
    family, start = as_on_a_gpu(model, voices).family, Start(Settings(no_compile=not brief), "direct", "cuda", 1, brief)
    card = Placement(torch.device("cuda:0"), torch.float32, TorchFormat(torch.float32, torch.float32))
    monkeypatch.setattr(load.graphs, "cuda_capture", lambda: capture_on_tape)
    monkeypatch.delattr(load.compilation, "compile_regions")
    monkeypatch.delattr(load.gpu_kernels, "_use_attention" if brief else "choose")
    assert load._accelerate(start, family, Trial(family, 3, 2), card, lambda *_: None) == ("cuda_graph", [])
    assert family.frame_program.graphs


@each_family
def test_16_bit_weights_under_float32_products_lose_nothing(model, voices, cases, tmp_path):
    def samples(stored):
        with torch_products(torch.float32, stored):
            rig = Rig(saved, voices, no_compile=True)
        return np.frombuffer(rig.say(**parity_cases.options(cases[0]), max_frames=3), "<i2")

    saved = parity_cases.rewritten(tmp_path, parity_cases.in_bfloat16, model)
    assert parity_cases.snr(samples(torch.float32), samples(torch.bfloat16)) >= 60


def test_the_compiler_sees_no_bfloat16_under_float32_products():
    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        dtypes.update(value.dtype for value in values if isinstance(value, torch.Tensor))
        return graph

    format, dtypes = TorchFormat(torch.bfloat16, torch.float32), set()
    weight, bias, x = torch.randn(8, 16).bfloat16(), torch.randn(8), torch.randn(3, 2, 16)
    linear = format.linear(format.pack(weight), bias, 16)
    with torch.compiler.set_stance("default"):
        got = torch.compile(linear, backend=backend, fullgraph=True)(x)
    torch.testing.assert_close(got, x @ weight.float().T + bias)
    assert dtypes == {torch.float32, torch.uint8}


@pytest.mark.parametrize(("stored", "wanted"), [(torch.bfloat16, ["product"]), (torch.float32, [])])
def test_a_brief_job_tries_only_the_product_kernel(stored, wanted, monkeypatch):
    with torch_products(torch.float32, stored):
        family = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, no_compile=True).family
    card = Placement(torch.device("cuda:0"), torch.float32, TorchFormat(stored, torch.float32))
    for name in ("attention", "codec", "product"):
        monkeypatch.setattr(load.gpu_kernels, f"_use_{name}", lambda *_: None)
    monkeypatch.setattr(load.graphs, "cuda_capture", lambda: None)
    monkeypatch.setattr(load.graphs, "capture_all", lambda *_: True)
    monkeypatch.delattr(load.compilation, "compile_regions")
    start = Start(Settings(), "direct", "cuda", 1, brief=True)
    assert load._accelerate(start, family, Trial(family, 1, 2), card, lambda *_: None) == ("cuda_graph", wanted)
