"""Where a worker's model goes, in what type, and how much memory that leaves for KV."""

import hashlib
from dataclasses import dataclass

import torch

from workerpool.engine.host import usable_memory
from workerpool.errors import SetupError
from workerpool.messages import Start
from workerpool.model import kernels, panels
from workerpool.model.checkpoint import Checkpoint
from workerpool.model.config import Config
from workerpool.model.linear import cpu_has_amx, cpu_has_bfloat16
from workerpool.model.weights import Placement
from workerpool.settings import cache_folder
from workerpool.units import FRAME_SAMPLES

PLACES_A_SLOT = 4096
FEWEST_PLACES = 1024
PREFIX_CACHE_PLACES = 8192
USABLE = 0.9  # Of a device, when no budget is given.


@dataclass(frozen=True)
class Budget:
    slots: int
    places: int
    prefix_places: int


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device("cuda:0" if name == "cuda" else name)
    if device.type == "cuda":
        if device.index >= (count := torch.cuda.device_count()):
            raise SetupError(f"--device {name}: torch {torch.__version__} sees {count} CUDA devices; try --device cpu")
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new shape, and every prompt is one.
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise SetupError("--device mps: torch sees no such device; try --device cpu")
    return device


def choose_placement(start: Start, device: torch.device, checkpoint: Checkpoint) -> Placement:
    settings, shared = start.settings, device.type == "cpu" and start.sharers > 1
    dtype: torch.dtype = checkpoint.config.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    int8, fixed_point = settings.quantize == "int8", False
    if device.type == "cpu" and dtype == torch.bfloat16:
        if kernels.available() and (shared or not cpu_has_amx()):
            # The panel kernel stands in for bfloat16 products, and all else is float32.
            dtype, fixed_point = torch.float32, panels.fixed_point_pays()
        elif not cpu_has_bfloat16():
            dtype = torch.float32
    elif settings.dtype == "auto" and not _is_safe(dtype, device):
        dtype = torch.float32
    layout = device.type == "cpu" and kernels.available() and panels.layout()
    key = repr((checkpoint.identity, dtype, int8, fixed_point, layout))
    folder = cache_folder() / "weights" / hashlib.sha256(key.encode()).hexdigest()[:16]
    return Placement(device, dtype, int8, folder if shared else None, fixed_point)


def _is_safe(dtype: torch.dtype, device: torch.device) -> bool:
    """float16 can overflow to NaN in this model, and emulated bfloat16 is slow."""
    if dtype == torch.bfloat16 and device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return dtype != torch.float16


def plan_memory(start: Start, placement: Placement, checkpoint: Checkpoint) -> Budget:
    """Worked out from the config, so that a model which cannot fit is refused before it is loaded."""
    settings, language, device = start.settings, checkpoint.config.language, placement.device
    slots, total = 2 * settings.batch_per_worker, _device_bytes(device)
    asked = settings.memory_budget(total)
    if asked and asked * start.sharers > total:
        raise SetupError(
            f"--memory_per_worker: {start.sharers} x {_size(asked)} is more than the {_size(total)} of {device}"
        )
    # Alone on a card, what is free says more than its size; among workers that are starting too, it says nothing.
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" and start.sharers == 1 else total
    allowed = asked or int(USABLE * free / start.sharers)
    weights = _weight_bytes(checkpoint, placement) // (start.sharers if placement.shared_folder else 1)
    working = _working_bytes(checkpoint.config, settings.batch_per_worker)
    place = 2 * language.layers * language.kv_heads * language.head_size * placement.dtype.itemsize
    places = (allowed - weights - working) // place
    if places < FEWEST_PLACES:
        raise SetupError(
            f"the model does not fit: a worker on {device} may use {_size(allowed)}, but needs {_size(weights)} for "
            f"weights, {_size(working)} for its batch and {_size(FEWEST_PLACES * place)} for KV. "
            "Raise --memory_per_worker, lower --workers or --batch_per_worker, or try --quantize int8"
        )
    if asked and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(asked / total, device)
    if device.type == "mps":  # Its kernels index a tensor with 32 bits.
        places = min(places, 2**31 * placement.dtype.itemsize // place - 2)
    prefix_places = min(PREFIX_CACHE_PLACES, places // 8)
    places -= prefix_places
    return Budget(slots, places if asked else min(places, slots * PLACES_A_SLOT + 2 * language.context), prefix_places)


def _weight_bytes(checkpoint: Checkpoint, placement: Placement) -> int:
    language, saved = checkpoint.config.language, checkpoint.config.dtype
    table = language.vocabulary * language.hidden
    quantised = language.layers * language.layer_weights if placement.int8 else 0
    others = checkpoint.parameters - table * (1 if language.tied else 2) - quantised
    return table * saved.itemsize + quantised + others * placement.stored_type(saved).itemsize


def _working_bytes(config: Config, batch: int) -> int:
    """An upper estimate, in float32: each row's codec activations and state, and one read of a prompt or a voice."""
    row = 24 * FRAME_SAMPLES * config.decoder.filters + 60 * (3 * config.head.layers + 2) * config.language.hidden
    return 4 * (max(batch, 16) * row + 1024 * 4 * config.language.ffn)


def _device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return usable_memory()


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
