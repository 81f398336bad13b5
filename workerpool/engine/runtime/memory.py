"""How a worker divides its memory. It follows from the config, so a model too large is never loaded."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from workerpool.engine.kv_cache import CACHED_POSITIONS
from workerpool.engine.runtime.host import threads
from workerpool.errors import SetupError
from workerpool.messages import USUAL_BATCH, Start
from workerpool.model.checkpoint import Checkpoint
from workerpool.model.config import Config
from workerpool.model.formats import WIDENED_AT_ONCE, TorchFormat
from workerpool.model.lora.adapter import Adapter
from workerpool.model.lora.low_rank import attached_bytes
from workerpool.model.lora.variants import copies_bytes
from workerpool.model.placement import Placement
from workerpool.units import FRAME_SAMPLES

GIB = 2**30
# CUDA takes both outside torch's allocator: the first before free memory can be read, the second as graphs are made.
CONTEXT, LIBRARIES = int(0.35 * GIB), int(0.4 * GIB)
USABLE, USABLE_OF_A_CARD = 0.9, 0.97  # When no budget is given. The allocator wastes a little.
# By default a GPU's batch and KV take this share of what the model leaves, or this size if that is more.
# The rest is for other programs, such as the user's language model.
MODEST_SHARE, MODEST_BYTES = 1 / 3, 2 * GIB
POSITIONS_PER_SLOT, POSITIONS_PER_ROW = 4096, 1024  # The most that is given by default, and what a sentence takes.
MOST_ROWS, ROWS_PER_THREAD = 256, 8  # Past these, slots would take memory for rows that no measurement would choose.
STATE_PER_FILTER = 12_000  # Values that a slot keeps of two codecs.


class Plan(NamedTuple):
    batch: int  # The largest that it has room for.
    kv_shape: tuple[int, ...]  # [layers, 2, blocks, block size, kv_heads, head size]
    bytes: int  # All that the worker is expected to take.


def plan(
    start: Start, placement: Placement, checkpoint: Checkpoint, total: int, free: int, adapters: Sequence[Adapter] = ()
) -> Plan:
    """For a device with so many bytes. It asks the device nothing."""
    settings, config, language, device = start.settings, checkpoint.config, checkpoint.config.language, placement.device
    asked = settings.memory_budget(total)
    allowed = _allowed(start, device, total, free)
    block_size, fewest_blocks = (256, 16) if device.type == "cuda" else (16, 64)
    block_values = config.kv_layers * 2 * block_size * language.kv_heads * language.head_size
    block_bytes = block_values * placement.kv_dtype.itemsize
    row_kv, least_kv = POSITIONS_PER_ROW // block_size * block_bytes, fewest_blocks * block_bytes
    adapter_bytes = attached_bytes(language, adapters, placement) + copies_bytes(checkpoint, adapters, placement)

    def weights(placement: Placement) -> int:
        return adapter_bytes + placement.weight_bytes(checkpoint) // (start.sharers if placement.is_shared else 1)

    def needs(batch: int, placement: Placement = placement) -> int:
        return weights(placement) + _working_bytes(config, placement, batch)

    wanted = allowed
    if not asked and device.type != "cpu":
        wanted = min(allowed, needs(1) + max(int(MODEST_SHARE * (allowed - needs(1))), MODEST_BYTES))
    most = MOST_ROWS if device.type == "cuda" else max(USUAL_BATCH, ROWS_PER_THREAD * threads(start.sharers))
    sizes = [2**power for power in range(min(most, MOST_ROWS).bit_length())]
    fitting = [size for size in sizes if needs(size) + max(size * row_kv, least_kv) <= wanted]
    batch = settings.batch_per_worker or max(fitting, default=1)

    if needs(batch) + least_kv > allowed:
        in_int8 = dataclasses.replace(placement, quantised=TorchFormat(torch.int8, placement.kv_dtype))
        if needs(1) + least_kv <= allowed:
            advice = "Lower --batch_per_worker, or leave it out"
        elif not placement.quantised and needs(batch, in_int8) + least_kv <= allowed:
            advice = f"Pass --quantize int8, with which the weights take {_size(weights(in_int8))}"
        else:
            advice = _ways_to_more_memory(start, total, free, may_quantise=not placement.quantised)
        advice += f". Of the weights, --lora takes {_size(adapter_bytes)}" if adapters else ""
        raise SetupError(
            f"the model does not fit: a worker on {device} may use {_size(allowed)}, but needs "
            f"{_size(weights(placement))} for weights, {_size(needs(batch) - weights(placement))} for its batch and "
            f"{_size(least_kv)} for KV. {advice}"
        )
    blocks = min(allowed - needs(batch), max(wanted - needs(batch), batch * row_kv, least_kv)) // block_bytes
    if device.type == "mps":  # Its kernels index a tensor with 32 bits.
        blocks = min(blocks, 2**31 // block_values - 1)
    if not asked:
        blocks = min(blocks, (2 * batch * POSITIONS_PER_SLOT + 2 * language.context + CACHED_POSITIONS) // block_size)
    shape = config.kv_layers, 2, blocks, block_size, language.kv_heads, language.head_size
    return Plan(batch, shape, needs(batch) + blocks * block_bytes)


def enforce_budget(start: Start, device: torch.device, total: int) -> None:
    if device.type == "cuda" and (asked := start.settings.memory_budget(total)):
        torch.cuda.set_per_process_memory_fraction((asked - CONTEXT - LIBRARIES) / total, device)


def _allowed(start: Start, device: torch.device, total: int, free: int) -> int:
    asked = start.settings.memory_budget(total)
    if asked and asked * start.sharers > total:
        raise SetupError(
            f"--memory_per_worker: {start.sharers} x {_size(asked)} is more than the {_size(total)} of {device}"
        )
    if device.type != "cuda":
        return asked or int(USABLE * total / start.sharers)
    # Free memory means nothing while other workers are loading onto the same card.
    share = int(USABLE_OF_A_CARD * (min(total, free + CONTEXT) if start.sharers == 1 else total / start.sharers))
    return min(asked or share, share) if start.sharers == 1 else asked or share


def _working_bytes(config: Config, placement: Placement, batch: int) -> int:
    """An upper estimate of all but the weights and the KV. Activations and state are float32."""
    language, filters = config.language, config.decoder.filters
    modulations = (3 * config.head.layers + 2) * language.hidden
    row = 4 * (24 * FRAME_SAMPLES * filters + 60 * modulations)
    prompt = 4 * 1024 * 4 * language.ffn  # One piece of it.
    slots = 2 * batch * 4 * STATE_PER_FILTER * filters
    widened = 0
    if isinstance(format := placement.quantised or placement.format, TorchFormat) and format.stored != format.computed:
        widened = min(max(2 * language.ffn, modulations) * language.hidden, WIDENED_AT_ONCE) * format.computed.itemsize
    # A piece of a voice takes as much as 24 rows.
    eager = max(max(batch, 24) * row, prompt) + widened
    if placement.device.type != "cuda":
        return slots + eager
    graphs = max(batch * row, prompt // 4) + widened  # Their pool, which nothing else can use. They take short prompts.
    return slots + eager + graphs + CONTEXT + LIBRARIES


def _ways_to_more_memory(start: Start, total: int, free: int, *, may_quantise: bool) -> str:
    ways = {
        "raise --memory_per_worker": start.settings.memory_per_worker,
        "lower --workers": start.sharers > 1,
        f"stop the programs that hold {_size(max(0, total - free - CONTEXT))} of it": total - free > GIB,
        "choose another --device or a smaller --model": True,
    }
    advice = ", or ".join(way for way, applies in ways.items() if applies)
    return advice[0].upper() + advice[1:] + "; --quantize int8 alone is not enough" * may_quantise


def _size(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.1f} MiB"
