"""Each form of the matrix product, and each CPU kernel, against float64."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from workerpool.model import attention, kernels, panels
from workerpool.model.codec import Block, KernelBlock
from workerpool.model.formats import Linear, OneDnnFormat, PanelFormat, TorchFormat
from workerpool.model.layers import FeedForward
from workerpool.model.placement import Placement, cpu_has_bfloat16
from workerpool.model.random import FULL_SIZE, RandomCheckpoint
from workerpool.model.weights import Weights

pytestmark = pytest.mark.compiler


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def in_panels(weight, scale, bias):
    return Linear(PanelFormat(weight.dtype), panels.pack(weight), scale, bias)


def converted(format, weight, bias=None):
    scale = format.scale(weight)
    return Linear(format, format.pack(weight, scale), scale, torch.zeros(len(weight)) if bias is None else bias)


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


# Each instruction set that this processor has, and portable code as laid out for NEON and for those that it lacks.
INSTRUCTIONS = list(kernels.TARGETS)
HERE = INSTRUCTIONS[: INSTRUCTIONS.index(kernels.target()) + 1] if kernels.target() in INSTRUCTIONS else []
LANES = {"NEON": 4, "AVX2": 8, "AVX512": 16}
BUILDS = {f"{lanes} lanes": [f"-DLANES={lanes}"] for name, lanes in LANES.items() if name not in HERE}
BUILDS |= {name: kernels.TARGETS[name] for name in HERE}
every_build = pytest.mark.parametrize("build", BUILDS)


@contextlib.contextmanager
def kernel(build, threads=1):
    library = kernels.build(*BUILDS[build])
    with mock.patch.object(kernels, "library", lambda: library), mock.patch("torch.get_num_threads", lambda: threads):
        yield


@every_build
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 210), st.integers(1, 70), st.integers(1, 600), st.sampled_from(panels.WEIGHT_TYPES))
def test_the_panel_kernel_is_right_for_any_shape_and_type(build, rows, outputs, inputs, dtype):
    inputs += 0 if dtype.is_floating_point else inputs % 2
    x, weight = draw(rows, inputs), (20 * draw(outputs, inputs, 1)[..., 0]).to(dtype)
    scale, bias = draw(outputs), draw(outputs, 2)[:, 0]
    with kernel(build):
        got = in_panels(weight, scale, bias)(x)
    wanted = x.double() @ weight.double().T * scale + bias
    greatest = x.norm(dim=1, keepdim=True) * weight.float().norm(dim=1) * scale.abs() + bias.abs()
    assert ((got - wanted).abs() / greatest).max() < (1e-6 if dtype.is_floating_point else 5e-5)


def in_fixed_point(weight):
    return converted(PanelFormat(torch.int16), weight)


@every_build
@pytest.mark.parametrize("size", [1e-10, 1, 1e10])
def test_fixed_point_cannot_overflow(build, size):
    """Its sums are greatest where an input is parallel to a column."""
    rows = size * torch.cat([torch.ones(1, 1000), -torch.ones(1, 1000), torch.eye(2, 1000), draw(4, 1000)])
    with kernel(build):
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


def paged(branches):
    """One layer's KV with these [2, positions, kv_heads, size] in shuffled blocks amid NaN, and their spans."""
    count = sum(branch.shape[1] // 16 + 1 for branch in branches)
    kv, spans = torch.full((2, count, 16, *branches[0].shape[2:]), torch.nan), []
    blocks = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    for branch in branches:
        spans.append(attention.Span([blocks.pop() for _ in branch.split(16, 1)], branch.shape[1] - 1))
        for block, piece in zip(spans[-1].table, branch.split(16, 1), strict=True):
            kv[:, block, : piece.shape[1]] = piece
    return kv, spans


def decode_attention(queries, kv, spans):
    return attention.for_decode(*attention.upload(spans, kv[None]), kv[None]).attend(queries, kv)


def layer(outputs, inputs, dtype):
    """The kernel's form of it, and the same in float64."""
    weight, scale, bias = (
        (20 * draw(outputs, inputs)).to(dtype),
        torch.full([outputs], 0.1 / inputs**0.5),
        draw(outputs),
    )
    return in_panels(weight, scale, bias), lambda x: x.double() @ weight.double().T * scale + bias


@pytest.mark.parametrize("dtype", panels.WEIGHT_TYPES)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads(dtype, threads):
    """Of many rows each thread takes its own, and a few they share. Over a tile of deep ones are taken in slices."""
    (up, plain), (down, _), x = layer(100, 4302, dtype), layer(20, 50, dtype), draw(1400, 4302)
    assert error(up(x), plain(x)) < 1e-3
    for module in up, FeedForward(up, down, gated=True):
        wanted = torch.cat([module(rows) for rows in x.split(100)])
        with mock.patch("torch.get_num_threads", lambda: threads):
            assert torch.equal(wanted, torch.cat([module(rows) for rows in x.split([1, 2, 7, 190, 1200])]))


@pytest.mark.parametrize("dtype", panels.WEIGHT_TYPES)
def test_an_input_is_read_whatever_its_strides(dtype):
    linear, _ = layer(10, 12, dtype)
    windows = draw(3, 300, 4).unfold(1, 3, 2).transpose(2, 3).flatten(2)
    for x in windows, windows[1:2], windows[:, :1], windows[0], windows[None], draw(2, 12, 5).mT, draw(12):
        assert torch.equal(linear(x), linear(x.clone(memory_format=torch.contiguous_format)))


@every_build
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.integers(1, 900), st.integers(1, 40), st.integers(1, 300), st.sampled_from(panels.WEIGHT_TYPES), st.booleans()
)
def test_the_feed_forward_kernel_is_right_for_any_shape_and_type(build, rows, pairs, inner_pairs, dtype, gated):
    width, inner, x = 2 * pairs, 2 * inner_pairs, draw(rows, 2 * pairs)
    with kernel(build, threads=2):
        (up, plain_up), (down, plain_down) = layer((1 + gated) * inner, width, dtype), layer(width, inner, dtype)
        got = FeedForward(up, down, gated=gated)(x)
    h = plain_up(x)
    wanted = plain_down(functional.silu(h[:, :inner]) * h[:, inner:] if gated else functional.gelu(h))
    assert error(got, wanted) < (5e-6 if dtype.is_floating_point else 1e-3)


@every_build
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 5), st.integers(1, 9) | st.integers(90, 500), st.integers(1, 70), st.booleans())
def test_the_codec_kernel_is_the_plain_block_for_any_shape_and_in_any_pieces(build, rows, steps, width, fixed_point):
    format = PanelFormat(torch.int16 if fixed_point else torch.float32)
    x, history = draw(rows, steps, width), draw(rows, 6, width)
    with kernel(build, threads=2):
        weights = Weights(RandomCheckpoint(FULL_SIZE), Placement(torch.device("cpu"), torch.float32, format, format))
        block = Block(weights, "block", width, eps=1e-5)
        got, wanted = KernelBlock(block)(x, history), block(x, history)
        pieces = []
        for piece in x.split(max(1, steps // 3), 1):
            y, history = KernelBlock(block)(piece, history)
            pieces.append(y)
    assert max(map(error, got, wanted)) < (1e-4 if fixed_point else 1e-6)
    assert torch.equal(torch.cat(pieces, 1), got[0])


@every_build
@pytest.mark.parametrize("gated", [False, True])
def test_activations_are_as_close_as_float32_over_their_whole_range(build, gated):
    x = torch.cat([torch.linspace(-20, 20, 20_001), torch.logspace(-20, 20, 81), -torch.logspace(-20, 20, 81)])
    x = torch.cat([x, torch.tensor([torch.nan])])[:, None]
    with kernel(build):
        up = in_panels(torch.tensor([[1.0], [0.0]]), None, torch.tensor([0.0, 1.0]))
        got = FeedForward(up, in_panels(torch.ones(1, 1), None, torch.zeros(1)), gated=gated)(x)
    wanted = (functional.silu if gated else functional.gelu)(x.double())
    torch.testing.assert_close(got.double(), wanted, rtol=5e-7, atol=1e-6, equal_nan=True)


@every_build
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=5),
    st.integers(1, 3),
    st.integers(1, 7),
    st.sampled_from([2, 8, 24, 64, 72, 128]),
    st.sampled_from([1, 30]),
)
def test_attention_is_right_and_reads_only_its_own_positions(build, lengths, kv_heads, group, size, loudness):
    queries = loudness * draw(len(lengths), kv_heads * group, size)
    branches = [draw(2, length, kv_heads, size) for length in lengths]
    kv, spans = paged(branches)
    with kernel(build, threads=2):
        got = decode_attention(queries, kv, spans)
    by_sdpa = attention.for_spans(spans, kv[None]).attend(queries, kv)
    for row, branch in enumerate(branches):
        keys, values = branch.double().repeat_interleave(group, 2)
        weights = (torch.einsum("hd,phd->hp", queries[row].double(), keys) / size**0.5).softmax(1)
        wanted = torch.einsum("hp,phd->hd", weights, values)
        assert max(error(got[row], wanted), error(by_sdpa[row], wanted)) < 2e-5


@every_build
def test_attention_gives_no_weight_so_small_as_to_be_slow(build):
    """Each position's value is its own axis, so the output is the weights."""
    kv = torch.stack([-torch.arange(128.0).diag(), torch.eye(128)])[:, :, None]
    with kernel(build):
        weights = decode_attention(torch.full((1, 1, 128), 128**0.5), *paged([kv]))
    torch.testing.assert_close(weights.flatten(), torch.softmax(-torch.arange(128.0), 0))
    assert weights[weights > 0].min() > 1e-19


def test_attention_passes_on_a_nan_to_its_own_row_alone():
    kv = draw(2, 60, 1, 16)
    kv[0, 5, 0, 0] = kv[1, 25, 0, 0] = torch.nan
    got = decode_attention(draw(3, 2, 16), *paged(kv.split(20, 1)))
    assert got.isnan().flatten(1).any(1).tolist() == [True, True, False]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_prepacked_product_is_right_eager_and_compiled():
    dtype = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    weight, bias, x = draw(48, 32).to(dtype), draw(48), draw(3, 5, 32)
    linear = converted(OneDnnFormat(dtype), weight, bias)
    for form in (linear, torch.compile(linear, fullgraph=True, dynamic=True)):
        assert error(form(x), x @ weight.float().T + bias) < 1e-2


def test_int8_keeps_the_other_channels_beside_outliers_that_have_no_weight():
    """The worst case for fixed point, whose step grows with the outliers. It holds to 1,000 times the rest."""
    weight, x = draw(64, 512), draw(8, 512)
    weight[:, :3], x[:, :3] = 0, 1000
    for format in PanelFormat(torch.int8), TorchFormat(torch.int8, torch.bfloat16):
        assert error(converted(format, weight)(x), x @ weight.T) < 0.015
