"""A checkpoint on disk, in Microsoft's layout or in that of transformers."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workerpool.errors import SetupError
from workerpool.model.config import Config
from workerpool.settings import cache_folder

OUTPUT_HEAD, END_CLASSIFIER = "lm_head.weight", "tts_eos_classifier"  # The names with no `model.` before them.
_RENAMES = {
    "acoustic_tokenizer.": "audio_tower.",
    "semantic_tokenizer.encoder.": "semantic_tokenizer_encoder.",
    "connector.fc": "connector.linear_",
    "connector.norm": "connector.act",
    "acoustic_connector": "multi_modal_projector",
    "prediction_head": "diffusion_head",
    "t_embedder.mlp.0": "timestep_proj.fc1",
    "t_embedder.mlp.2": "timestep_proj.fc2",
    "final_layer.linear": "final_layer.linear_2",
    "final_layer.adaLN_modulation.1": "final_layer.linear_1",
    "adaLN_modulation.1": "linear",
    "mixer.conv.conv.conv": "mixer.conv",
    "head.conv.conv": "head.conv",
    "model.speech_": "model.latent_",
}


class Checkpoint(Protocol):
    config: Config
    parameters: int
    identity: str  # Changes whenever the weights may have.

    def digest(self) -> str:
        """A hash of the tensors, which does not depend on their folder or their shards."""

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def unused(self) -> list[str]:
        """The tensors that were not taken, but for those that the released models leave unused too."""


def saved_name(name: str, *, transformers_layout: bool) -> str:
    """In the transformers layout, codec stage 0 is the stem and stage n is layer n - 1."""

    def stage(match: re.Match[str]) -> str:
        index = int(match["sampler"] or match["stage"])
        return (f"conv_layers.{index - 1}" if index else "stem") + (".stage" if match["stage"] else "")

    name = name if name.startswith((OUTPUT_HEAD, END_CLASSIFIER)) else f"model.{name}"
    if transformers_layout:
        name = re.sub(r"(?:up|down)sample_layers\.(?P<sampler>\d+)\.0|stages\.(?P<stage>\d+)", stage, name)
        for old, new in _RENAMES.items():
            name = name.replace(old, new)
    return name


def digest_of(names: Iterable[str], tensor_of: Callable[[str], Tensor]) -> str:
    """A hash of every byte of the tensors. Books store audio under it, so the method must never change."""

    def line(name: str) -> str:
        tensor = tensor_of(name)
        content = hashlib.sha256(tensor.contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()
        return f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} {content}\n"

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return hashlib.sha256("".join(threads.map(line, sorted(names))).encode()).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}); give --model a complete model folder") from None
    except ValueError as error:
        raise SetupError(f"{path} is not JSON ({error}); download it again") from None
    if not isinstance(value, dict):
        raise SetupError(f"{path} does not hold a JSON object; download it again")
    return value


def shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    not_adapters = (path for path in folder.glob("*.safetensors") if not path.name.startswith("adapter_model"))
    return sorted(not_adapters) or [folder / "model.safetensors"]


class SavedCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.config = Config.parse(read_json(folder / "config.json"))
        self._index: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for shard in shards(folder):
            try:
                with safe_open(shard, "pt") as file:
                    self._index |= {name: (shard, tuple(file.get_slice(name).get_shape())) for name in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise SetupError(f"{shard} is missing or damaged ({error}); download it again") from None
        self.parameters = sum(math.prod(shape) for _, shape in self._index.values())
        self.identity = repr([(s.resolve(), s.stat().st_size, s.stat().st_mtime_ns) for s in shards(folder)])
        self._unused = set(self._index) - {OUTPUT_HEAD, "model.tts_language_model.embed_tokens.weight"}

    def digest(self) -> str:
        """Hashing takes about a second a gigabyte, so only the first start does it and the cache keeps the result."""
        kept = cache_folder() / "digests" / hashlib.sha256(self.identity.encode(errors="replace")).hexdigest()
        with contextlib.suppress(OSError, ValueError):
            if re.fullmatch("[0-9a-f]{64}", digest := kept.read_text()):
                return digest
        digest = digest_of(self._index, self._mapped)
        with contextlib.suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(digest)
        return digest

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        name = saved_name(name, transformers_layout=self.config.transformers_layout)
        if name not in self._index:
            raise SetupError(f"the checkpoint has no tensor {name}")
        _, saved_shape = self._index[name]
        if saved_shape != shape:
            raise SetupError(f"tensor {name} is {list(saved_shape)}, but config.json makes it {list(shape)}")
        self._unused.discard(name)
        tensor = self._mapped(name)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise SetupError(f"tensor {name} is already quantised; serve the original weights, with --quantize int8")
        return tensor

    def unused(self) -> list[str]:
        return sorted(self._unused)

    def _mapped(self, name: str) -> Tensor:
        """A mapping for each tensor, so that its pages leave this process as soon as it has been converted."""
        with safe_open(self._index[name][0], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor
