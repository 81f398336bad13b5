"""Everything about being a child process: the pipes, signals, heartbeats, and never outliving the front."""

import ctypes
import gc
import logging
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from typing import BinaryIO

from workerpool.engine.runtime.host import tune_environment
from workerpool.engine.worker.loop import HEARTBEAT_SECONDS, Engine, Report, Send, serve
from workerpool.errors import SetupError, one_line
from workerpool.messages import CannotStart, Command, Event, Loading, Start
from workerpool.wire import CommandCodec, encode, read_packet, write_packet

log = logging.getLogger("workerpool")

PR_SET_PDEATHSIG = 1


def run(load: Callable[[Start, Report], Engine]) -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not corrupt the pipe.
    logging.basicConfig(format="%(asctime)s %(levelname)s worker[%(process)d] %(message)s")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # The front decides when to stop, after draining.
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # Even a frozen worker dies with the front.
    commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
    threading.Thread(target=_read_commands, args=(os.fdopen(0, "rb"), commands), daemon=True).start()

    def send(events: list[Event]) -> None:
        try:
            write_packet(output, encode(events))
        except BrokenPipeError:
            os._exit(0)

    start = commands.get()
    assert isinstance(start, Start)
    log.setLevel(logging.INFO if start.verbose else logging.WARNING)
    tune_environment(start.sharers)
    try:
        engine = _load_with_heartbeat(lambda report: load(start, report), send)
    except Exception as error:
        if not isinstance(error, SetupError):
            log.exception("The model failed to load")
        send([CannotStart(one_line(error))])
        os._exit(1)
    gc.collect()
    gc.freeze()  # A full collection over torch's and the compiler's objects would stall every stream.
    send([engine.ready])
    try:
        serve(engine, start.settings, commands, send)
    except Exception:
        log.exception("The engine is in an unknown state, so this worker ends")
        os._exit(1)


def _read_commands(pipe: BinaryIO, commands: queue.SimpleQueue[Command]) -> None:
    codec = CommandCodec()
    try:
        while (packet := read_packet(pipe)) is not None:
            commands.put(codec.decode(packet))
    except Exception:
        log.exception("A command could not be read. Are the front and this worker the same version?")
        os._exit(1)
    os._exit(0)


def _load_with_heartbeat(load: Callable[[Report], Engine], send: Send) -> Engine:
    progress, loaded = Loading("starting"), threading.Event()

    def report(stage: str, fraction: float | None = None) -> None:
        nonlocal progress
        progress = Loading(stage, fraction)

    def beat() -> None:
        while not loaded.wait(HEARTBEAT_SECONDS):
            send([progress])

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        return load(report)
    finally:
        loaded.set()
        thread.join()
