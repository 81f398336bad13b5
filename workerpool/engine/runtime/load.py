"""From settings to a warm engine."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from filelock import FileLock

from workerpool.engine.engine import VibeVoiceEngine
from workerpool.engine.families.family import Family
from workerpool.engine.families.longform import LongFormFamily
from workerpool.engine.families.realtime import RealtimeFamily
from workerpool.engine.kv_cache import KVCache
from workerpool.engine.runtime import compilation, graphs, memory
from workerpool.engine.runtime.device import choose_device
from workerpool.engine.runtime.host import keep_freed_memory
from workerpool.engine.runtime.trial import Trial
from workerpool.engine.scheduling.scheduler import Scheduler
from workerpool.engine.slots import Slots
from workerpool.engine.worker.loop import Report
from workerpool.errors import SetupError
from workerpool.messages import Mode, Ready, Start
from workerpool.model import inductor, native
from workerpool.model.converted import drop_unused
from workerpool.model.formats import KernelFormat
from workerpool.model.longform import LongForm
from workerpool.model.placement import Placement, choose_placement
from workerpool.model.random import RandomCheckpoint, random_voice
from workerpool.model.realtime import Realtime
from workerpool.model.source import open_model
from workerpool.model.tokenizer import Tokenizer
from workerpool.model.weights import Weights
from workerpool.settings import cache_folder

log = logging.getLogger("workerpool")


def load_vibevoice(start: Start, report: Report) -> VibeVoiceEngine:
    settings, slots = start.settings, 2 * start.settings.batch_per_worker
    torch.set_grad_enabled(False)
    inductor.use_disk_cache()
    device = choose_device(start.device)
    checkpoint, tokenizer = open_model(settings.model, lambda fraction: report("downloading", fraction))
    placement = choose_placement(settings, device, start.sharers, checkpoint)
    kv_shape = memory.kv_shape(start, placement, checkpoint, slots)
    try:
        report("loading weights")
        with _writing_cache(), placement.converted.in_use() if placement.converted else contextlib.nullcontext():
            drop_unused(cache_folder())
            weights = Weights(checkpoint, placement, lambda fraction: report("loading weights", fraction))
            # The KV is left unwritten, so a CPU touches its pages only as they are used.
            cache = KVCache(torch.empty(kv_shape, dtype=placement.kv_dtype, device=device))
            family = _family(weights, tokenizer, cache, slots)
        if unused := checkpoint.unused():
            log.warning("%d of the checkpoint's tensors are not used, such as %s", len(unused), unused[0])
        keep_freed_memory()
        trial = Trial(family, settings.batch_per_worker, settings.ddpm_steps or family.capabilities.steps)
        eager = settings.no_compile or (start.brief and not isinstance(placement.format, KernelFormat))
        report("warming up" if eager else "compiling")
        mode = "eager" if eager else _accelerate(family, trial, placement)
        report("warming up")
        scheduler = Scheduler(trial.batch, trial.steps, *trial.costs())
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{device} ran out of memory. Stop what else is using it, or lower --memory_per_worker, "
            "--workers or --batch_per_worker"
        ) from None
    model = msgspec.structs.replace(family.capabilities, endless=isinstance(checkpoint, RandomCheckpoint))
    ready = Ready(os.getpid(), str(device), mode, model, scheduler.decode.seconds(1))
    return VibeVoiceEngine(ready, family, scheduler, prefill_only=start.role == "prefill")


def _family(weights: Weights, tokenizer: Tokenizer, cache: KVCache, slot_count: int) -> Family[Any]:
    config = weights.checkpoint.config
    model = Realtime(weights) if config.is_realtime else LongForm(weights, tokenizer.control_ids)
    slots = Slots(slot_count, config.language.hidden, model.state_size, cache.kv.device)
    if isinstance(model, LongForm):
        return LongFormFamily(model, tokenizer, cache, slots)
    own_voice = random_voice(config) if isinstance(weights.checkpoint, RandomCheckpoint) else None
    return RealtimeFamily(model, tokenizer, cache, slots, own_voice)


def _accelerate(family: Family[Any], trial: Trial, placement: Placement) -> Mode:
    if isinstance(placement.format, KernelFormat):
        forwards = native.forwards(family.model, placement.format.kernels.library)
        return "compiled" if compilation.substitute(forwards, placement.tolerance, trial.warm_up) else "eager"
    with _writing_cache(), FileLock(inductor.folder() / "lock"):  # The first compiles; the others find it on disk.
        compiled = compilation.compile_regions(family.regions, placement.tolerance, trial.warm_up)
    if placement.device.type == "cuda" and isinstance(family, LongFormFamily):  # noqa: SIM102
        if graphs.capture_frame(family, trial, placement.tolerance, graphs.cuda_capture()):
            return "cuda_graph"
    return "compiled" if compiled else "eager"


@contextlib.contextmanager
def _writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{error}. Free some space in {cache_folder()}, or set XDG_CACHE_HOME") from None
