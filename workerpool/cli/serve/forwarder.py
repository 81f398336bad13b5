"""A program that copies standard input to standard error, and never makes the writer wait.

One thread reads and another writes. What does not fit between them is dropped, and counted.
It is run by its path and imports nothing of ours, so that it stays small.
"""

import contextlib
import os
import queue
import select
import signal
import threading
import time

BACKLOG_BYTES = 4 * 2**20
EXIT_SECONDS = 2  # After the end of its input, how long it waits for a reader that takes nothing.


class Forwarder:
    def __init__(self) -> None:
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued = self._written = 0  # Bytes. Only one thread changes each.

    def run(self) -> None:
        writer = threading.Thread(target=self._write, daemon=True)
        writer.start()
        self._read()
        before = None
        while writer.is_alive() and before != self._written:
            before = self._written
            writer.join(EXIT_SECONDS)

    def _read(self) -> None:
        dropped = 0
        while chunk := os.read(0, 2**16):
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
                        rest = rest[os.write(2, rest) :]
                    except BlockingIOError:  # Whoever started the daemon made it non-blocking.
                        select.select([], [2], [])
            self._written += len(chunk)


def _gap(lines: int) -> bytes:
    notice = f"{time.strftime('%F %T')},000 WARNING The log's reader stalled; {lines} lines are lost\n"
    return notice.encode() if lines else b""


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # It ends with its input, after the drain.
        signal.signal(number, signal.SIG_IGN)
    Forwarder().run()
