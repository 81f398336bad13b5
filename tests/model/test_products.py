"""Each format's product against float64, in each build of the kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model.builds import draw, error, every_build, format_of, linear, threads
from workerpool.model.formats import TorchFormat
from workerpool.model.kernels.matrix import Panels

pytestmark = pytest.mark.compiler

every_format = pytest.mark.parametrize("panels", Panels, ids=lambda panels: panels.name)
# Of any one output, relative to the lengths of its inputs and its weights.
GREATEST_ERROR = {
    Panels.FLOAT32: 1e-6,
    Panels.BFLOAT16: 1e-6,
    Panels.INT16: 1e-4,
    Panels.INT8: 6e-3,
    Panels.ROTATED_INT8: 1.5e-2,
    Panels.BFLOAT16_FOR_AMX: 4e-3,
}


@every_build
@every_format
@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(1, 40) | st.integers(90, 210), st.integers(1, 70), st.integers(1, 600), st.integers(1, 3))
def test_a_product_is_right_for_any_shape(build, panels, rows, outputs, inputs, team):
    x, weight, bias = draw(rows, inputs), draw(outputs, inputs, 1)[..., 0].bfloat16(), draw(outputs, 2)[:, 0]
    with threads(team):
        got = linear(format_of(build, panels), weight, bias)(x)
    greatest = x.norm(dim=1, keepdim=True) * weight.float().norm(dim=1) + bias.abs()
    assert ((got - x.double() @ weight.double().T - bias).abs() / greatest).max() < GREATEST_ERROR[panels]


@every_build
@every_format
def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads(build, panels):
    """Deep rows are taken in slices when there are many."""
    product, x = linear(format_of(build, panels), draw(40, 4302)), draw(260, 4302)
    sizes = [20, 40, 200] if panels == Panels.BFLOAT16_FOR_AMX else [1, 2, 7, 50, 200]
    with threads(1):
        wanted = product(x)
    with threads(3):
        assert torch.equal(wanted, torch.cat([product(rows) for rows in x.split(sizes)]))
    assert error(wanted, x @ draw(40, 4302).T) < 0.02


@every_build
def test_an_input_is_read_whatever_its_strides_and_length(build):
    product = linear(format_of(build, Panels.FLOAT32), weight := draw(10, 12))
    windows = draw(3, 900, 4).unfold(1, 3, 2).transpose(2, 3).flatten(2)
    for x in windows, windows[:, :1], windows[None], draw(2, 12, 5).mT, draw(12):
        assert error(product(x), x @ weight.T) < 1e-6


def unrotated(rows):
    """The values that the kernel's rotation turns into these."""
    eight = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(8)] for i in range(8)])
    return rows @ torch.kron(eight, eight) / 8 * eight.flatten()


@every_build
@pytest.mark.parametrize("panels", [Panels.INT16, Panels.INT8, Panels.ROTATED_INT8])
@pytest.mark.parametrize("size", [1e-10, 1, 1e10])
def test_integer_sums_cannot_overflow(build, panels, size):
    """They are greatest where an input is parallel to the weights, spread evenly or gathered in a few places."""
    places = torch.arange(64)
    even = [places < count for count in (1, 2, 3, 4, 8, 16, 32, 64)] + [places % gap == 0 for gap in (2, 4, 8, 16)]
    rows = torch.stack([*even, (places == 0) | (places == 8), (places < 2) | (places // 2 == 4)]).float()
    rows = torch.cat([rows, -rows, draw(4, 64)])
    rows = size * torch.cat([rows, unrotated(rows)]).repeat(1, 8)
    wanted = rows.double() @ rows.double().T
    lengths = wanted.diag().sqrt()
    errors = (linear(format_of(build, panels), rows)(rows) - wanted).abs() / lengths / lengths[:, None]
    assert errors.max() < (1e-3 if panels == Panels.INT16 else 0.04)


@every_build
@every_format
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("rows", [3, 20])
def test_silence_stays_silent_and_a_bad_number_spoils_its_own_row_or_output_alone(build, panels, poison, rows):
    x, weight = torch.zeros(rows, 600), draw(20, 600)
    x[1, 300] = poison
    y = linear(format_of(build, panels), weight)(x)
    assert not y[1].isfinite().any()
    assert not y[0].any() and not y[2:].any()
    weight[5, 77] = poison
    y = linear(format_of(build, panels), weight)(draw(rows, 600))
    assert (y.isfinite() == (torch.arange(20) != 5)).all()


@every_build
@pytest.mark.parametrize("outlier", [1, 30, 1000, 10_000])
def test_fixed_point_is_closer_than_bfloat16_beside_outlying_activations(build, outlier):
    """Qwen has a few channels that are thousands of times larger than the rest."""
    weight, x = draw(64, 1536).bfloat16(), draw(8, 1536)
    x[:, ::500] *= outlier
    wanted, fixed = x @ weight.float().T, linear(format_of(build, Panels.INT16), weight)
    assert error(fixed(x), wanted) < error(x.bfloat16().float() @ weight.float().T, wanted) / 4


@every_build
@pytest.mark.parametrize("kind", ["plain", "outliers", "offset"])
def test_w8a8_keeps_its_precision_beside_outliers_and_a_common_offset(build, kind):
    weight, x = draw(64, 1536), draw(8, 1536) + (3 if kind == "offset" else 0)
    x[:, ::64] *= 30 if kind == "outliers" else 1
    assert error(linear(format_of(build, Panels.ROTATED_INT8), weight)(x), x @ weight.T) < 0.013


@every_build
def test_int8_keeps_the_other_channels_beside_outliers_that_have_no_weight(build):
    """The worst case for fixed point, whose step grows with the outliers. It holds to 1,000 times the rest."""
    weight, x = draw(63, 512), draw(8, 512)
    weight[:, :3], x[:, :3] = 0, 1000
    for format in format_of(build, Panels.INT8), TorchFormat(torch.int8, torch.bfloat16):
        assert error(linear(format, weight)(x), x @ weight.T) < 0.015
