"""Adapters that PEFT makes and saves as the trainer has it do, beside the checkpoints that PEFT merges them into."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import nn
from transformers import Qwen2Config, Qwen2Model

from tests import parity
from tests.lora.saved import ATTENTION, MLP, decibels, in_one_batch, save_whole_parts, tensors_of, trained
from tools import parity_cases
from tools.rig import Rig, torch_products
from workerpool.messages import Stats

REQUEST = parity_cases.options(parity_cases.CASES[1]) | {"max_frames": 16}
HEAD_TARGETS = ["noisy_images_proj", "cond_proj", "gate_proj", "up_proj", "down_proj", "linear"]  # The trainer's.
FINE_TUNES = {
    "narrow": {"language": {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}},
    "whole_head": {"language": {"r": 16, "lora_alpha": 32, "target_modules": [*ATTENTION, *MLP]}, "whole": True},
    "head_adapter": {
        "language": {
            "r": 4,
            "target_modules": ["k_proj", "up_proj", "down_proj"],
            "exclude_modules": r"layers\.1\..*",
            "use_rslora": True,
            "rank_pattern": {"up_proj": 9, r"^layers\.2\.mlp\.down_proj": 1},
            "alpha_pattern": {"self_attn.k_proj": 3},
        },
        "head": {"r": 8, "lora_alpha": 4, "target_modules": HEAD_TARGETS},
        "whole": True,
    },
    "only_head": {"whole": True},
}


def module_of(tensors):
    """Torch modules with these names, for PEFT to find its targets in."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf, _ = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        parent.add_module(leaf, nn.Linear(*tensor.shape[::-1], bias=False) if tensor.ndim == 2 else nn.Module())
        getattr(parent, leaf).weight = nn.Parameter(tensor.clone())
    return root


def wrapped(module, config):
    model = get_peft_model(module, LoraConfig(**config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.02)
    return model


def train(folder, language=None, head=None, whole=False):
    """Saves the adapter, and gives the tensors of the merged checkpoint."""
    config = json.loads((parity_cases.CHECKPOINT / "config.json").read_text())["decoder_config"]
    qwen = Qwen2Model(Qwen2Config(**config))
    qwen.load_state_dict(tensors_of("language_model"))
    qwen = wrapped(qwen, language) if language else qwen
    qwen.save_pretrained(folder)
    names = "prediction_head", "acoustic_connector", "semantic_connector"
    parts = {name: trained(name, len(folder.parent.name)) if whole else tensors_of(name) for name in names}
    if head:
        shim = wrapped(module_of({f"base.{name}": t for name, t in parts["prediction_head"].items()}), head)
        shim.save_pretrained(folder / "diffusion_head")
        save_whole_parts(folder, shim.state_dict(), parts)
        parts["prediction_head"] = shim.merge_and_unload().base.state_dict()
    else:
        save_whole_parts(folder, parts["prediction_head"], parts)
        save_file(parts["prediction_head"], folder / "diffusion_head" / "model.safetensors")
    parts["language_model"] = (qwen.merge_and_unload() if language else qwen).state_dict()
    return {f"model.{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def fine_tunes(tmp_path_factory):
    """Their folders, and the audio of each merged checkpoint and of the base."""
    torch.manual_seed(0)
    folder, audio = (
        tmp_path_factory.mktemp("peft"),
        {None: Rig(parity_cases.CHECKPOINT, parity_cases.VOICES).say(**REQUEST)},
    )
    for name, how in FINE_TUNES.items():
        merged = train(folder / name / "lora", **how)
        checkpoint = parity_cases.rewritten(folder / f"merged_{name}", lambda c, t, merged=merged: (c, t | merged))
        audio[name] = Rig(checkpoint, parity_cases.VOICES).say(**REQUEST)
    return {name: folder / name for name in FINE_TUNES}, audio


def scores(rig, wanted):
    got = in_one_batch(rig, [REQUEST | {"lora": name} for name in wanted])
    assert max(event.rows for event in rig.events if isinstance(event, Stats)) == len(wanted)
    return {name: decibels(wanted[name], audio) for name, audio in zip(wanted, got, strict=True)}


def test_no_fine_tune_sounds_like_another(fine_tunes):
    audio = list(fine_tunes[1].values())
    assert max(decibels(one, other) for at, one in enumerate(audio) for other in audio[:at]) < 25


@pytest.mark.compiler
def test_in_one_batch_on_our_kernels_each_is_its_merged_checkpoint(fine_tunes):
    rig = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, lora=fine_tunes[0])
    assert rig.engine.ready.mode == "compiled"
    print(found := scores(rig, fine_tunes[1]))
    assert min(found.values()) >= 60


def test_in_one_batch_on_torchs_products_each_is_its_merged_checkpoint(fine_tunes):
    with torch_products(torch.float32):
        rig = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, lora=fine_tunes[0], no_compile=True)
    print(found := scores(rig, fine_tunes[1]))
    assert min(found.values()) >= 60


def test_they_fit_a_checkpoint_in_the_layout_of_transformers(fine_tunes, tmp_path):
    rig = Rig(parity_cases.rewritten(tmp_path, parity.transformers_layout), parity_cases.VOICES, lora=fine_tunes[0])
    assert min(scores(rig, fine_tunes[1]).values()) >= 60
