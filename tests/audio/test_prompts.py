import io
import os
import random
import struct
import tracemalloc
import zipfile

import pytest
import safetensors.torch
import torch

from tests.audio.models import FOREIGN_PROMPT, load_with_torch, prompt, saved
from tests.support import FIXTURES
from workerpool.audio.prompts import load_prompt, shape_of
from workerpool.errors import InvalidRequest, TooLarge
from workerpool.messages import PromptShape


def assert_holds(voice, parts):
    tensors = safetensors.torch.load(voice.data)
    assert torch.equal(tensors.pop("negative_hidden"), parts["neg_tts_lm"]["last_hidden_state"][0, -1].float())
    assert {name: tensor.dtype for name, tensor in tensors.items()} == dict.fromkeys(tensors, torch.float32)
    for branch, part in ("lower", "lm"), ("positive", "tts_lm"), ("negative", "neg_tts_lm"):
        cache = parts[part]["past_key_values"]
        expected = torch.stack([torch.cat(cache["key_cache"]), torch.cat(cache["value_cache"])], dim=1)
        assert torch.equal(tensors[branch], expected.transpose(2, 3).float())
    assert voice.positions == tensors["positive"].shape[2]


def repacked(data, change=lambda name, content: content, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file := io.BytesIO(), "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return file.getvalue()


def with_pickle(pickle, data=None):
    return repacked(data or prompt(400), lambda name, content: pickle if name.endswith("data.pkl") else content)


def refusal(data) -> str:
    """The message, having checked that little memory went into it."""
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest) as caught:
            load_prompt("ann", data)
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()
    assert len(caught.value.message) < 300
    return caught.value.message


@pytest.mark.parametrize("file", sorted((FIXTURES / "realtime").rglob("*.pt")), ids=lambda file: file.stem)
def test_a_released_voice_is_what_torch_loads(file):
    assert_holds(load_prompt("ann", file.read_bytes()), load_with_torch(file))


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_same_as_plain_dicts(dtype, protocol):
    parts = load_with_torch(FOREIGN_PROMPT, dtype)
    voice = load_prompt("ann", saved(parts, pickle_protocol=protocol))
    assert_holds(voice, parts)
    assert shape_of(voice) == PromptShape(2, 3, 2, 16, 96)


def test_the_digest_follows_the_values_and_not_the_form():
    parts = load_with_torch(FOREIGN_PROMPT, torch.float32)
    for part in parts.values():
        part["past_key_values"] = tuple(zip(*part["past_key_values"].values(), strict=True))
    assert load_prompt("ann", saved(parts)).digest == load_prompt("bo", FOREIGN_PROMPT.read_bytes()).digest
    assert load_prompt("ann", prompt(200)).digest != load_prompt("ann", prompt(400)).digest


def test_tensors_may_be_views_of_one_storage():
    parts = load_with_torch(FOREIGN_PROMPT)
    whole = torch.randn(6, 1, 150, 2, 16, generator=torch.Generator().manual_seed(0))
    layers = list(whole[:, :, 3::2].transpose(2, 3))
    parts["tts_lm"]["past_key_values"] = {"key_cache": layers[:3], "value_cache": layers[3:]}
    assert_holds(load_prompt("ann", saved(parts)), parts)


@pytest.mark.parametrize("protocol", [2, 4])
def test_loading_runs_no_code(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "mkdir" in refusal(saved({**load_with_torch(FOREIGN_PROMPT), "extra": Trap()}, pickle_protocol=protocol))
    assert not (tmp_path / "ran").exists()


def each_layer(change):
    return lambda cache: {field: [change(layer) for layer in layers] for field, layers in cache.items()}


@pytest.mark.parametrize(
    ("part", "field", "change", "hint"),
    [
        ("lm", "past_key_values", each_layer(lambda layer: layer / 0), "not finite"),
        ("neg_tts_lm", "last_hidden_state", lambda state: state * torch.nan, "not finite"),
        ("neg_tts_lm", "last_hidden_state", lambda state: state[0], "hidden state"),
        ("lm", "past_key_values", each_layer(lambda layer: layer.long()), "LongStorage"),
        ("lm", "past_key_values", each_layer(lambda layer: layer[:, :, :0]), "empty"),
        ("lm", "past_key_values", each_layer(lambda layer: layer[:, :1]), "belong together"),
        ("lm", "past_key_values", each_layer(lambda layer: layer.repeat(1, 1, 20, 1)), "belong together"),
        ("lm", "past_key_values", each_layer(lambda layer: layer.repeat(2, 1, 1, 1)), "one shape"),
        ("lm", "past_key_values", lambda cache: cache | {"key_cache": cache["key_cache"][1:]}, "one shape"),
        ("lm", "past_key_values", lambda _: None, "one shape"),
        ("lm", "past_key_values", lambda _: [], "one shape"),
        ("lm", "past_key_values", lambda _: dict.fromkeys(["key_cache", "value_cache"], bytes_as_storage()), "shape"),
        ("tts_lm", "past_key_values", each_layer(lambda layer: layer[:, :, :1].expand(1, 2, 10**9, 16)), "past its"),
        ("tts_lm", "past_key_values", lambda _: [[torch.zeros(1, 2, 2**17, 16).half()] * 2] * 3, "too large"),
    ],
)
def test_wrong_tensors_are_refused(part, field, change, hint):
    parts = load_with_torch(FOREIGN_PROMPT)
    parts[part][field] = change(parts[part][field])
    assert hint in refusal(saved(parts))


def bytes_as_storage():
    return torch.zeros(2**20).half()._typed_storage()


def tensor_pickle(offset, length, stride):
    def number(value):
        return b"\x8a\x10" + value.to_bytes(16, "little", signed=True)

    storage = b"(Nctorch\nBFloat16Storage\nX\x01\0\0\x000NNtQ"
    view = number(offset) + number(length) + b"\x85" + number(stride) + b"\x85"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"\x89NtR."


@pytest.mark.parametrize(
    ("pickle", "hint"),
    [
        (tensor_pickle(0, 2, 1), "has no lm.past_key_values"),
        (tensor_pickle(10**6, 2, 1), "past its data"),
        (tensor_pickle(0, 2, 2**63), "past its data"),
        (tensor_pickle(0, 2**62, 0), "past its data"),
        (tensor_pickle(-1, 2, 1), "damaged"),
        (tensor_pickle(0, 2, -1), "damaged"),
        (b"}r\xff\xff\xff\x7f.", "has no lm"),
        (b"X\xff\xff\xff\x7fab.", "damaged"),
        (b"})" + b"q\x00h\x00\x86" * 100 + b"Ns.", "damaged"),
        (b")" + b"\x85" * 10_000 + b".", "has no lm"),
        (b"N" * 300_000 + b".", "too many parts"),
        (b"(ios\nsystem\n.", "INST"),
    ],
    ids=range(12),
)
def test_a_hostile_pickle_costs_little(pickle, hint):
    assert hint in refusal(with_pickle(pickle))


def test_a_hostile_archive_costs_little():
    bomb = repacked(prompt(400), lambda name, data: bytes(2**25) if name.endswith("/0") else data, zipfile.ZIP_DEFLATED)
    assert "compressed" in refusal(bomb)
    overlapping = bytearray(prompt(400))
    struct.pack_into("<II", overlapping, overlapping.rindex(b"PK\x01\x02") + 20, 2**31, 2**31)
    assert "more bytes" in refusal(bytes(overlapping))
    assert "too many parts" in refusal(b"PK\x03\x04" + b"PK\x01\x02" * 5000)
    assert "big-endian" in refusal(repacked(prompt(400), lambda name, data: b"big" if "byteorder" in name else data))
    assert "torch.save" in refusal(b"RIFF")
    with pytest.raises(TooLarge):
        load_prompt("ann", prompt(400) + bytes(25 * 2**20))


def test_any_damage_is_a_refusal_or_a_well_formed_voice():
    whole, rng, refused = prompt(400), random.Random(0), 0
    with zipfile.ZipFile(io.BytesIO(whole)) as archive:
        pickle = archive.read(archive.namelist()[0])
    for attempt in range(600):
        data = bytearray(pickle if attempt % 3 else whole)
        start = rng.randrange(len(data))
        data[start : start + rng.choice([0, 1, 1, 1, 5, 10**6])] = rng.randbytes(1)
        try:
            voice = load_prompt("ann", with_pickle(bytes(data), whole) if attempt % 3 else bytes(data))
        except InvalidRequest:
            refused += 1
        else:
            assert all(tensor.isfinite().all() for tensor in safetensors.torch.load(voice.data).values())
    assert 300 < refused < 600
