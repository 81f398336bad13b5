"""Each form of the matrix product against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workerpool.model import panels
from workerpool.model.linear import Linear, OneDnnLinear, PanelLinear, cpu_has_bfloat16, int8_scale, to_int8

pytestmark = pytest.mark.compiler


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


@pytest.fixture(params=[4, 8, 16], scope="module")
def lanes(request):
    """The kernel as it is laid out for NEON, AVX2 and AVX-512, whatever this processor has."""
    library = panels.build(f"-DLANES={request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(panels, "_library", lambda: library)
        yield


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 210), st.integers(1, 70), st.integers(1, 50), st.sampled_from(panels.WEIGHT_TYPES))
def test_the_panel_kernel_is_right_for_any_shape_and_type(lanes, rows, outputs, inputs, dtype):
    x, weight = draw(rows, inputs), (20 * draw(outputs, inputs, 1)[..., 0]).to(dtype)
    scale, bias = draw(outputs), draw(outputs, 2)[:, 0]
    got = PanelLinear(panels.pack(weight), scale, bias)(x)
    assert error(got, x.double() @ weight.double().T * scale + bias) < 1e-5


def test_a_row_gets_the_same_bits_in_any_batch():
    linear, x = PanelLinear(panels.pack(draw(100, 300).bfloat16()), None, draw(100)), draw(200, 300)
    assert torch.equal(linear(x), torch.cat([linear(rows) for rows in x.split([1, 2, 7, 190])]))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_prepacked_product_is_right_eager_and_compiled():
    dtype = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    weight, bias, x = draw(48, 32).to(dtype), draw(48), draw(3, 5, 32)
    linear = OneDnnLinear(weight, bias)
    for form in (linear, torch.compile(linear, fullgraph=True, dynamic=True)):
        assert error(form(x), x @ weight.float().T + bias) < 1e-2


def test_int8_is_unharmed_by_outlying_activations():
    """Qwen has a few channels that are thousands of times larger than the rest."""
    weight, x = draw(64, 512), draw(8, 512)
    weight[:, :3], x[:, :3] = 0, 5000  # What the other channels carry must survive beside them.
    scale = int8_scale(weight)
    narrow, bias = to_int8(weight, scale), torch.zeros(64)
    for linear in (PanelLinear(panels.pack(narrow), scale, bias), Linear(narrow, scale, bias, torch.bfloat16)):
        assert error(linear(x), x @ weight.T) < 0.015
