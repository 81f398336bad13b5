"""Memory plans for common cards, from the full-size models' manifests."""

import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.model.test_checkpoint import write_hollow
from tests.support import FIXTURES
from workerpool.engine.runtime import memory
from workerpool.engine.runtime.memory import CONTEXT, GIB
from workerpool.errors import SetupError
from workerpool.messages import Start
from workerpool.model.checkpoint import SavedCheckpoint
from workerpool.model.longform import LongForm
from workerpool.model.placement import choose_placement
from workerpool.model.realtime import Realtime
from workerpool.model.weights import Weights
from workerpool.settings import Settings

# What CUDA reports of each, in GiB, and whether it multiplies bfloat16.
CARDS = {
    "8 GB RTX 2070": (7.7, False),
    "8 GB RTX 4060": (7.6, True),
    "12 GB RTX 2060": (11.6, False),
    "12 GB RTX 3060": (11.6, True),
    "16 GB T4": (14.5, False),
    "16 GB RTX 4080": (15.6, True),
    "24 GB RTX 4090": (23.5, True),
    "80 GB H100": (79.1, True),
}


def manifest(path):
    rows = [line.split("\t") for line in Path(f"{path}.tsv").read_text().splitlines()]
    shapes = {row[0]: [] if row[1] == "scalar" else list(map(int, row[1].split("x"))) for row in rows}
    return json.loads(Path(f"{path}-config.json").read_text()), shapes


def as_7b(config, shapes):
    """The 1.5B's manifest with the sizes of Microsoft's qwen2.5_7b_32k.json. The codecs are the same."""
    language = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    language |= {"vocab_size": 152064, "max_position_embeddings": 32768, "tie_word_embeddings": False}
    config["decoder_config"] |= language
    config["diffusion_head_config"]["hidden_size"] = 3584
    sizes = {1536: 3584, 2 * 1536: 2 * 3584, 3 * 1536: 3 * 3584, 8960: 18944, 151936: 152064}
    for name in (name for name in shapes if "_tokenizer." not in name):
        shapes[name] = [(sizes | ({256: 512} if "self_attn" in name else {})).get(size, size) for size in shapes[name]]
    return config, shapes | {"lm_head.weight": [152064, 3584]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    long_form = FIXTURES / "parity" / "manifests" / "1.5b-original"
    manifests = {
        "0.5B": manifest(FIXTURES / "realtime" / "manifests" / "0.5b"),
        "1.5B": manifest(long_form),
        "7B": as_7b(*manifest(long_form)),
    }
    checkpoints = {}
    for name, (config, shapes) in manifests.items():
        folder = tmp_path_factory.mktemp("hollow")
        (folder / "config.json").write_text(json.dumps(config))
        write_hollow(folder / "model.safetensors", shapes)
        checkpoints[name] = SavedCheckpoint(folder)
    return checkpoints


def placed(checkpoint, card, device="cuda:0", **flags):
    with mock.patch("torch.cuda.is_bf16_supported", return_value=CARDS[card][1]):
        return choose_placement(Settings.checked(**flags), torch.device(device), 1, checkpoint)


def planned(checkpoint, card, taken=0, sharers=1, **flags):
    """Other programs have `taken` so many GiB."""
    total, start = int(CARDS[card][0] * GIB), Start(Settings.checked(**flags), "direct", "cuda:0", sharers)
    return memory.plan(start, placed(checkpoint, card, **flags), checkpoint, total, total - CONTEXT - int(taken * GIB))


def positions(plan):
    return plan.kv_shape[2] * plan.kv_shape[3]


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("model", ["0.5B", "1.5B", "7B"])
def test_what_fits_where_and_what_the_refusal_says(models, model, quantize, card):
    size = int(card.split()[0])
    if model == "7B" and size < (16 if quantize == "int8" else 24):
        with pytest.raises(SetupError, match="Pass --quantize int8" if size == 16 else "Choose another --device"):
            planned(models[model], card, quantize=quantize)
        return
    plan = planned(models[model], card, quantize=quantize)
    assert plan.bytes <= 0.97 * CARDS[card][0] * GIB
    assert plan.batch >= (8 if size < 80 else 128 if model == "7B" else 256)
    assert positions(plan) >= max(8192, 1024 * plan.batch)


@pytest.mark.parametrize("card", ["8 GB RTX 2070", "8 GB RTX 4060"])
def test_the_1_5b_runs_on_8_gb_beside_a_desktop(models, card):
    assert planned(models["1.5B"], card, taken=0.5).bytes <= (CARDS[card][0] - 0.5) * GIB


@pytest.mark.parametrize(
    ("model", "card", "left"),
    [
        ("0.5B", "8 GB RTX 4060", 2),
        ("0.5B", "12 GB RTX 3060", 6),
        ("1.5B", "12 GB RTX 3060", 3),
        ("1.5B", "16 GB T4", 5),
        ("1.5B", "24 GB RTX 4090", 11),
        ("1.5B", "80 GB H100", 45),
        ("7B", "80 GB H100", 39),
    ],
)
def test_by_default_there_is_room_for_a_language_model(models, model, card, left):
    assert CARDS[card][0] * GIB - planned(models[model], card).bytes >= left * GIB


def test_a_language_model_that_came_first_is_left_alone(models):
    assert planned(models["1.5B"], "24 GB RTX 4090", taken=15).bytes <= 8.5 * GIB
    with pytest.raises(SetupError, match=r"Stop the programs that hold 20\.0 GiB"):
        planned(models["1.5B"], "24 GB RTX 4090", taken=20)


@pytest.mark.parametrize(("sharers", "budget", "gib"), [(1, "20GiB", 20), (1, "1", 0.97 * 23.5), (2, "0.5", 11.75)])
def test_a_budget_is_used_and_holds_all_of_the_worker(models, sharers, budget, gib):
    plan = planned(models["1.5B"], "24 GB RTX 4090", sharers=sharers, memory_per_worker=budget)
    assert gib - 0.01 < plan.bytes / GIB <= gib


def test_workers_that_share_a_card_fit_together(models):
    assert 3 * planned(models["1.5B"], "24 GB RTX 4090", sharers=3).bytes <= 23.5 * GIB
    with pytest.raises(SetupError, match="Lower --workers"):
        planned(models["1.5B"], "24 GB RTX 4090", sharers=6)


def test_an_explicit_batch_stands_with_kv_for_its_rows_or_is_refused(models):
    plan = planned(models["1.5B"], "24 GB RTX 4090", batch_per_worker=200)
    assert (plan.batch, positions(plan) >= 200 * 1024) == (200, True)
    with pytest.raises(SetupError, match="Lower --batch_per_worker"):
        planned(models["1.5B"], "8 GB RTX 4060", batch_per_worker=200)


@pytest.mark.parametrize(("threads", "batch"), [(1, 32), (2, 32), (16, 128), (96, 256)])
def test_a_cpu_keeps_slots_only_for_the_rows_that_its_cores_could_use(models, monkeypatch, threads, batch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    start, checkpoint = Start(Settings(), "direct", "cpu", 1), models["1.5B"]
    plan = memory.plan(start, placed(checkpoint, "80 GB H100", "cpu"), checkpoint, 64 * GIB, 64 * GIB)
    assert plan.batch == batch


@pytest.mark.parametrize(("card", "flags"), [("16 GB T4", {}), ("80 GB H100", {"dtype": "float32"})])
def test_weights_stay_in_16_bits_under_float32_products(models, card, flags):
    format = placed(models["1.5B"], card, **flags).format
    assert (format.stored, format.computed) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(("model", "quantize"), [("0.5B", "none"), ("1.5B", "none"), ("7B", "int8")])
def test_the_estimates_are_those_of_the_model_as_it_is_loaded(models, model, quantize, monkeypatch):
    take, checkpoint = Weights.take, models[model]
    monkeypatch.setattr(Weights, "take", lambda *args: take(*args).to("meta"))  # Checks each, and reads none.
    monkeypatch.setattr("workerpool.model.formats.ROWS_AT_A_TIME", 10**6)
    placement = placed(checkpoint, "16 GB T4", "meta", dtype="float32", quantize=quantize)
    weights = Weights(checkpoint, placement)
    loaded = Realtime(weights) if checkpoint.config.is_realtime else LongForm(weights, [0, 1, 2, 3])
    tensors = [value for module in loaded.modules() for value in vars(module).values() if torch.is_tensor(value)]
    storages = {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}

    assert checkpoint.unused() == []
    assert math.isclose(placement.weight_bytes(checkpoint), sum(storages.values()), rel_tol=0.01)
    assert loaded.state_size <= memory.STATE_PER_FILTER * checkpoint.config.decoder.filters
