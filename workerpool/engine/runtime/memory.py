"""How much KV a worker's memory budget leaves. It follows from the config, so a model too large is never loaded."""

import torch

from workerpool.engine.kv_cache import CACHED_POSITIONS
from workerpool.engine.runtime.device import total_memory
from workerpool.errors import SetupError
from workerpool.messages import Start
from workerpool.model.checkpoint import Checkpoint
from workerpool.model.config import Config
from workerpool.model.placement import Placement
from workerpool.units import FRAME_SAMPLES

POSITIONS_PER_SLOT = 4096
FEWEST_BLOCKS = 64
USABLE = 0.9  # Of a device, when no budget is given.


def kv_shape(start: Start, placement: Placement, checkpoint: Checkpoint, slots: int) -> tuple[int, ...]:
    """[layers, 2, blocks, block size, kv_heads, head size]"""
    settings, config, language, device = start.settings, checkpoint.config, checkpoint.config.language, placement.device
    asked = settings.memory_budget(total := total_memory(device))
    if asked and asked * start.sharers > total:
        raise SetupError(
            f"--memory_per_worker: {start.sharers} x {_size(asked)} is more than the {_size(total)} of {device}"
        )
    # Free memory means nothing while other workers are loading onto the same card.
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" and start.sharers == 1 else total
    allowed = asked or int(USABLE * free / start.sharers)
    weights = placement.weight_bytes(checkpoint) // (start.sharers if placement.is_shared else 1)
    working = _working_bytes(config, settings.batch_per_worker)
    block_size = 256 if device.type == "cuda" else 16  # FlashAttention takes no smaller block.
    block_values = config.kv_layers * 2 * block_size * language.kv_heads * language.head_size
    block_bytes = block_values * placement.kv_dtype.itemsize
    if (blocks := (allowed - weights - working) // block_bytes) < FEWEST_BLOCKS:
        raise SetupError(
            f"the model does not fit: a worker on {device} may use {_size(allowed)}, but needs {_size(weights)} for "
            f"weights, {_size(working)} for its batch and {_size(FEWEST_BLOCKS * block_bytes)} for KV. "
            "Raise --memory_per_worker, lower --workers or --batch_per_worker, or try --quantize int8"
        )
    if asked and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(asked / total, device)
    if device.type == "mps":  # Its kernels index a tensor with 32 bits.
        blocks = min(blocks, 2**31 // block_values - 1)
    if not asked:
        blocks = min(blocks, (slots * POSITIONS_PER_SLOT + 2 * language.context + CACHED_POSITIONS) // block_size)
    return config.kv_layers, 2, blocks, block_size, language.kv_heads, language.head_size


def _working_bytes(config: Config, batch: int) -> int:
    """An upper estimate, in float32: each row's codec activations and state, and one piece of a prompt or a voice."""
    row = 24 * FRAME_SAMPLES * config.decoder.filters + 60 * (3 * config.head.layers + 2) * config.language.hidden
    return 4 * (max(batch, 24) * row + 1024 * 4 * config.language.ffn)


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
