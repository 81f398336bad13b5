"""The daemon's log, whose reader may stall without holding anything up."""

import atexit
import contextlib
import logging
import os
import stat
import subprocess
import sys

from workerpool.cli.serve import forwarder


def set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("workerpool").setLevel(logging.INFO)
    # Its warnings quote WebSocket subprotocols, in which some clients send their API key.
    logging.getLogger("aiohttp.websocket").setLevel(logging.ERROR)


def unblock_stderr() -> None:
    """Put a pipe that is always emptied in the place of standard error.

    Unlike a queue of log records, it covers warnings, progress bars, C libraries and the workers, which inherit it.
    A process empties it, and not a thread, so that what the daemon writes as it crashes still arrives.
    """
    if sys.stderr is None or stat.S_ISREG(os.fstat(2).st_mode):  # A file has no reader to wait for.
        return
    source, sink = os.pipe()
    command = [sys.executable, "-I", "-S", forwarder.__file__]
    process = subprocess.Popen(command, stdin=source, stdout=subprocess.DEVNULL, start_new_session=True)
    os.dup2(sink, 2)
    os.close(source)
    os.close(sink)
    atexit.register(_finish, process)


def _finish(process: subprocess.Popen[bytes]) -> None:
    """Let the last lines out before the exit, after which systemd or a container kills what is left."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The workers are gone, so this closes the pipe.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(forwarder.EXIT_SECONDS)
