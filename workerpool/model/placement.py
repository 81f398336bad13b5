"""Where a model's weights go, and in which formats."""

from dataclasses import dataclass

import torch

from workerpool.errors import SetupError
from workerpool.model import kernels
from workerpool.model.checkpoint import Checkpoint
from workerpool.model.converted import Converted
from workerpool.model.formats import Format, KernelFormat, TorchFormat
from workerpool.model.kernels import Kernels
from workerpool.model.kernels.matrix import Panels
from workerpool.settings import Settings


@dataclass(frozen=True)
class Placement:
    device: torch.device
    kv_dtype: torch.dtype
    format: Format
    quantised: Format | None = None  # Of the language model's layers,
    quantises_all_parts: bool = False  # and of the head and the codec too.
    converted: Converted | None = None

    @property
    def tolerance(self) -> float:
        return max(self.format.tolerance, (self.quantised or self.format).tolerance)

    @property
    def is_shared(self) -> bool:
        """Whether the workers of this host map the same weights."""
        return bool(self.converted and self.converted.shared)

    def weight_bytes(self, checkpoint: Checkpoint) -> int:
        """The head and the codec count as unquantised, which leaves room for a part that fails its check."""
        language, saved = checkpoint.config.language, checkpoint.config.dtype
        table, layers = language.vocabulary * language.hidden, language.layers * language.layer_weights
        others = checkpoint.parameters - table * (1 if language.tied else 2) - layers  # A second table is never loaded.

        def size(weights: int, format: Format) -> int:
            return weights * format.suited_to(saved, 1024, 1024).packed_bytes(1024, 1024) >> 20

        return table * saved.itemsize + size(layers, self.quantised or self.format) + size(others, self.format)


def choose_placement(settings: Settings, device: torch.device, sharers: int, checkpoint: Checkpoint) -> Placement:
    dtype: torch.dtype = checkpoint.config.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if settings.dtype == "auto" and not _is_safe(dtype, device):
        dtype = torch.float32
    ours = kernels.best() if device.type == "cpu" and dtype != torch.float16 else None
    shared, w8a8 = device.type == "cpu" and sharers > 1, settings.quantize == "w8a8"
    if w8a8 and (not ours or ours.target == "portable"):
        raise SetupError("--quantize w8a8 needs an x86 CPU with AVX2, g++ and a --dtype other than float16; try int8")
    identity = repr((checkpoint.identity, checkpoint.config, dtype, settings.quantize, ours and ours.key))
    converted = Converted(identity, shared=shared) if shared or w8a8 else None
    quantised: Format | None = None
    if ours:
        if settings.quantize != "none":
            quantised = KernelFormat(ours, Panels.ROTATED_INT8 if w8a8 else Panels.INT8)
        return Placement(device, torch.float32, KernelFormat(ours, _panels(ours, dtype)), quantised, w8a8, converted)
    if device.type == "cpu" and dtype == torch.bfloat16 and not cpu_has_bfloat16():
        dtype = torch.float32
    # A GPU widens a matrix as it multiplies, which rounds nothing and takes half the memory.
    saved = checkpoint.config.dtype
    stored = saved if device.type != "cpu" and saved.itemsize < dtype.itemsize else dtype
    if settings.quantize == "int8":
        quantised = TorchFormat(torch.int8, dtype)
    return Placement(device, dtype, TorchFormat(stored, dtype), quantised, converted=converted)


def _panels(ours: Kernels, dtype: torch.dtype) -> Panels:
    """Only x86 multiplies 16-bit integers faster than floats."""
    if dtype == torch.float32 or ours.target == "portable":
        return Panels.FLOAT32
    return Panels.BFLOAT16_FOR_AMX if ours.target == "AMX" else Panels.INT16


def _is_safe(dtype: torch.dtype, device: torch.device) -> bool:
    """float16 can overflow to NaN in this model, and emulated bfloat16 is slow."""
    if dtype == torch.bfloat16 and device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return dtype != torch.float16


def cpu_has_bfloat16() -> bool:
    """Whether it multiplies bfloat16 natively; oneDNN also claims support where it only emulates."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu._is_avx512_bf16_supported())
