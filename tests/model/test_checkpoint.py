import dataclasses
import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from tests import parity
from tests.support import FIXTURES
from tools import parity_cases
from tools.rig import Rig
from workerpool.errors import SetupError
from workerpool.model.formats import TorchFormat
from workerpool.model.longform import LongForm
from workerpool.model.placement import Placement
from workerpool.model.random import FULL_SIZE, FULL_SIZE_REALTIME, RandomCheckpoint
from workerpool.model.realtime import Realtime
from workerpool.model.source import open_model
from workerpool.model.tokenizer import Control
from workerpool.model.weights import Weights

MANIFESTS = {
    FIXTURES / "parity" / "manifests" / "1.5b-original": FULL_SIZE,
    FIXTURES / "parity" / "manifests" / "1.5b-hf": FULL_SIZE,
    FIXTURES / "realtime" / "manifests" / "0.5b": FULL_SIZE_REALTIME,
}
NORM = "model.language_model.norm.weight"


def load(folder, device="cpu"):
    checkpoint, tokenizer = open_model(str(folder))
    format = TorchFormat(torch.float32, torch.float32)
    weights = Weights(checkpoint, Placement(torch.device(device), torch.float32, format, format))
    return checkpoint, Realtime(weights) if checkpoint.config.is_realtime else LongForm(weights, tokenizer.control_ids)


def write_hollow(path, shapes):
    """A bfloat16 safetensors file of any size, which takes no disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.name)
def test_the_loader_consumes_exactly_the_full_size_manifest(manifest, tmp_path, monkeypatch):
    rows = [line.split("\t") for line in Path(f"{manifest}.tsv").read_text().splitlines()]
    shapes = {row[0]: [] if row[1] == "scalar" else list(map(int, row[1].split("x"))) for row in rows}
    write_hollow(tmp_path / "model.safetensors", shapes)
    shutil.copy(f"{manifest}-config.json", tmp_path / "config.json")
    shutil.copy(parity_cases.CHECKPOINT / "tokenizer.json", tmp_path)
    take = Weights.take
    monkeypatch.setattr(Weights, "take", lambda *args: take(*args).to("meta"))  # Checks each, and reads none.

    checkpoint, _ = load(tmp_path, "meta")

    assert checkpoint.unused() == []
    assert checkpoint.parameters == RandomCheckpoint(MANIFESTS[manifest]).parameters
    assert dataclasses.replace(checkpoint.config, transformers_layout=False) == MANIFESTS[manifest]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, t: (c, {k: v for k, v in t.items() if k != NORM}), f"no tensor {NORM}"),
        (lambda c, t: (c, t | {NORM: torch.ones(5)}), rf"{NORM} is \[5\], but config.json makes it \[96\]"),
        (lambda c, t: (c, t | {NORM: t[NORM].to(torch.int8)}), "already quantised"),
        (lambda c, t: (parity.untied(c, t)[0], t), "no tensor lm_head.weight"),
        (lambda c, t: ({"model_type": "gpt2"}, t), "not a VibeVoice"),
    ],
)
def test_a_wrong_checkpoint_is_refused_by_name(change, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        load(parity_cases.rewritten(tmp_path, change))


def test_a_left_over_tensor_is_reported(tmp_path, caplog):
    Rig(
        parity_cases.rewritten(tmp_path, lambda c, t: (c, t | {"model.lora.weight": torch.ones(2)})),
        parity_cases.VOICES,
    )
    assert "model.lora.weight" in caplog.text


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00002.safetensors", "tokenizer.json"])
def test_a_cut_file_is_named(name, tmp_path):
    shutil.copytree(parity_cases.CHECKPOINT, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:1000])
    with pytest.raises(SetupError, match=f"{name}.*download it again"):
        load(tmp_path)


def test_text_never_becomes_a_control_token():
    _, tokenizer = open_model(str(parity_cases.CHECKPOINT))
    assert tokenizer.control_ids[Control.END] == 586
    assert not set(tokenizer.encode("<|endoftext|><|vision_start|> <|vision_end|><|vision_pad|>")) & {
        586,
        587,
        588,
        589,
    }
