"""The Triton kernels against the plain path: on a card, or under the interpreter, which test_without_a_card starts."""

import functools
import logging
import os

import pytest
import soundfile
import torch

from tools import parity_cases as parity
from tools.rig import Rig
from workerpool.engine.runtime import gpu_kernels
from workerpool.engine.runtime.trial import Trial
from workerpool.model import attention, codec, formats
from workerpool.model.formats import TorchFormat
from workerpool.model.placement import Placement

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not INTERPRETED and not torch.cuda.is_available():
    pytest.skip("needs a CUDA device, or TRITON_INTERPRET=1", allow_module_level=True)

from workerpool.model.gpu import attention as gpu_attention  # noqa: E402
from workerpool.model.gpu import codec as gpu_codec  # noqa: E402
from workerpool.model.gpu import product as gpu_product  # noqa: E402

pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
on_a_card = pytest.mark.skipif(INTERPRETED, reason="needs a CUDA device")
DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter has no bfloat16 arithmetic.
HALF = torch.bfloat16 if not INTERPRETED and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
ERROR = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def amid_nan(x):
    """The same values, with NaN on both sides, so that a read past either end shows."""
    padded = torch.full((x.numel() + 128,), torch.nan, dtype=x.dtype, device=DEVICE)
    return padded[64:-64].view(x.shape).copy_(x)


def assert_rows_close(got, wanted, error):
    assert got.shape == wanted.shape
    got, wanted = got.flatten(1).double(), wanted.flatten(1).double()
    assert ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < error


def scattered(lengths, kv_heads, size, block_size, dtype, kv=None, lowest=0):
    """A KV that is NaN but for these branches, their last positions, and tables padded with a block of NaN."""
    counts = [-(-length // block_size) for length in lengths]
    blocks = (lowest + torch.randperm(sum(counts) + 3)).tolist()
    if kv is None:
        kv = torch.empty(2, len(blocks), block_size, kv_heads, size, dtype=dtype, device=DEVICE)
    kv[:, lowest:] = torch.nan
    tables = torch.full((len(lengths), max(counts) + 2), blocks.pop(), dtype=torch.int32)
    for table, length, count in zip(tables, lengths, counts, strict=True):
        for entry in range(count):
            table[entry] = block = blocks.pop()
            written = min(block_size, length - entry * block_size)
            kv[:, block, :written] = noise(2, written, kv_heads, size, dtype=dtype)
    return kv, torch.tensor(lengths, device=DEVICE) - 1, tables.to(DEVICE)


def plain_attention(queries, kv, positions, tables):
    return attention.gathered(queries.float(), kv.float(), positions, tables)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "dtype", "lengths"),
    [
        (12, 2, 128, 256, HALF, [1, 128, 129, 256, 257, 700]),  # The 1.5B
        (28, 4, 128, 256, torch.float32, [300, 2]),  # The 7B
        (14, 2, 64, 16, torch.float32, [15, 16, 17, 33, 400]),  # The Realtime model
        (3, 1, 24, 48, HALF, [4200, 5]),  # Longer than all the programs' least shares, in odd sizes.
    ],
)
def test_attention_on_ragged_lengths_and_scattered_blocks(heads, kv_heads, size, block_size, dtype, lengths):
    call = 3 * noise(len(lengths), heads, size, dtype=dtype), *scattered(lengths, kv_heads, size, block_size, dtype)
    got = gpu_attention.paged(*call)
    assert got.dtype == dtype
    assert_rows_close(got, plain_attention(*call), ERROR[dtype])


def test_attention_takes_views_of_a_packed_upload():
    lengths = [7, 200, 18]
    kv, positions, tables = scattered(lengths, 1, 16, 16, torch.float32)
    packed = torch.cat([positions[:, None].int(), tables], 1)
    queries = noise(len(lengths), 3, 16)[:, 1:]
    got = gpu_attention.paged(queries, kv, packed.long()[:, 0], packed[:, 1:])
    assert_rows_close(got, plain_attention(queries, kv, positions, tables), ERROR[torch.float32])


def test_attention_reaches_blocks_past_two_to_the_31_elements(tmp_path):
    lowest, block = 2**31 // (256 * 16), (256, 1, 16)
    if INTERPRETED:  # A sparse file, which takes no memory but for the blocks that are written.
        kv = torch.from_file(str(tmp_path / "kv"), shared=True, size=2 * (lowest + 5) * 256 * 16, dtype=HALF)
    elif torch.cuda.mem_get_info()[0] < 9 * 2**30:
        pytest.skip("needs 9 GiB on the card")
    else:
        kv = torch.empty(2 * (lowest + 5) * 256 * 16, dtype=HALF, device=DEVICE)
    kv, positions, tables = scattered([300], 1, 16, 256, HALF, kv.view(2, -1, *block), lowest)
    queries = noise(1, 2, 16, dtype=HALF)
    got = gpu_attention.paged(queries, kv, positions, tables)
    assert_rows_close(got, plain_attention(queries, kv[:, lowest:], positions, tables - lowest), ERROR[HALF])


def block_call(rows, time, width):
    tensors = noise(rows, time, width), noise(rows, 6, width), noise(width), noise(7, width), noise(width)
    return *map(amid_nan, tensors), 1e-5


@pytest.mark.parametrize(("rows", "time", "width"), [(3, 1, 2048), (2, 5, 96), (3, 6, 1), (1, 7, 64), (3, 41, 32)])
def test_the_codec_gives_the_plain_output_and_history(rows, time, width):
    call = block_call(rows, time, width)
    for got, wanted in zip(gpu_codec.mix(*call), codec.mix(*call), strict=True):
        assert_rows_close(got, wanted, 1e-5)


def test_a_row_of_nan_does_not_reach_its_neighbours_in_the_codec():
    x, history, *rest = block_call(3, 4, 8)
    x[1] = history[1] = torch.nan
    for got, wanted in zip(gpu_codec.mix(x, history, *rest), codec.mix(x, history, *rest), strict=True):
        assert_rows_close(got[::2], wanted[::2], 1e-5)


def linear_of(stored, computed, outputs, inputs):
    format = TorchFormat(stored, computed)
    linear = format.linear(format.pack(torch.randn(outputs, inputs)).to(DEVICE), noise(outputs), inputs)
    linear.kernel = functools.partial(gpu_product.multiply, most_rows=100)
    return linear


@pytest.mark.parametrize(
    ("stored", "computed"), [(torch.int8, HALF), (torch.int8, torch.float32), (torch.bfloat16, torch.float32)]
)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [((1,), 40, 1040), ((3,), 5, 7), ((2, 6), 70, 272), ((67,), 66, 100)]
)
def test_the_product_of_narrow_weights(stored, computed, rows, outputs, inputs):
    linear, x = linear_of(stored, computed, outputs, inputs), amid_nan(noise(*rows, inputs, dtype=computed))
    wanted = x.double() @ linear.weight.double().T * linear.scale + linear.bias
    assert_rows_close(linear(x), wanted, 1e-4)  # Its sums are in float32, whatever its inputs are in.


def test_bfloat16_weights_take_inputs_that_would_overflow_float16():
    linear, x = linear_of(torch.bfloat16, torch.float32, 8, 32), noise(2, 32) * 1e7
    assert_rows_close(linear(x), x.double() @ linear.weight.double().T + linear.bias, 1e-5)


def test_more_rows_than_the_limit_go_the_plain_way():
    linear, x = linear_of(torch.int8, torch.float32, 8, 32), noise(101, 32)
    assert torch.equal(linear(x), formats.multiply(x, linear.weight, linear.scale, linear.bias))


def test_torch_compile_takes_the_operators_in_one_graph_for_any_batch():
    linear = linear_of(torch.bfloat16, torch.float32, 16, 16)
    linear.kernel = functools.partial(gpu_product.multiply, most_rows=4)
    _, _, *vectors = block_call(1, 1, 16)
    kv, positions, tables = scattered([3, 20, 9], 1, 16, 16, torch.float32)

    def run(x, history, positions, tables):
        y, history = gpu_codec.mix(x, history, *vectors)
        return gpu_attention.paged(linear(y), kv, positions, tables), history

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager" if INTERPRETED else "inductor")
    with torch.fx.experimental._config.patch(backed_size_oblivious=True, use_duck_shape=False):
        for rows, stance in ((3, "default"), (1, "fail_on_recompile"), (2, "fail_on_recompile")):
            call = noise(rows, 2, 16), noise(rows, 6, 16), positions[:rows].clone(), tables[:rows].clone()
            for tensor in call:
                torch._dynamo.mark_dynamic(tensor, 0)
            with torch.compiler.set_stance(stance):
                torch.testing.assert_close(compiled(*call), run(*call))


@on_a_card
def test_a_graph_follows_new_lengths_and_tables():
    kv, positions, tables = scattered([1, 5000, 300], 2, 128, 256, HALF)
    queries = noise(3, 12, 128, dtype=HALF)
    gpu_attention.paged(queries, kv, positions, tables)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = gpu_attention.paged(queries, kv, positions, tables)
    for tensor in (positions, tables):
        tensor.copy_(tensor.roll(1, 0))
    graph.replay()
    assert_rows_close(got, plain_attention(queries, kv, positions, tables), ERROR[HALF])


@pytest.fixture
def load(monkeypatch):
    """A rig with plain torch parts, whose language model's weights are `stored` so."""

    def load(stored, checkpoint=parity.CHECKPOINT, voices=parity.VOICES):
        formats = TorchFormat(torch.float32, torch.float32), TorchFormat(stored, torch.float32)
        placement = Placement(torch.device(DEVICE), torch.float32, *formats)
        with monkeypatch.context() as loading:
            loading.setattr("workerpool.engine.runtime.load.choose_placement", lambda *_: placement)
            loading.setattr(gpu_kernels, "choose", lambda *_: [])
            loading.setattr("workerpool.engine.runtime.graphs.capture_all", lambda *_: False)
            return Rig(checkpoint, voices, device=DEVICE, batch_per_worker=2, no_compile=True)

    monkeypatch.setattr(gpu_kernels, "LENGTHS", (140, 3))  # The interpreter is slow.
    monkeypatch.setattr(gpu_kernels, "ROW_LIMITS", (16, 20))
    return load


def choose(rig):
    return gpu_kernels.choose(rig.family, Trial(rig.family, 2, 2), 1e-3)


def in_use(rig):
    """Judged by the model itself, not by what `choose` says."""
    modules = list(rig.family.model.modules())
    used = {
        "attention": rig.family.attention is not None,
        "codec": any(isinstance(each, codec.Block) and each.mix is not codec.mix for each in modules),
        "product": any(isinstance(each, formats.TorchLinear) and each.kernel for each in modules),
    }
    return [name for name, is_used in used.items() if is_used]


@pytest.fixture
def whatever_their_speed(monkeypatch):
    monkeypatch.setattr(gpu_kernels, "_check_faster", lambda *_: None)


def test_all_three_together_give_upstreams_audio(load, whatever_their_speed):
    rig, case = load(torch.bfloat16), parity.CASES[1]  # The checkpoint's weights are exact in bfloat16.
    assert choose(rig) == in_use(rig) == ["attention", "codec", "product"]
    with torch.profiler.profile() as profile:
        audio = rig.say(**parity.options(case), max_frames=2)
    operators = {f"workerpool::{name}" for name in ("paged_attention", "codec_mix", "narrow_product")}
    assert operators <= {event.name for event in profile.events()}
    wanted, _ = soundfile.read(case["audio"], dtype="int16", frames=2 * 3200)
    assert parity.snr(wanted, memoryview(audio).cast("h")) >= 60


def test_kernels_that_are_broken_on_purpose_are_left_out(load, whatever_their_speed, monkeypatch, caplog):
    paged, mix, multiply = gpu_attention.paged, gpu_codec.mix, gpu_product.multiply

    def first_block_only(queries, kv, positions, tables):
        return paged(queries, kv, positions.clamp(max=127), tables)

    def first_slots_history(x, history, *rest):
        return mix(x, history[:1].expand_as(history), *rest)

    def wrong_in_a_larger_tile(x, *rest, most_rows):
        return multiply(x.flip(0), *rest, most_rows)

    monkeypatch.setattr(gpu_attention, "paged", first_block_only)
    monkeypatch.setattr(gpu_codec, "mix", first_slots_history)
    monkeypatch.setattr(gpu_product, "multiply", wrong_in_a_larger_tile)
    rig = load(torch.int8, parity.REALTIME_CHECKPOINT, parity.REALTIME_VOICES)
    assert choose(rig) == in_use(rig) == []
    assert caplog.text.count("differs from its eager form") == 3


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter is sure to be slower, by a hundred times")
def test_kernels_that_are_slower_are_left_out(load, caplog):
    rig = load(torch.int8, parity.REALTIME_CHECKPOINT, parity.REALTIME_VOICES)
    with caplog.at_level(logging.INFO, "workerpool"):
        assert choose(rig) == in_use(rig) == []
    assert caplog.text.count("kernel is left out: it takes") == 3


@on_a_card
def test_on_a_card_no_kernel_fails_its_comparison(load, caplog):
    rig = load(torch.int8)
    assert choose(rig) == in_use(rig)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
