"""Each form of the matrix product against float64."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workerpool.model import panels
from workerpool.model.linear import Linear, OneDnnLinear, PanelLinear, cpu_has_bfloat16, int8_scale, to_integers

pytestmark = pytest.mark.compiler


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


# As built for this processor, and in portable code as laid out for NEON, AVX2 and AVX-512.
every_layout = pytest.mark.parametrize("lanes", [None, 4, 8, 16])


@contextlib.contextmanager
def kernel(lanes):
    library = panels.build(f"-DLANES={lanes}") if lanes else panels._library()
    with mock.patch.object(panels, "_library", lambda: library):
        yield


@every_layout
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 210), st.integers(1, 70), st.integers(1, 600), st.sampled_from(panels.WEIGHT_TYPES))
def test_the_panel_kernel_is_right_for_any_shape_and_type(lanes, rows, outputs, inputs, dtype):
    inputs += 0 if dtype.is_floating_point else inputs % 2
    x, weight = draw(rows, inputs), (20 * draw(outputs, inputs, 1)[..., 0]).to(dtype)
    scale, bias = draw(outputs), draw(outputs, 2)[:, 0]
    with kernel(lanes):
        got = PanelLinear(panels.pack(weight), scale, bias)(x)
    wanted = x.double() @ weight.double().T * scale + bias
    greatest = x.norm(dim=1, keepdim=True) * weight.float().norm(dim=1) * scale.abs() + bias.abs()
    assert ((got - wanted).abs() / greatest).max() < (1e-6 if dtype.is_floating_point else 5e-5)


def in_fixed_point(weight):
    scale = panels.int16_scale(weight)
    return PanelLinear(panels.pack(to_integers(weight, scale, torch.int16)), scale, torch.zeros(len(weight)))


@every_layout
@pytest.mark.parametrize("size", [1e-10, 1, 1e10])
def test_fixed_point_cannot_overflow(lanes, size):
    """Its sums are greatest where an input is parallel to a column."""
    rows = size * torch.cat([torch.ones(1, 1000), -torch.ones(1, 1000), torch.eye(2, 1000), draw(4, 1000)])
    with kernel(lanes):
        assert error(in_fixed_point(rows)(rows).double(), rows.double() @ rows.double().T) < 1e-3


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_in_fixed_point_silence_stays_silent_and_a_bad_number_spoils_only_its_own_row(poison):
    x = torch.zeros(3, 600)
    x[1, 300] = poison
    y = in_fixed_point(draw(20, 600))(x)
    assert not y[1].isfinite().any()
    assert not y[[0, 2]].any()


@pytest.mark.parametrize("outlier", [1, 30, 1000, 10_000])
def test_fixed_point_is_closer_than_bfloat16_beside_outlying_activations(outlier):
    """Qwen has a few channels that are thousands of times larger than the rest."""
    weight, x = draw(64, 1536).bfloat16(), draw(8, 1536)
    x[:, ::500] *= outlier
    wanted = x @ weight.float().T
    assert error(in_fixed_point(weight)(x), wanted) < error(x.bfloat16().float() @ weight.float().T, wanted) / 4


@pytest.mark.parametrize("dtype", panels.WEIGHT_TYPES)
def test_a_row_gets_the_same_bits_in_any_batch(dtype):
    linear, x = PanelLinear(panels.pack((20 * draw(100, 302)).to(dtype)), None, draw(100)), draw(200, 302)
    assert torch.equal(linear(x), torch.cat([linear(rows) for rows in x.split([1, 2, 7, 190])]))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_prepacked_product_is_right_eager_and_compiled():
    dtype = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    weight, bias, x = draw(48, 32).to(dtype), draw(48), draw(3, 5, 32)
    linear = OneDnnLinear(weight, bias)
    for form in (linear, torch.compile(linear, fullgraph=True, dynamic=True)):
        assert error(form(x), x @ weight.float().T + bias) < 1e-2


def test_int8_keeps_the_other_channels_beside_outliers_that_have_no_weight():
    """The worst case for fixed point, whose step grows with the outliers. It holds to 1,000 times the rest."""
    weight, x = draw(64, 512), draw(8, 512)
    weight[:, :3], x[:, :3] = 0, 1000
    scale = int8_scale(weight)
    narrow, bias = to_integers(weight, scale, torch.int8), torch.zeros(64)
    for linear in (PanelLinear(panels.pack(narrow), scale, bias), Linear(narrow, scale, bias, torch.bfloat16)):
        assert error(linear(x), x @ weight.T) < 0.015
