"""Everything about being a child process: the pipes, signals, threads, the allocator, and never outliving the front."""

import contextlib
import ctypes
import logging
import math
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import psutil

from workerpool.engine.loop import HEARTBEAT_SECONDS, Engine, Report, Send, serve
from workerpool.errors import SetupError
from workerpool.messages import (
    CannotStart,
    Command,
    Event,
    Loading,
    Start,
    decode_command,
    encode,
    read_packet,
    write_packet,
)

log = logging.getLogger("workerpool")

PR_SET_PDEATHSIG = 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def run(load: Callable[[Start, Report], Engine]) -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not corrupt the pipe.
    logging.basicConfig(format="%(asctime)s %(levelname)s worker[%(process)d] %(message)s")
    for number in (signal.SIGINT, signal.SIGTERM):  # The front decides when to stop, after draining.
        signal.signal(number, lambda *_: None)
    commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(0, "rb"), commands), daemon=True).start()

    def send(events: list[Event]) -> None:
        try:
            write_packet(output, encode(events))
        except BrokenPipeError:
            os._exit(0)

    start = commands.get()
    assert isinstance(start, Start)
    _tune_process(start)
    try:
        engine = _load_with_heartbeat(lambda report: load(start, report), send)
    except Exception as error:
        if not isinstance(error, SetupError):
            log.exception("The model failed to load")
        send([CannotStart(" ".join(str(error).split()) or type(error).__name__)])
        os._exit(1)
    send([engine.ready])
    try:
        serve(engine, start.settings, commands, send)
    except Exception:
        log.exception("The engine is in an unknown state, so this worker ends")
        os._exit(1)


def _listen(pipe: BinaryIO, commands: queue.SimpleQueue[Command]) -> None:
    try:
        while (packet := read_packet(pipe)) is not None:
            commands.put(decode_command(packet))
    finally:
        os._exit(0)


def _load_with_heartbeat(load: Callable[[Report], Engine], send: Send) -> Engine:
    progress, loaded = Loading("starting"), threading.Event()

    def report(stage: str, fraction: float | None = None) -> None:
        nonlocal progress
        progress = Loading(stage, fraction)

    def beat() -> None:
        while not loaded.wait(HEARTBEAT_SECONDS):
            send([progress])

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        return load(report)
    finally:
        loaded.set()
        heart.join()


def _tune_process(start: Start) -> None:
    """Before torch is imported, since it reads these once."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // start.sharers)))
    # By default an OpenMP thread spins for milliseconds, on the core that a descheduled partner needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # Even a frozen worker dies with the front.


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
