"""Loads the engine as a worker does, compares its parts with float32, and times it."""

import contextlib
import importlib.metadata
import logging
import platform
import re
from collections.abc import Callable, Iterator

import torch

from workerpool.engine.check.parts import Comparison
from workerpool.engine.check.reference import reference_model
from workerpool.engine.check.replays import compare_graphs
from workerpool.engine.check.timing import time_frames
from workerpool.engine.engine import VibeVoiceEngine
from workerpool.engine.runtime import compilation
from workerpool.engine.runtime.load import load_vibevoice
from workerpool.errors import SetupError
from workerpool.findings import Findings
from workerpool.messages import Start
from workerpool.model.inductor import CPU_INFO
from workerpool.settings import Settings

log = logging.getLogger("workerpool")


def examine(start: Start, tell: Callable[[str], None]) -> Findings:
    stages: set[str] = set()

    def report(stage: str, fraction: float | None = None) -> None:
        if stage not in stages:
            stages.add(stage)
            tell(stage)

    with _noting_dropped() as dropped:
        engine = load_vibevoice(start, report)
    return inspect(engine, start.settings, dropped, tell)


def inspect(engine: VibeVoiceEngine, settings: Settings, dropped: list[str], tell: Callable[[str], None]) -> Findings:
    family, steps = engine.family, settings.ddpm_steps or engine.ready.model.steps
    try:
        tell("comparing with float32")
        parts = [*Comparison(family, reference_model(settings)).parts(), *compare_graphs(family)]
        tell("timing")
        frames = list(time_frames(family, engine.scheduler.batch, steps))
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{engine.ready.device} has too little memory left for the check. Lower --batch_per_worker"
        ) from None
    return Findings(_about(engine, settings), parts, frames, dropped)


@contextlib.contextmanager
def _noting_dropped() -> Iterator[list[str]]:
    """Start-up goes on without a fast path that is wrong. A build of the CPU kernels says so only in the log."""
    dropped, earlier = list[str](), len(compilation.mismatches)

    def note(record: logging.LogRecord) -> bool:
        if "product is wrong" in record.getMessage():
            dropped.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield dropped
    finally:
        log.removeFilter(note)
    dropped += compilation.mismatches[earlier:]


def _about(engine: VibeVoiceEngine, settings: Settings) -> dict[str, str]:
    ready, versions = engine.ready, [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in "triton", "vibevoice-workerpool":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return {
        "Versions": ", ".join(versions),
        "System": platform.platform(),
        "Device": f"{ready.device}: {_describe(torch.device(ready.device))}",
        "Model": f"{settings.model}, --dtype {settings.dtype}, --quantize {settings.quantize}"
        + "".join(f", --lora {name}" for name in settings.adapters),
        "Runs": f"{ready.mode}; kernels: {', '.join(ready.kernels) or 'none'}; batch {engine.scheduler.batch}",
    }


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return (
            f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        )
    named = re.search(r"^model name\s*: (.*)", CPU_INFO.read_text(), re.M) if CPU_INFO.exists() else None
    return f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"
