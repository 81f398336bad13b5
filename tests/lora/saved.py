"""Adapters for the parity checkpoint, in the trainer's layout, written with only torch and safetensors."""

import functools
import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tools import parity_cases

ATTENTION, MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")


@functools.cache
def tensors_of(part):
    prefix = f"model.{part}."
    shards = map(load_file, parity_cases.CHECKPOINT.glob("*.safetensors"))
    return {n.removeprefix(prefix): t for shard in shards for n, t in shard.items() if n.startswith(prefix)}


def trained(part, seed):
    generator = torch.Generator().manual_seed(seed)
    return {n: t * (1 + 0.2 * torch.randn(t.shape, generator=generator)) for n, t in sorted(tensors_of(part).items())}


def factors(rank=4, targets=ATTENTION + MLP, seed=0):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in sorted(tensors_of("language_model").items()):
        if name.endswith(tuple(f"{target}.weight" for target in targets)):
            layer, (outputs, inputs) = f"base_model.model.{name.removesuffix('.weight')}", weight.shape
            tensors[f"{layer}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            tensors[f"{layer}.lora_B.weight"] = 0.02 * torch.randn(outputs, rank, generator=generator)
    return tensors


def write(folder, tensors=None, head=None, connectors=None, **config):
    """Like the trainer, it saves the head and the connectors even if they are the base model's."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(factors() if tensors is None else tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config))
    save_whole_parts(folder, head or tensors_of("prediction_head"), connectors)
    return folder


def save_whole_parts(folder, head, connectors=None):
    (folder / "diffusion_head").mkdir(parents=True, exist_ok=True)
    for each in folder, folder / "diffusion_head":
        torch.save(head, each / "diffusion_head_full.bin")
    for name in "acoustic_connector", "semantic_connector":
        (folder / name).mkdir(exist_ok=True)
        torch.save((connectors or {}).get(name) or tensors_of(name), folder / name / "pytorch_model.bin")


def two_adapters(folder):
    """For `lora=`. One changes two projections, and the other all that it can."""
    connectors = {name: trained(name, 2) for name in ("acoustic_connector", "semantic_connector")}
    write(folder / "heavy" / "lora", factors(7, seed=1), trained("prediction_head", 1), connectors, r=7)
    return {
        "light": write(folder / "light", factors(4, ("q_proj", "v_proj")), lora_alpha=32),
        "heavy": folder / "heavy",
    }


def decibels(wanted, got):
    return parity_cases.snr(np.frombuffer(wanted, "<i2"), np.frombuffer(got, "<i2"))


def in_one_batch(rig, requests):
    jobs = [rig.add(**each) for each in requests]
    rig.finish()
    return [rig.audio[job] for job in jobs]
