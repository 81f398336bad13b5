"""Which files make an adapter, as the community's trainer (VibeVoice-finetuning) saves them."""

import fnmatch
import re
from collections.abc import Iterable

from workerpool.errors import SetupError
from workerpool.model.lora.adapter import COPIED_PARTS, HEAD, LANGUAGE

CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model"
ROOTS = "", "lora/"
_PARTS = {"diffusion_head": HEAD} | {part: part for part in COPIED_PARTS}  # By a subfolder's name, or a file's start.
_WEIGHTS = ".safetensors", ".bin"
_PART_WEIGHTS = *_WEIGHTS, ".pt", ".pth"  # If it names no part, a .pt or .pth file is the trainer's state or a voice.
_NOT_WEIGHTS = "training_args.bin", "optimizer.bin", "scheduler.bin"
_SIGNS = CONFIG, f"{PEFT_WEIGHTS}.*", "diffusion_head_full.*", *(f"{name}/*" for name in _PARTS)


def roots_in(files: Iterable[str]) -> list[str]:
    """Those of ROOTS that hold an adapter. `files` are paths within a folder or a repository."""
    files = [file for file in files if file.endswith((CONFIG, *_PART_WEIGHTS))]
    return [root for root in ROOTS if any(fnmatch.filter(files, root + sign) for sign in _SIGNS)]


def weight_files(path: str, files: list[str]) -> dict[str, str]:
    """Of the `files` in the folder or repository `path`: the adapter's weights, each with its part of the model."""
    roots = roots_in(files)
    if not roots:
        raise SetupError(f"{path} has no {CONFIG} or diffusion head, at its top or under lora/")
    if roots[1:]:
        raise SetupError(f"{path} has one adapter at its top and another under lora/; move one away")
    root, files = roots[0], sorted(file for file in files if file.startswith(roots[0]))
    parts = {file: part for file in files if (part := _part_in(file.removeprefix(root)))}

    def has_peft_weights(folder: str) -> bool:
        return any(file.startswith(folder + PEFT_WEIGHTS) for file in parts)

    for folder in (root, *(f"{root}{name}/" for name in _PARTS)):
        if folder + CONFIG in files and not has_peft_weights(folder):
            raise SetupError(f"{path} has {folder}{CONFIG} but no {PEFT_WEIGHTS}.safetensors beside it")
    if not has_peft_weights(root):  # If it has, those in other subfolders are earlier checkpoints of the training.
        for file in files:
            if file not in parts and re.fullmatch(rf"{root}[^/]+/{PEFT_WEIGHTS}\.\w+", file):
                raise SetupError(f"in {path}, {file} would have no effect; move it and its config up one folder")
    return parts


def _part_in(file: str) -> str | None:
    """The part of the model that the names of a file's tensors start from, if it is a file of weights."""
    folder, _, name = file.rpartition("/")
    if name.startswith((".", *_NOT_WEIGHTS)):
        return None
    if folder:
        return _PARTS.get(folder) if name.endswith(_PART_WEIGHTS) else None
    for start, part in _PARTS.items():
        if name.startswith(start) and name.endswith(_PART_WEIGHTS):
            return part
    return LANGUAGE if name.endswith(_WEIGHTS) else None
