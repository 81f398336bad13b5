"""From `--model` and `--lora` to a checkpoint, its tokenizer and its adapters, downloading what is not here."""

import glob
import logging
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from workerpool.errors import SetupError
from workerpool.model import hub, refusals
from workerpool.model.checkpoint import Checkpoint, SavedCheckpoint, read_json, shards
from workerpool.model.config import Config
from workerpool.model.lora import layout
from workerpool.model.lora.adapter import Adapter
from workerpool.model.lora.reading import read_adapter
from workerpool.model.random import RANDOM_MODELS, RandomCheckpoint, random_tokenizer
from workerpool.model.tokenizer import Tokenizer
from workerpool.settings import Settings, expand_home

log = logging.getLogger("workerpool")

DEFAULT_TOKENIZER = "Qwen/Qwen2.5-1.5B"
TOKENIZER_FILE = "tokenizer.json"
_NOT_FOR_REALTIME = "--lora is for the 1.5B and the 7B. The Realtime model takes no adapters"


def open_model(
    model: str, on_download: hub.Progress = lambda _: None, adapter_paths: Collection[str] = ()
) -> tuple[Checkpoint, Tokenizer]:
    if model in RANDOM_MODELS:
        log.warning("--model %s has random weights: it makes noise until its length limit, for capacity tests", model)
        return RandomCheckpoint(RANDOM_MODELS[model]), random_tokenizer()
    # The list of files and the config come first, so that a wrong name does not cost gigabytes.
    here = _local(model)
    if not here and not _is_hub_name(model):
        refusals.check_files(model, [Path(model).name])  # It may be one GGUF file.
        raise SetupError(f"--model: {model!r} is neither a folder nor a hub name such as microsoft/VibeVoice-1.5B")
    here = here or hub.cached_folder(model, ["*.json"], lambda found: [found / "config.json", *shards(found)])
    files = _files_in(here) if here else hub.list_files(model)
    refusals.check_files(model, files)
    folder = _fetch(model, ["*.json"], lambda found: [found / "config.json"], on_download)
    refusals.check_config(model, files, config := read_json(folder / "config.json"))
    if Config.parse(config).is_realtime and adapter_paths:
        raise SetupError(_NOT_FOR_REALTIME)
    refusals.check_no_adapter(model, files, [root for path in adapter_paths for root in _roots_within(model, path)])
    folder = _fetch(model, ["*.json", "*.safetensors"], shards, on_download)
    checkpoint = SavedCheckpoint(folder)
    if not (folder / TOKENIZER_FILE).exists():
        folder = _fetch_tokenizer(folder, on_download)
    return checkpoint, Tokenizer.load(folder / TOKENIZER_FILE)


def open_adapters(
    settings: Settings, checkpoint: Checkpoint, on_download: hub.Progress = lambda _: None
) -> list[Adapter]:
    if settings.adapters and checkpoint.config.is_realtime:
        raise SetupError(_NOT_FOR_REALTIME)
    adapters = []
    for name, path in settings.adapters.items():
        try:
            files = _adapter_files(path, "" in _roots_within(settings.model, path), on_download)
            adapters.append(read_adapter(name, files, checkpoint))
        except SetupError as error:
            raise SetupError(f"--lora {name}: {error}") from None
    return adapters


def _adapter_files(path: str, is_model_folder: bool, on_download: hub.Progress) -> dict[Path, str]:
    def wanted(files: list[str]) -> dict[str, str]:
        parts = layout.weight_files(path, files)
        return {file: part for file, part in parts.items() if not (is_model_folder and file.startswith("model"))}

    def with_configs(files: list[str]) -> list[str]:
        weights = wanted(files)
        return [*weights, *{str(Path(file).with_name(layout.CONFIG)) for file in weights}.intersection(files)]

    if folder := _local(path):
        files = _files_in(folder)
    elif _is_hub_name(path):
        folder, files = hub.fetch_chosen(path, with_configs, on_download)
    else:
        raise SetupError(f"{path!r} is neither a folder nor a hub name; give the folder that holds the adapter's files")
    return {folder / file: part for file, part in wanted(files).items()}


def _roots_within(model: str, path: str) -> list[str]:
    """The places in the model's folder where `--lora NAME=path` looks for an adapter."""
    if not _local(model):
        return list(layout.ROOTS) if path == model else []
    looked_in = {os.path.realpath(expand_home(path) / root) for root in layout.ROOTS}
    return [root for root in layout.ROOTS if os.path.realpath(expand_home(model) / root) in looked_in]


def _files_in(folder: Path) -> list[str]:
    """As deep as an adapter's lie. Unlike Path.rglob, it follows links to folders."""
    found = (file for depth in (1, 2, 3) for file in glob.glob("/".join("*" * depth), root_dir=folder))  # noqa: PTH207
    return [file for file in found if not os.path.isdir(folder / file)]  # noqa: PTH112


def _fetch_tokenizer(folder: Path, on_download: hub.Progress) -> Path:
    """Microsoft's layout has none of its own, and names the language model whose tokenizer it takes."""
    if (folder / "vocab.json").exists():
        raise SetupError(f"{folder} has vocab.json but no {TOKENIZER_FILE}; save its tokenizer with use_fast=True")
    preprocessor = folder / "preprocessor_config.json"
    name = read_json(preprocessor).get("language_model_pretrained_name") if preprocessor.exists() else None
    name = name or DEFAULT_TOKENIZER
    what = f"{folder} has no {TOKENIZER_FILE}, and that of {name}"
    if not (_local(name) or _is_hub_name(name)):
        raise SetupError(f"{what} is neither in a folder nor on the hub; copy that file into the folder")
    try:
        return _fetch(name, [TOKENIZER_FILE], lambda found: [found / TOKENIZER_FILE], on_download)
    except hub.NotDownloaded as error:
        raise hub.NotDownloaded(what, error.cause, "Check the network, or copy that file into the folder") from None


def _fetch(name: str, patterns: list[str], needed: Callable[[Path], list[Path]], on_download: hub.Progress) -> Path:
    return _local(name) or hub.fetch_folder(name, patterns, needed, on_download)


def _local(name: str) -> Path | None:
    return folder if os.path.isdir(folder := expand_home(name)) else None  # noqa: PTH112 (never raises)


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not os.path.isfile(name)  # noqa: PTH113
