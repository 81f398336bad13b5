"""Where a model's weights go, and in which formats."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch

from workerpool.model import kernels, panels
from workerpool.model.cache import writable_folder
from workerpool.model.checkpoint import Checkpoint
from workerpool.model.formats import Format, OneDnnFormat, PanelFormat, TorchFormat
from workerpool.settings import Settings


@dataclass(frozen=True)
class Placement:
    device: torch.device
    kv_dtype: torch.dtype
    format: Format
    language_format: Format  # Of the language model's layers, which alone may be quantised.
    shared_folder: Path | None = None  # Where the workers of one CPU host keep converted weights, to map them.

    @property
    def is_exact(self) -> bool:
        return self.format.is_exact and self.language_format.is_exact

    def weight_bytes(self, checkpoint: Checkpoint) -> int:
        language, saved = checkpoint.config.language, checkpoint.config.dtype
        table, layers = language.vocabulary * language.hidden, language.layers * language.layer_weights
        others = checkpoint.parameters - table * (1 if language.tied else 2) - layers  # A second table is never loaded.

        def size(format: Format) -> int:
            return format.suited_to(saved, language.hidden).stored.itemsize

        return table * saved.itemsize + layers * size(self.language_format) + others * size(self.format)


def choose_placement(settings: Settings, device: torch.device, sharers: int, checkpoint: Checkpoint) -> Placement:
    dtype: torch.dtype = checkpoint.config.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if settings.dtype == "auto" and not _is_safe(dtype, device):
        dtype = torch.float32
    shared = device.type == "cpu" and sharers > 1
    has_kernels = device.type == "cpu" and dtype != torch.float16 and kernels.available()
    format: Format
    if device.type == "cpu" and dtype == torch.bfloat16:
        dtype, format = _for_bfloat16_on_a_cpu(has_kernels, shared)
    else:
        format = PanelFormat(dtype) if has_kernels else TorchFormat(dtype, dtype)
    int8 = PanelFormat(torch.int8) if has_kernels else TorchFormat(torch.int8, dtype)
    digest = hashlib.sha256(checkpoint.identity.encode()).hexdigest()[:16]
    folder = writable_folder("weights", digest) if shared else None
    return Placement(device, dtype, format, int8 if settings.quantize == "int8" else format, folder)


def _for_bfloat16_on_a_cpu(has_kernels: bool, shared: bool) -> tuple[torch.dtype, Format]:
    """The KV's type and the weights' format. Workers cannot share oneDNN's packed weights."""
    if has_kernels and (shared or not cpu_has_amx()):
        return torch.float32, PanelFormat(torch.int16 if panels.fixed_point_pays() else torch.float32)
    dtype = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    return dtype, OneDnnFormat(dtype) if dtype == torch.bfloat16 and not shared else TorchFormat(dtype, dtype)


def _is_safe(dtype: torch.dtype, device: torch.device) -> bool:
    """float16 can overflow to NaN in this model, and emulated bfloat16 is slow."""
    if dtype == torch.bfloat16 and device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return dtype != torch.float16


def cpu_has_bfloat16() -> bool:
    """Whether it multiplies bfloat16 natively; oneDNN also claims support where it only emulates."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu._is_avx512_bf16_supported())


def cpu_has_amx() -> bool:
    """Whether it has matrix units, which only oneDNN uses. With vectors alone, our kernels are faster."""
    return cpu_has_bfloat16() and bool(torch.cpu._is_amx_tile_supported())
