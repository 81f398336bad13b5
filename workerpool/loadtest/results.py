"""A whole run and its conditions: what `--json` holds, and what the terminal and the report show."""

import os
import platform
import re
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import psutil

from workerpool.loadtest.rung import Rung
from workerpool.pool.gpus import installed_gpus


class Machine(msgspec.Struct, frozen=True):
    system: str
    cpu: str
    cores: int
    memory_gib: float
    gpus: list[str]

    def __str__(self) -> str:
        gpus = [f"{count} \u00d7 {name}" for name, count in Counter(self.gpus).items()]
        return ", ".join([*gpus, f"{self.cores} cores of {self.cpu}", f"{self.memory_gib:g} GiB", self.system])


class Worker(msgspec.Struct, frozen=True):
    role: str
    device: str
    mode: str | None


class Results(msgspec.Struct, kw_only=True):
    started: datetime
    url: str
    model: str
    workers: list[Worker]
    machine: Machine  # Where the load came from. It is the server's too, unless `server_flags` is None.
    server_flags: dict[str, Any] | None
    load_flags: dict[str, Any]
    listeners_held: int = 0
    rungs: list[Rung] = []

    def add(self, rung: Rung) -> None:
        self.rungs.append(rung)
        self.listeners_held = max(self.listeners_held, rung.listeners_held)

    @property
    def by_load(self) -> list[Rung]:
        """A search does not make its trials in rising order."""
        return sorted(self.rungs, key=lambda rung: rung.requests)

    @property
    def best(self) -> Rung:
        return max(self.rungs, key=lambda rung: rung.throughput)

    @property
    def errors(self) -> Counter[str]:
        return Counter(record.error for rung in self.rungs for record in rung.records if record.error)

    @property
    def worker_summary(self) -> str:
        kinds = Counter(self.workers).items()
        return "; ".join(f"{count} {kind.role} on {kind.device}, {kind.mode or 'starting'}" for kind, count in kinds)


def this_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = round(psutil.virtual_memory().total / 2**30, 1)
    return Machine(f"{platform.system()} {platform.machine()}", _cpu(), cores, memory, installed_gpus())


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists() and (name := re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE)):
        return name[1]
    return platform.processor() or platform.machine()
