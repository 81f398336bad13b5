"""Each native part against its plain module on torch's own products, in each build of the kernels."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tests.model.builds import built, draw, error, every_build, format_of, linear, threads
from workerpool.model import attention, codec
from workerpool.model.attention import Span
from workerpool.model.config import CodecConfig, HeadConfig
from workerpool.model.diffusion import DiffusionHead
from workerpool.model.formats import TorchFormat
from workerpool.model.kernels.matrix import Panels
from workerpool.model.language import Stack
from workerpool.model.lora import low_rank
from workerpool.model.lora.adapter import Adapter, Pair, products
from workerpool.model.native import NativeCodec, NativeHead, NativeStack
from workerpool.model.placement import Placement
from workerpool.model.random import FULL_SIZE, RandomCheckpoint
from workerpool.model.solver import SOLVERS, schedule_number
from workerpool.model.weights import Weights

pytestmark = pytest.mark.compiler

TOLERANCES = {Panels.FLOAT32: 2e-5, Panels.INT16: 3e-3, Panels.BFLOAT16_FOR_AMX: 3e-2, Panels.ROTATED_INT8: 8e-2}
some_format, some_team = st.just(Panels.FLOAT32) | st.sampled_from(list(TOLERANCES)), st.integers(1, 3)
quickly = settings(derandomize=True, deadline=None, max_examples=16)


class Checkpoint(RandomCheckpoint):
    """The random model's distributions, drawn quickly for small tensors."""

    def __init__(self):
        self.parameters = 1

    def take(self, name, shape):
        mean, spread = self._distribution(name, shape)
        generator = torch.Generator().manual_seed(sum(name.encode()))
        return (mean + spread * torch.randn(shape, generator=generator)).bfloat16()


def both(make, native, build, panels=Panels.FLOAT32):
    """The plain module and the native one, on the same weights."""
    formats = TorchFormat(torch.float32, torch.float32), format_of(build, panels)
    plain, ours = (make(Weights(Checkpoint(), Placement(torch.device("cpu"), torch.float32, f))) for f in formats)
    return plain, native(ours, built(build).library)


def stacks(build, panels=Panels.FLOAT32, hidden=24, ffn=40, kv_heads=1, group=2, size=16):
    sizes = {"hidden": hidden, "ffn": ffn, "heads": kv_heads * group, "kv_heads": kv_heads, "head_size": size}
    config = dataclasses.replace(FULL_SIZE.language, **sizes)
    return both(lambda weights: Stack(weights, "stack", config, layers=2), NativeStack, build, panels)


def paged(lengths, kv_heads, size):
    """A KV in which branches of these (past, new) positions have shuffled blocks amid NaN, and their spans."""
    counts = [-(-(past + rows) // 16) for past, rows in lengths]
    kv, spans = torch.full((2, 2, sum(counts) + 1, 16, kv_heads, size), torch.nan), []
    blocks = (torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)) + 1).split(counts)
    for table, (past, rows) in zip(blocks, lengths, strict=True):
        spans.append(Span(table.tolist(), past, rows))
        indices = (16 * table[:, None] + torch.arange(16)).flatten()[:past]
        kv.flatten(2, 3)[:, :, indices] = draw(2, 2, past, kv_heads, size)
    return kv, spans


@every_build
@quickly
@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.just(1) | st.integers(1, 40)), min_size=1, max_size=5),
    sizes=st.fixed_dictionaries(
        {
            "hidden": st.integers(8, 140),
            "ffn": st.integers(1, 300),
            "kv_heads": st.integers(1, 3),
            "group": st.integers(1, 9),
            "size": st.sampled_from([2, 8, 24, 64, 72, 128]),
        }
    ),
    panels=some_format,
    team=some_team,
)
def test_the_language_model_is_right_and_touches_only_its_own_positions(build, lengths, sizes, panels, team):
    plain, native = stacks(build, panels, **sizes)
    kv, spans = paged(lengths, sizes["kv_heads"], sizes["size"])
    x, layout, plain_kv = (
        draw(sum(span.rows for span in spans), sizes["hidden"]),
        attention.for_spans(spans, kv),
        kv.clone(),
    )
    with threads(team):
        got = native(x, layout, kv)
    assert error(got - x, plain(x, attention.for_spans(spans, plain_kv), plain_kv) - x) < TOLERANCES[panels]
    assert torch.equal(kv.isnan(), plain_kv.isnan())
    assert error(kv.nan_to_num(), plain_kv.nan_to_num()) < TOLERANCES[panels]


@every_build
@quickly
@given(
    ranks=st.lists(st.lists(st.integers(0, 19), min_size=14, max_size=14), min_size=1, max_size=3),
    rows=st.lists(st.integers(0, 3), min_size=1, max_size=9),
    sizes=st.tuples(st.integers(8, 140), st.integers(1, 400)),
    panels=some_format,
    team=some_team,
)
def test_adapters_are_right_for_any_rank_in_any_layer(build, ranks, rows, sizes, panels, team):
    hidden, ffn = sizes
    config = dataclasses.replace(
        FULL_SIZE.language, hidden=hidden, ffn=ffn, layers=2, heads=6, kv_heads=3, head_size=24
    )
    every = (product for index in range(2) for product in products(config, index))
    layers = [(name, outputs, product.inputs) for product in every for name, outputs in product.outputs.items()]

    def adapter(ranks):
        chosen = ((*layer, rank) for layer, rank in zip(layers, ranks, strict=True) if rank)
        return Adapter("", {name: Pair(draw(r, i) / i**0.5, draw(o, r), 0.03) for name, o, i, r in chosen}, {})

    def make(weights):
        low_rank.attach(stack := Stack(weights, "stack", config, 2), list(map(adapter, ranks)), weights.placement)
        return stack

    plain, native = both(make, NativeStack, build, panels)
    (kv, spans), adapters = paged([(5, 1)] * len(rows), 3, 24), torch.tensor(rows) % (1 + len(ranks))
    x, layout = draw(len(rows), hidden), attention.for_spans(spans, kv)
    with threads(team):
        assert error(native(x, layout, kv, adapters) - x, plain(x, layout, kv, adapters) - x) < TOLERANCES[panels]


@every_build
def test_attention_is_right_for_scores_far_apart(build):
    (plain, native), (kv, spans) = stacks(build), paged([(60, 1), (33, 2)], 1, 16)
    kv[:, 0] *= 100
    x, layout = draw(3, 24), attention.for_spans(spans, kv)
    assert error(native(x, layout, kv), plain(x, layout, kv)) < 1e-4


@every_build
def test_the_language_model_passes_on_a_nan_to_its_own_row_alone(build):
    (_, native), (kv, spans) = stacks(build), paged([(20, 1)] * 3, 1, 16)
    kv[0, 0, spans[0].table[0], 5, 0, 0] = kv[1, 1, spans[1].table[1], 2, 0, 0] = torch.nan
    assert native(draw(3, 24), attention.for_spans(spans, kv), kv).isnan().any(1).tolist() == [True, True, False]


@every_build
@quickly
@given(
    steps=st.lists(st.integers(1, 23), min_size=1, max_size=9),
    sizes=st.tuples(st.integers(8, 140), st.integers(1, 300), st.integers(3, 70), st.integers(1, 3)),
    panels=some_format,
    team=some_team,
)
def test_the_head_is_right_for_rows_with_their_own_steps_solver_and_guidance(build, steps, sizes, panels, team):
    hidden, ffn, latent, layers = sizes
    config = dataclasses.replace(
        FULL_SIZE,
        language=dataclasses.replace(FULL_SIZE.language, hidden=hidden),
        acoustic=dataclasses.replace(FULL_SIZE.acoustic, latent=latent),
        head=HeadConfig(layers, ffn, eps=1e-5),
    )
    plain, native = both(lambda weights: DiffusionHead(weights, config), NativeHead, build, panels)
    rows = len(steps)
    inputs = (
        draw(rows, 1 + max(steps), latent),
        draw(rows, 2, hidden),
        torch.linspace(1, 2, rows),
        torch.tensor([schedule_number(count, SOLVERS[row % 2]) for row, count in enumerate(steps)]),
    )
    with threads(team):
        assert error(native(*inputs), plain(*inputs)) < TOLERANCES[panels]


@every_build
@pytest.mark.parametrize("make", [codec.encoder, codec.decoder])
@quickly
@given(
    rows=st.integers(1, 4),
    steps=st.integers(1, 9) | st.integers(60, 300),
    config=st.builds(
        CodecConfig, st.integers(2, 35), st.just((2, 3)), st.just((1, 2, 1)), st.integers(2, 20), st.just(1e-5)
    ),
    panels=some_format,
    team=some_team,
)
def test_a_codec_and_its_state_are_right_for_any_length(build, make, rows, steps, config, panels, team):
    plain, native = both(lambda weights: make(weights, "codec", config), NativeCodec, build, panels)
    x = draw(rows, steps, 1) if make is codec.encoder else draw(rows, -(-steps // 6), config.latent)
    state = draw(rows, plain.state_size + 3)[:, 3:]
    with threads(team):
        got, wanted = native(x, state), plain(x, state)
    assert [each.shape for each in got] == [each.shape for each in wanted]
    # A lone output may be near zero by chance.
    assert all((a - b).norm() < TOLERANCES[panels] * b.norm().clamp(min=1) for a, b in zip(got, wanted, strict=True))


@every_build
@pytest.mark.parametrize("panels", [Panels.INT16, Panels.ROTATED_INT8])
def test_a_decoder_gives_the_same_bits_in_any_pieces_and_any_batch(build, panels):
    config = CodecConfig(20, (2, 5), (1, 2, 1), 8, 1e-5)
    plain, native = both(lambda weights: codec.decoder(weights, "codec", config), NativeCodec, build, panels)
    x, state, pieces = draw(3, 30, 8), torch.zeros(1, plain.state_size), []
    with threads(2):
        whole, _ = native(x, state.repeat(3, 1))
        for piece in x[1:2].split([1, 4, 25], 1):
            samples, state = native(piece, state)
            pieces.append(samples)
    assert torch.equal(torch.cat(pieces, 1), whole[1:2])


@every_build
def test_gelu_is_as_close_as_float32_over_its_whole_range(build):
    """In a block one channel wide, whose inner values are the biases of its first product."""
    x = torch.cat([torch.linspace(-20, 20, 2001), torch.logspace(-20, 20, 81), -torch.logspace(-20, 20, 81)])
    format = format_of(build, Panels.FLOAT32)
    block = codec.Block(Weights(Checkpoint(), Placement(torch.device("cpu"), torch.float32, format)), "block", 1, 1e-5)
    block.taps, block.bias, block.ffn_gamma = torch.zeros(7, 1), torch.zeros(1), torch.ones(1)
    block.ffn.down, got = linear(format, torch.ones(1, 1)), []
    for value in x:
        block.ffn.up = linear(format, torch.zeros(1, 1), value[None])
        got.append(NativeCodec(codec.Codec([block]), built(build).library)(torch.zeros(1, 1, 1), torch.zeros(1, 6))[0])
    torch.testing.assert_close(torch.cat(got).flatten().double(), functional.gelu(x.double()), rtol=5e-7, atol=1e-6)
