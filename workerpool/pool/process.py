"""A worker as a child process, reached through its standard input and output."""

import contextlib
import fcntl
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, cast

import msgspec

from workerpool.messages import Command, Died, Event, Start
from workerpool.wire import CommandCodec, decode_events, read_packet, write_packet

# -P keeps the user's working directory from shadowing our imports.
WORKER_COMMAND = (sys.executable, "-P", "-m", "workerpool.engine")
PIPE_BYTES = 2**20  # Enough for a job and its voice.


class ProcessLink:
    """Launch it from a thread that outlives it: on Linux the worker is killed when that thread ends."""

    def __init__(
        self,
        start: Start,
        on_events: Callable[[list[Event]], None],
        on_exit: Callable[[Died], None],
        command: Sequence[str] = WORKER_COMMAND,
    ) -> None:
        # In a session of its own, Ctrl-C reaches only the front, which drains the workers.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, env=worker_environment()
        )
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._commands.put(start)
        threading.Thread(target=self._write, name="worker-writer", daemon=True).start()
        threading.Thread(target=self._read, args=(on_events, on_exit), name="worker-reader", daemon=True).start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With any compiler that it is running.

    def _write(self) -> None:
        codec = CommandCodec()
        with contextlib.suppress(BrokenPipeError), cast(BinaryIO, self._process.stdin) as pipe:
            with contextlib.suppress(AttributeError, OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            while command := self._commands.get():
                write_packet(pipe, codec.encode(command))

    def _read(self, on_events: Callable[[list[Event]], None], on_exit: Callable[[Died], None]) -> None:
        try:
            with contextlib.suppress(msgspec.DecodeError), cast(BinaryIO, self._process.stdout) as pipe:
                while (packet := read_packet(pipe)) is not None:
                    on_events(decode_events(packet))
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.kill()
            self._commands.put(None)
            on_exit(describe_exit(self._process.wait()))


def worker_environment() -> dict[str, str]:
    """The worker must import this very package, even if the caller found it through sys.path alone."""
    root = Path(__file__).parents[2]
    if root.name in ("site-packages", "dist-packages"):
        return dict(os.environ)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))}


def describe_exit(status: int) -> Died:
    if status == -signal.SIGKILL:
        reason = "it was killed, which often means that memory ran out (try fewer workers or --quantize int8)"
        return Died(reason, killed=True)
    if status < 0:
        return Died(f"it died of signal {-status} ({signal.strsignal(-status)})")
    return Died(f"it exited with {status}")
