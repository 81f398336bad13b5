"""The daemon's log, whose reader may stall without holding anything up."""

import atexit
import contextlib
import logging
import os
import queue
import select
import stat
import sys
import threading

BACKLOG_BYTES = 4 * 2**20
EXIT_SECONDS = 2  # How long an exit waits for the reader to take the last lines.

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")


def set_up_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_FORMAT)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("workerpool").setLevel(logging.INFO)
    # Its warnings quote WebSocket subprotocols, in which some clients send their API key.
    logging.getLogger("aiohttp.websocket").setLevel(logging.ERROR)


def unblock_stderr() -> None:
    """Put a pipe that is always emptied in the place of standard error.

    Unlike a queue of log records, it covers warnings, progress bars, C libraries and the workers, which inherit it.
    """
    if sys.stderr is None or stat.S_ISREG(os.fstat(2).st_mode):  # A file has no reader to wait for.
        return
    source, sink = os.pipe()
    forwarder = _Forwarder(source, os.dup(2))
    os.dup2(sink, 2)
    os.close(sink)
    atexit.register(forwarder.finish)


class _Forwarder:
    """One thread reads and another writes. What does not fit between them is dropped, and counted."""

    def __init__(self, source: int, target: int) -> None:
        self._source, self._target = source, target
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued = self._written = 0  # Bytes. Only one thread changes each.
        self._writer = threading.Thread(target=self._write, name="log-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="log-reader", daemon=True).start()

    def finish(self) -> None:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The workers are gone, so this closes the pipe.
        self._writer.join(EXIT_SECONDS)

    def _read(self) -> None:
        dropped = 0
        while chunk := os.read(self._source, 2**16):
            # Once it is full, wait until it is half empty, so that the log has one gap and not many.
            if self._queued - self._written > BACKLOG_BYTES // (2 if dropped else 1):
                dropped += max(1, chunk.count(b"\n"))
                continue
            chunk, dropped = _gap(dropped) + chunk, 0
            self._queued += len(chunk)
            self._chunks.put(chunk)
        self._chunks.put(_gap(dropped))
        self._chunks.put(b"")

    def _write(self) -> None:
        while chunk := self._chunks.get():
            rest = chunk
            with contextlib.suppress(OSError):  # The reader has gone, or the terminal has closed.
                while rest:
                    try:
                        rest = rest[os.write(self._target, rest) :]
                    except BlockingIOError:  # Whoever started us made it non-blocking.
                        select.select([], [self._target], [])
            self._written += len(chunk)


def _gap(lines: int) -> bytes:
    if not lines:
        return b""
    record = logging.makeLogRecord({"levelname": "WARNING", "msg": f"The log's reader stalled; {lines} lines are lost"})
    return f"{_FORMAT.format(record)}\n".encode()
