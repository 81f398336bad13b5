"""Reads an adapter's files. Every tensor in them is used, or is known to equal one that is, or stops the start."""

import logging
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from workerpool.errors import SetupError
from workerpool.model.checkpoint import Checkpoint
from workerpool.model.lora.adapter import COPIED_PARTS, LANGUAGE, Adapter, Pair, products
from workerpool.model.lora.layout import CONFIG, PEFT_WEIGHTS
from workerpool.model.lora.peft_config import PeftConfig

log = logging.getLogger("workerpool")

PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_FULL_NAME = re.compile(rf"(?:model\.)?((?:{'|'.join((LANGUAGE, *COPIED_PARTS))})\..+)")
_MERGE = "Merge the fine-tune into its model, and serve that with --model"
_WRONG_MODEL = "Give --model the checkpoint that the adapter was trained on"


class Saved(NamedTuple):
    file: Path
    key: str
    tensor: Tensor

    def __str__(self) -> str:
        return f"tensor {self.key} of {self.file}"


def read_adapter(name: str, files: Mapping[Path, str], checkpoint: Checkpoint) -> Adapter:
    """`files` are as `layout.weight_files` gives them."""
    saved = _read_all(files)
    layers = sorted({found[1] for each in saved if (found := _FACTOR.fullmatch(each))})
    folders = {file.parent for file in files if file.name.startswith(PEFT_WEIGHTS)}
    configs = {folder: PeftConfig.read(folder / CONFIG) for folder in sorted(folders)}
    pairs = {layer: _pair(layer, saved, configs, checkpoint) for layer in layers}
    wholes = {each: whole for each, whole in saved.items() if not _FACTOR.fullmatch(each)}
    adapter = Adapter(
        name,
        {layer: pair for layer, pair in pairs.items() if pair.scale and pair.up.any() and pair.down.any()},
        {each: whole.tensor for each, whole in wholes.items() if _differs(each, whole, checkpoint)},
    )
    if not (changed := [part for part in (LANGUAGE, *COPIED_PARTS) if adapter.changes(part)]):
        raise SetupError("it would have no effect: it has no trained LoRA layer, and its other tensors are the model's")
    log.info("The adapter %r changes %s", name, ", ".join(changed))
    return adapter


def _read_all(files: Mapping[Path, str]) -> dict[str, Saved]:
    """By our names. The trainer saves the head up to three times, so copies are allowed if they agree."""
    saved: dict[str, Saved] = {}
    for file in sorted(files, key=lambda file: not file.name.startswith(PEFT_WEIGHTS)):  # Those with a config first.
        for key, tensor in _tensors(file).items():
            new = Saved(file, key, tensor)
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise SetupError(f"{new} is quantised; save the adapter in 16 or 32 bits")
            if not tensor.isfinite().all():
                raise SetupError(f"{new} is not finite, so the training diverged; use an earlier checkpoint")
            first = saved.setdefault(_our_name(key, files[file]), new)
            if first is not new and not torch.equal(first.tensor.float(), tensor.float()):
                raise SetupError(f"{new} differs from its copy in {first.file}; remove the file that is stale")
    return saved


def _tensors(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        tensors = None
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise SetupError(f"{file} is damaged, or is a Git LFS pointer ({cause}); download it again") from None
    if not isinstance(tensors, dict) or not all(isinstance(k, str) and torch.is_tensor(t) for k, t in tensors.items()):
        raise SetupError(f"{file} holds more than named tensors, which could run code; save a plain state_dict")
    return {key: tensor.detach() for key, tensor in tensors.items()}


def _our_name(key: str, part: str) -> str:
    """Without what PEFT and the trainer's wrapper of the head add to it."""
    name = key.removeprefix(PEFT_PREFIX).removeprefix("base.").replace(".base_layer.", ".").replace(".default.", ".")
    return found[1] if (found := _FULL_NAME.fullmatch(name)) else f"{part}.{name}"


def _pair(layer: str, saved: dict[str, Saved], configs: dict[Path, PeftConfig], checkpoint: Checkpoint) -> Pair:
    found = [saved[name] for half in "AB" if (name := f"{layer}.lora_{half}.weight") in saved]
    if len(found) < 2:
        raise SetupError(f"{found[0]} lacks its other half; download the adapter again")
    down, up = found
    if not down.file.name.startswith(PEFT_WEIGHTS):
        raise SetupError(f"{down} has no scale, since no adapter_model.safetensors has it; copy the whole adapter")
    config, module = configs[down.file.parent], down.key.removeprefix(PEFT_PREFIX).partition(".lora_A.")[0]
    rank = config.rank(module)
    if down.tensor.shape[:-1] != (rank,) or up.tensor.shape[1:] != (rank,):
        raise SetupError(f"{down} and its other half are not matrices of rank {rank}, as {CONFIG} says")
    shape, language = (len(up.tensor), down.tensor.shape[1]), checkpoint.config.language
    if layer.startswith(COPIED_PARTS):
        _original(f"{layer}.weight", shape, down, checkpoint)
    else:
        layers = (product for index in range(language.layers) for product in products(language, index))
        wanted = next(((each.outputs[layer], each.inputs) for each in layers if layer in each.outputs), None)
        if wanted is None:
            raise SetupError(f"{down} is not for a projection of this language model. {_WRONG_MODEL}")
        if shape != wanted:
            raise SetupError(f"{down} is for a layer of {list(shape)}, not {list(wanted)}. {_WRONG_MODEL}")
    return Pair(down.tensor, up.tensor, config.scale(module))


def _differs(name: str, whole: Saved, checkpoint: Checkpoint) -> bool:
    """The trainer saves the head and the connectors whether or not it trained them, in the type that it ran in."""
    original = _original(name, tuple(whole.tensor.shape), whole, checkpoint)
    if torch.equal(original.to(whole.tensor.dtype), whole.tensor):
        return False
    if not name.startswith(COPIED_PARTS):
        raise SetupError(f"{whole} replaces a weight of the language model, which all adapters share. {_MERGE}")
    return True


def _original(name: str, shape: tuple[int, ...], saved: Saved, checkpoint: Checkpoint) -> Tensor:
    try:
        return checkpoint.take(name, shape)
    except SetupError as error:
        raise SetupError(f"{saved} does not fit the model: {error}. {_WRONG_MODEL}") from None
