"""From settings to a warm engine."""

import contextlib
import functools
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
from workerpool.engine.runtime import compilation, gpu_kernels, graphs, memory
from workerpool.engine.runtime.device import choose_device, total_and_free_memory
from workerpool.engine.runtime.host import keep_freed_memory
from workerpool.engine.runtime.trial import Trial
from workerpool.engine.slots import Slots
from workerpool.engine.worker.loop import Report
from workerpool.errors import SetupError
from workerpool.messages import Mode, Ready, Start
from workerpool.model import inductor, native
from workerpool.model.converted import drop_unused
from workerpool.model.formats import KernelFormat
from workerpool.model.longform import LongForm
from workerpool.model.lora.adapter import Adapter
from workerpool.model.placement import Placement, choose_placement
from workerpool.model.random import RandomCheckpoint, random_voice
from workerpool.model.realtime import Realtime
from workerpool.model.source import open_adapters, open_model
from workerpool.model.tokenizer import Tokenizer
from workerpool.model.weights import Weights
from workerpool.settings import cache_folder

log = logging.getLogger("workerpool")


def load_vibevoice(start: Start, report: Report) -> VibeVoiceEngine:
    settings = start.settings
    torch.set_grad_enabled(False)
    inductor.use_disk_cache()
    device = choose_device(start.device)
    on_download = functools.partial(report, "downloading")
    checkpoint, tokenizer = open_model(settings.model, on_download, settings.adapters.values())
    adapters = open_adapters(settings, checkpoint, on_download)
    placement = choose_placement(settings, device, start.sharers, checkpoint)
    total, free = total_and_free_memory(device)
    plan = memory.plan(start, placement, checkpoint, total, free, adapters)
    memory.enforce_budget(start, device, total)
    try:
        report("loading weights")
        with _writing_cache(), placement.converted.in_use() if placement.converted else contextlib.nullcontext():
            drop_unused(cache_folder())
            weights = Weights(checkpoint, placement, lambda fraction: report("loading weights", fraction))
            # The KV is left unwritten, so a CPU touches its pages only as they are used.
            cache = KVCache(torch.empty(plan.kv_shape, dtype=placement.kv_dtype, device=device))
            family = _family(weights, tokenizer, adapters, cache, 2 * plan.batch)
        if unused := checkpoint.unused():
            log.warning("%d of the checkpoint's tensors are not used, such as %s", len(unused), unused[0])
        keep_freed_memory()
        trial = Trial(family, plan.batch, settings.ddpm_steps or family.capabilities.steps)
        mode, kernels = _accelerate(start, family, trial, placement, report)
        report("warming up")
        scheduler = trial.scheduler(choose_batch=not settings.batch_per_worker)
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{device} ran out of memory. Stop what else is using it, or lower --memory_per_worker, "
            "--workers or --batch_per_worker"
        ) from None
    model = msgspec.structs.replace(
        family.capabilities,
        endless=isinstance(checkpoint, RandomCheckpoint),
        digest=checkpoint.digest(),
        adapter_digests=tuple(adapter.digest() for adapter in adapters),
    )
    ready = Ready(os.getpid(), str(device), mode, model, scheduler.decode.seconds(1), scheduler.batch, tuple(kernels))
    return VibeVoiceEngine(ready, family, scheduler, trial, prefill_only=start.role == "prefill")


def _family(
    weights: Weights, tokenizer: Tokenizer, adapters: list[Adapter], cache: KVCache, slot_count: int
) -> Family[Any]:
    config = weights.checkpoint.config
    model = Realtime(weights) if config.is_realtime else LongForm(weights, tokenizer.control_ids, adapters)
    slots = Slots(slot_count, config.language.hidden, model.state_size, cache.kv.device)
    if isinstance(model, LongForm):
        return LongFormFamily(model, tokenizer, cache, slots)
    own_voice = random_voice(config) if isinstance(weights.checkpoint, RandomCheckpoint) else None
    return RealtimeFamily(model, tokenizer, cache, slots, own_voice)


def _accelerate(
    start: Start, family: Family[Any], trial: Trial, placement: Placement, report: Report
) -> tuple[Mode, list[str]]:
    """Puts in the fast paths that agree with the plain ones. Returns how it then runs, and on which kernels of ours."""
    format, tolerance, is_cuda = placement.format, placement.tolerance, placement.device.type == "cuda"
    compiled, kernels = False, []
    if isinstance(format, KernelFormat):
        kernels = [format.kernels.target]  # Even eager layers multiply with them.
        if not start.settings.no_compile:
            report("compiling")
            forwards = native.forwards(family.model, format.kernels.library)
            compiled = compilation.substitute(forwards, tolerance, trial.warm_up)
    elif not (start.settings.no_compile or start.brief):
        report("compiling")
        with _writing_cache():
            kernels = gpu_kernels.choose(family, trial, tolerance) if is_cuda else []
            with FileLock(inductor.folder() / "lock"):  # The first compiles; the others find it on disk.
                compiled = compilation.compile_regions(family.regions, tolerance, trial.warm_up)
    elif is_cuda and not start.settings.no_compile:
        with _writing_cache():
            kernels = gpu_kernels.choose(family, trial, tolerance, brief=True)
    if is_cuda and graphs.capture_all(
        family, trial, tolerance, graphs.cuda_capture(), lambda done: report("capturing graphs", done)
    ):
        return "cuda_graph", kernels
    return "compiled" if compiled else "eager", kernels


@contextlib.contextmanager
def _writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{error}. Free some space in {cache_folder()}, or set XDG_CACHE_HOME") from None
