"""Getting the most from the host's cores and memory."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
OWN_GROUP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def tune_environment(sharers: int) -> None:
    """Call it before torch is imported, which reads these once. What the user has set stands."""
    os.environ.setdefault("OMP_NUM_THREADS", str(threads(sharers)))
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


def threads(sharers: int) -> int:
    """OMP_NUM_THREADS, or else a share of the physical cores within this process's affinity and quota."""
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(given))
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    cores = min([cores, *(math.ceil(quota / period) for quota, period in _limits("cpu.max"))])
    return max(1, cores // sharers)


def usable_memory() -> int:
    return min([psutil.virtual_memory().total, *(size for (size,) in _limits("memory.max"))])


def _limits(name: str) -> Iterator[list[int]]:
    """Those set on this process's control group and the groups above it, as by a container or a systemd unit."""
    group = Path()
    with contextlib.suppress(OSError, IndexError):
        group = Path(OWN_GROUP.read_text().split("0::/")[1].splitlines()[0])
    for folder in (group, *group.parents):
        with contextlib.suppress(OSError, ValueError):  # Where there is no limit, it reads "max".
            yield list(map(int, (GROUPS / folder / name).read_text().split()))
