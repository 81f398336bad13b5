"""Which GPUs `--device auto` takes. The front imports no torch, so a short-lived process asks for it."""

import logging
import subprocess
import sys

import msgspec

from workerpool.errors import one_line
from workerpool.pool.process import worker_environment
from workerpool.settings import Settings

log = logging.getLogger("workerpool")

PROBE_COMMAND = (sys.executable, "-P", "-m", "workerpool.engine.runtime.device")
PROBE_SECONDS = 120


def installed_gpus() -> list[str]:
    """The names of this machine's NVIDIA cards, whether or not torch can see them."""
    command = ("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def gpus_for_auto(settings: Settings) -> list[str]:
    """Empty if there is nothing to spread over. Each worker then chooses, and says why if it takes the CPU."""
    is_lone_worker = settings.workers == 1 and not settings.prefill_workers
    if settings.device != "auto" or settings.ray or settings.model == "piper" or is_lone_worker:
        return []
    if len(installed_gpus()) < 2:  # Asking torch takes seconds.
        return []
    try:
        probe = subprocess.run(
            PROBE_COMMAND,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_SECONDS,
            check=True,
            env=worker_environment(),
        )
        last_line = probe.stdout.strip().rpartition(b"\n")[2]  # A library may have printed too.
        problems = msgspec.json.decode(last_line, type=dict[str, str | None])
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
        log.warning("--device auto takes one GPU, since they could not be listed (%s); name them", one_line(error))
        return []
    usable = [device for device, problem in problems.items() if not problem]
    for device, problem in problems.items():
        if problem and usable:
            log.warning("--device auto cannot use %s: %s", device, problem)
    return usable
