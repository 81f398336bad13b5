"""Which files make an adapter, as the community's trainer (VibeVoice-finetuning) saves them."""

import fnmatch
from collections.abc import Iterable

from workerpool.model.lora.adapter import ACOUSTIC_CONNECTOR, HEAD, LANGUAGE, SEMANTIC_CONNECTOR

CONFIG = "adapter_config.json"
ROOTS = "", "lora/"
SUBFOLDERS = {"diffusion_head": HEAD, ACOUSTIC_CONNECTOR: ACOUSTIC_CONNECTOR, SEMANTIC_CONNECTOR: SEMANTIC_CONNECTOR}
_WEIGHTS = ".safetensors", ".bin"
_NOT_WEIGHTS = "training_args.bin", "optimizer.bin", "scheduler.bin"
_SIGNS = "adapter_config.json", "adapter_model.*", "diffusion_head_full.*", *(f"{name}/*" for name in SUBFOLDERS)


def roots_in(files: Iterable[str]) -> list[str]:
    """Those of ROOTS that hold an adapter. `files` are paths within a folder or a repository."""
    files = [file for file in files if file.endswith((CONFIG, *_WEIGHTS))]
    return [root for root in ROOTS if any(fnmatch.filter(files, root + sign) for sign in _SIGNS)]


def weight_files(files: Iterable[str], root: str) -> dict[str, str]:
    """Each file of weights under a root, and the part of the model that its tensors' names start from."""
    parts = {}
    for file in sorted(files):
        folder, _, name = file.removeprefix(root).rpartition("/")
        if not file.startswith(root) or not name.endswith(_WEIGHTS) or name.startswith((".", *_NOT_WEIGHTS)):
            continue
        if folder in SUBFOLDERS:
            parts[file] = SUBFOLDERS[folder]
        elif not folder:
            parts[file] = HEAD if name.startswith("diffusion_head") else LANGUAGE
    return parts
