"""From `--model` to a checkpoint and its tokenizer, downloading what is not on this machine."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from workerpool.errors import SetupError
from workerpool.model import hub
from workerpool.model.checkpoint import Checkpoint, SavedCheckpoint, read_json, shards
from workerpool.model.config import Config
from workerpool.model.random import RANDOM_MODELS, RandomCheckpoint, random_tokenizer
from workerpool.model.tokenizer import Tokenizer

log = logging.getLogger("workerpool")

DEFAULT_TOKENIZER = "Qwen/Qwen2.5-1.5B"
TOKENIZER_FILE = "tokenizer.json"


def open_model(model: str, on_download: hub.Progress = lambda _: None) -> tuple[Checkpoint, Tokenizer]:
    if model in RANDOM_MODELS:
        log.warning("--model %s has random weights: it makes noise until its length limit, for capacity tests", model)
        return RandomCheckpoint(RANDOM_MODELS[model]), random_tokenizer()
    # The config comes first, so that a wrong name does not cost gigabytes.
    folder = _fetch(model, ["*.json"], lambda found: [found / "config.json"], on_download)
    Config.parse(read_json(folder / "config.json"))
    folder = _fetch(model, ["*.json", "*.safetensors"], shards, on_download)
    checkpoint = SavedCheckpoint(folder)
    if not (folder / TOKENIZER_FILE).exists():
        folder = _fetch_tokenizer(folder, on_download)
    return checkpoint, Tokenizer.load(folder / TOKENIZER_FILE)


def _fetch_tokenizer(folder: Path, on_download: hub.Progress) -> Path:
    """Microsoft's layout has none of its own, and names the language model whose tokenizer it takes."""
    if (folder / "vocab.json").exists():
        raise SetupError(f"{folder} has vocab.json but no {TOKENIZER_FILE}; save its tokenizer with use_fast=True")
    preprocessor = folder / "preprocessor_config.json"
    name = read_json(preprocessor).get("language_model_pretrained_name") if preprocessor.exists() else None
    name = name or DEFAULT_TOKENIZER
    what = f"{folder} has no {TOKENIZER_FILE}, and that of {name}"
    try:
        return _fetch(name, [TOKENIZER_FILE], lambda found: [found / TOKENIZER_FILE], on_download)
    except hub.NotDownloaded as error:
        raise hub.NotDownloaded(what, error.cause, "Check the network, or copy that file into the folder") from None
    except SetupError:
        raise SetupError(f"{what} is neither in a folder nor on the hub; copy that file into the folder") from None


def _fetch(name: str, patterns: list[str], needed: Callable[[Path], list[Path]], on_download: hub.Progress) -> Path:
    if os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112 (these never raise)
        return Path(folder)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise SetupError(f"--model: {name!r} is neither a folder nor a hub name such as microsoft/VibeVoice-1.5B")
    return hub.fetch_folder(name, patterns, needed, on_download)
