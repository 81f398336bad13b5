"""From `--model` to a checkpoint and its tokenizer, downloading what is not on this machine."""

import contextlib
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workerpool.errors import SetupError
from workerpool.model.checkpoint import Checkpoint, SavedCheckpoint, read_json, shards
from workerpool.model.config import Config
from workerpool.model.random import RANDOM_MODELS, RandomCheckpoint, random_tokenizer
from workerpool.model.tokenizer import Tokenizer

log = logging.getLogger("workerpool")

DEFAULT_TOKENIZER = "Qwen/Qwen2.5-1.5B"
TOKENIZER_FILE = "tokenizer.json"


def open_model(model: str, on_download: Callable[[float], None] = lambda _: None) -> tuple[Checkpoint, Tokenizer]:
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


def _fetch_tokenizer(folder: Path, on_download: Callable[[float], None]) -> Path:
    """Microsoft's layout has none of its own, and names the language model whose tokenizer it takes."""
    if (folder / "vocab.json").exists():
        raise SetupError(f"{folder} has vocab.json but no {TOKENIZER_FILE}; save its tokenizer with use_fast=True")
    preprocessor = folder / "preprocessor_config.json"
    name = read_json(preprocessor).get("language_model_pretrained_name") if preprocessor.exists() else None
    name = name or DEFAULT_TOKENIZER
    try:
        return _fetch(name, [TOKENIZER_FILE], lambda found: [found / TOKENIZER_FILE], on_download)
    except SetupError as error:
        cause = f" ({_cause(error.__cause__)})" if error.__cause__ else ""
        raise SetupError(
            f"{folder} has no {TOKENIZER_FILE}, and that of {name} cannot be downloaded{cause}. "
            "Check the network, or copy that file into the folder"
        ) from None


def _fetch(
    name: str, patterns: list[str], needed: Callable[[Path], list[Path]], on_download: Callable[[float], None]
) -> Path:
    """A folder, a complete copy in the hub's cache, or else a download."""
    if os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112 (these never raise)
        return Path(folder)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise SetupError(f"--model: {name!r} is neither a folder nor a hub name such as microsoft/VibeVoice-1.5B")

    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    # The hub counts bytes twice, as they arrive and as they are written, and either count may be ahead.
    byte_bars: list[Any] = []

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
            # Older hubs give None, which would switch it off without a terminal, and the playground's progress too.
            options["disable"] = bool(options.get("disable"))
            super().__init__(*args, **options)
            if not self.disable and self.unit == "B":
                byte_bars.append(self)

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            if fractions := [bar.n / bar.total for bar in byte_bars if bar.total]:
                on_download(min(1.0, max(fractions)))

    with contextlib.suppress(OSError, ValueError):  # The second is a name that the hub does not allow.
        cached = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if all(path.exists() for path in needed(cached)):
            return cached
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=Bar))
    except Exception as error:  # The hub raises its HTTP library's errors too.
        raise SetupError(
            f"{name} cannot be downloaded ({_cause(error)}). Check the name, the network, the disk and HF_TOKEN, "
            "or give --model a local folder, or try --model piper"
        ) from error


def _cause(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0][:160]
