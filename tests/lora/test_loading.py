"""What is refused at the start, and what the message names."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.lora.saved import factors, save_whole_parts, tensors_of, trained, write
from tools import parity_cases
from workerpool.errors import SetupError
from workerpool.model.source import open_adapters, open_model
from workerpool.settings import Settings

QUERY = "base_model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"


def opened(model=parity_cases.CHECKPOINT, **lora):
    settings = Settings.checked(model=model, lora=lora)
    checkpoint, _ = open_model(settings.model, adapter_paths=settings.adapters.values())
    return open_adapters(settings, checkpoint)


def pair(layer, outputs=96, inputs=96):
    name = f"base_model.model.{layer}"
    return {f"{name}.lora_A.weight": torch.ones(4, inputs), f"{name}.lora_B.weight": torch.ones(outputs, 4)}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(96)}, "lora_magnitude_vector of .* does not fit"),
        ({f"{QUERY}.lora_B.bias": torch.ones(96)}, r"lora_B\.bias of .* does not fit"),
        ({"base_model.model.embed_tokens.lora_embedding_A": torch.ones(4, 608)}, "lora_embedding_A of"),
        ({"base_model.model.norm.weight": torch.ones(96)}, r"norm\.weight of .* replaces a weight of the language"),
        (pair("layers.3.self_attn.q_proj"), r"layers\.3\..* is not for a projection"),
        (pair("lm_head", 608), "lm_head.* is not for a projection"),
        (pair("layers.0.self_attn.q_proj", 3584, 3584), r"\[3584, 3584\], not \[96, 96\]. Give --model"),
        (pair("prediction_head.nothing"), r"prediction_head\.nothing.* does not fit"),
        ({B: None}, "q_proj.lora_A.weight of .* lacks its other half"),
        ({A: torch.ones(5, 96)}, "q_proj.lora_A.weight of .* not matrices of rank 4"),
        ({B: torch.full([96, 4], torch.nan)}, "q_proj.lora_B.weight of .* not finite"),
        ({B: torch.ones(96, 4, dtype=torch.int8)}, "q_proj.lora_B.weight of .* quantised"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(more, message, tmp_path):
    write(tmp_path, {name: tensor for name, tensor in (factors() | more).items() if tensor is not None})
    with pytest.raises(SetupError, match=f"--lora mine: tensor .*{message}"):
        opened(mine=tmp_path)


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"peft_type": "LOHA"},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa_niter_4"},
        {"fan_in_fan_out": True},
        {"layer_replication": [[0, 2], [1, 3]]},
        {"alora_invocation_tokens": [1]},
        {"option_of_a_later_release": 2},
        {"r": 0},
        {"lora_alpha": "much"},
        {"lora_alpha": float("nan")},
        {"alpha_pattern": {"q_proj": float("inf")}},
    ],
    ids=str,
)
def test_an_option_that_is_not_implemented_is_named(option, tmp_path):
    with pytest.raises(SetupError, match=rf"adapter_config.json .*\b{next(iter(option))}\b"):
        opened(mine=write(tmp_path, **option))


def test_an_adapter_that_changes_nothing_is_refused(tmp_path):
    untrained = {name: tensor * ("lora_A" in name) for name, tensor in factors().items()}
    with pytest.raises(SetupError, match="would have no effect"):
        opened(mine=write(tmp_path, untrained))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_never_run(tmp_path):
    torch.save({"cond_proj.weight": Touches(tmp_path / "ran")}, write(tmp_path) / "diffusion_head_full.bin")
    with pytest.raises(SetupError, match=r"diffusion_head_full\.bin holds more than named tensors"):
        opened(mine=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "diffusion_head_full.bin", "adapter_config.json"])
@pytest.mark.parametrize("size", [0, 20])
def test_a_cut_file_is_named(name, size, tmp_path):
    (file := write(tmp_path) / name).write_bytes(file.read_bytes()[:size])
    with pytest.raises(SetupError, match=f"{name}.*download it again"):
        opened(mine=tmp_path)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_half_of_an_adapter_is_refused_even_with_a_trained_head(name, tmp_path):
    (write(tmp_path, head=trained("prediction_head", 0)) / name).unlink()
    with pytest.raises(SetupError, match=name.partition(".")[0]):
        opened(mine=tmp_path)


def test_copies_of_the_head_must_agree(tmp_path):
    torch.save(trained("prediction_head", 0), write(tmp_path) / "diffusion_head_full.bin")
    with pytest.raises(SetupError, match="differs from its copy"):
        opened(mine=tmp_path)


def test_the_digest_follows_the_content_and_not_the_place_or_the_form(tmp_path):
    whole_model = {name.replace(".layers.", ".model.language_model.layers."): t for name, t in factors().items()}
    (old := write(tmp_path / "old")).joinpath("adapter_model.safetensors").unlink()
    torch.save(factors(), old / "adapter_model.bin")
    torch.save(Touches(tmp_path / "ran"), write(tmp_path / "run" / "lora") / "training_args.bin")
    same = opened(a=write(tmp_path / "a"), b=tmp_path / "run", c=write(tmp_path / "c", whole_model), d=old)
    others = opened(a=write(tmp_path / "e", lora_alpha=9), b=write(tmp_path / "f", head=trained("prediction_head", 0)))
    assert len({each.digest() for each in same}) == 1
    assert len({each.digest() for each in same + others}) == 3


def test_a_checkpoints_digest_is_the_same_in_every_release_and_any_shards(tmp_path):
    """Books keep their audio under it."""
    digests = {
        open_model(str(each))[0].digest()
        for each in (parity_cases.CHECKPOINT, parity_cases.rewritten(tmp_path, lambda *both: both))
    }
    assert digests == {"8e6df982cee0bb57cf31de07c7dc8f0713852af3e55e0f50d5d68b085fa7915d"}


def test_one_changed_value_changes_a_checkpoints_digest_even_in_place(tmp_path):
    def changed(config, tensors):
        tensors["model.language_model.embed_tokens.weight"][-1, -1] += 1
        return config, tensors

    digests = {
        open_model(str(parity_cases.rewritten(tmp_path, how)))[0].digest() for how in (lambda *both: both, changed)
    }
    assert len(digests) == 2


@pytest.mark.parametrize("root", ["", "lora"])
def test_an_adapter_is_not_a_model_and_does_not_lie_unused_in_one(root, tmp_path):
    write(tmp_path / root)
    with pytest.raises(SetupError, match=r"is a LoRA adapter. Pass it with --lora"):
        opened(tmp_path)
    shutil.copytree(
        parity_cases.rewritten(tmp_path.with_suffix(".model"), lambda *both: both), tmp_path, dirs_exist_ok=True
    )
    for lora in {}, {"another": write(tmp_path.with_suffix(".other"))}:
        with pytest.raises(SetupError, match=r"Pass it with --lora .* or remove it if it is merged already"):
            opened(tmp_path, **lora)
    for path in tmp_path, tmp_path / root:
        assert len(opened(tmp_path, mine=path)[0].pairs) == 21


def test_a_head_alone_is_an_adapter(tmp_path):
    save_file(trained("prediction_head", 0), tmp_path / "diffusion_head_full.safetensors")
    assert len(opened(mine=tmp_path)[0].replaced) == len(tensors_of("prediction_head"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "by bitsandbytes.*--quantize int8"),
        ({"architectures": ["VibeVoiceForASRTraining"]}, "speech into text.*VibeVoice-1.5B"),
        ({"model_type": "vibevoice_asr"}, "speech into text"),
    ],
)
def test_a_checkpoint_that_cannot_be_served_is_told_from_its_config(changes, message, tmp_path):
    config = json.loads((parity_cases.CHECKPOINT / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(SetupError, match=message):
        opened(tmp_path)


def test_gguf_is_refused_as_a_file_and_in_a_folder(tmp_path):
    (file := tmp_path / "vibevoice-Q8_0.gguf").touch()
    for model in file, tmp_path:
        with pytest.raises(SetupError, match=r"is in GGUF.*--quantize int8"):
            opened(model)


def test_a_path_that_is_not_an_adapter_gets_advice(tmp_path):
    for path, message in (tmp_path, "has no adapter_config.json"), (tmp_path / "nothing", "neither a folder"):
        with pytest.raises(SetupError, match=message):
            opened(mine=path)
    write(write(tmp_path) / "lora")
    with pytest.raises(SetupError, match="one adapter at its top and another"):
        opened(mine=tmp_path)


@pytest.mark.parametrize("model", [parity_cases.REALTIME_CHECKPOINT, "piper"])
def test_only_the_long_form_models_take_adapters(model, tmp_path):
    with pytest.raises(SetupError, match=r"--lora(: Piper takes no| is for the 1.5B)"):
        opened(model, mine=write(tmp_path))


@pytest.mark.parametrize("given", [["./folder"], ["=folder"], ["name="], ["two words=folder"], ["a=one", "a=other"]])
def test_a_flag_that_is_not_one_name_for_one_path_is_refused(given):
    with pytest.raises(SetupError, match="--lora: "):
        Settings.checked(lora=given)


@pytest.mark.parametrize(
    ("file", "part"),
    [
        ("diffusion_head_full.pt", "prediction_head"),
        ("prediction_head/model.safetensors", "prediction_head"),
        ("acoustic_connector/weights.pth", "acoustic_connector"),
        ("semantic_connector.pt", "semantic_connector"),
    ],
)
def test_a_part_saved_under_another_usual_name_is_used(file, part, tmp_path):
    save_file(factors(), tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 4}')
    torch.save({"state": {}}, tmp_path / "optimizer.pt")
    (path := tmp_path / file).parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(trained(part, 0), path)
    assert opened(mine=tmp_path)[0].replaced.keys() == {f"{part}.{name}" for name in tensors_of(part)}


def test_a_head_is_not_served_without_the_language_adapter_that_lies_in_a_subfolder(tmp_path):
    save_whole_parts(tmp_path, trained("prediction_head", 0))
    write(tmp_path / "llm")
    with pytest.raises(SetupError, match=r"llm/adapter_model\.safetensors would have no effect"):
        opened(mine=tmp_path)


def test_a_run_that_trained_only_the_head_is_not_a_model(tmp_path):
    """The trainer then saves the whole language model, with its config, in the adapter's folder."""
    save_whole_parts(tmp_path, trained("prediction_head", 0))
    save_file(tensors_of("language_model"), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(SetupError, match=r"is a LoRA adapter. Pass it with --lora"):
        opened(tmp_path)


def test_only_the_first_start_reads_the_weights_for_their_digest(tmp_path, monkeypatch):
    model = str(parity_cases.rewritten(tmp_path, lambda *both: both))
    digest = open_model(model)[0].digest()
    monkeypatch.setattr("workerpool.model.checkpoint.digest_of", None)
    assert open_model(model)[0].digest() == digest
