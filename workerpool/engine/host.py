"""Getting the most from the host's cores and memory."""

import contextlib
import ctypes
import math
import os
from pathlib import Path

import psutil

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def tune_environment(sharers: int) -> None:
    """Call it before torch is imported, which reads these once. What the user has set stands."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // sharers)))
    # By default an OpenMP thread spins for milliseconds, on the core that a descheduled partner needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages, since every frame walks all the weights.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def keep_freed_memory() -> None:
    """Have glibc reuse a step's large activations, in place of mapping and faulting them in again each time."""
    with contextlib.suppress(AttributeError, OSError):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
