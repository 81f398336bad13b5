"""The audio that waits for a request's reader: a stream's in memory, and a whole file's on disk.

Both keep a pause as its length, and make its zeros only as they are read. Sizes here are in bytes.
"""

import collections
import contextlib
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

from workerpool.units import FRAME_SAMPLES, SAMPLE_BYTES, SAMPLE_RATE

SECOND = SAMPLE_RATE * SAMPLE_BYTES
TAKE_BYTES = SECOND - SECOND % (FRAME_SAMPLES * SAMPLE_BYTES)  # Whole frames, for a reader who stops early.
SPOOL_BYTES = 60 * SECOND  # A longer whole reply waits on disk.
EXTENT_BYTES = 4 * SECOND  # A job's frames are written this many at a time, which keeps the list of extents short.


class StreamBuffer:
    """A stream runs one job at a time, so its audio arrives in order and can be read at once."""

    def __init__(self) -> None:
        self.unread = 0
        self.was_read = False
        self._chunks: collections.deque[bytes | int] = collections.deque()  # A number is that much silence.
        self._job_bytes = 0  # How much the running job has written.

    def write(self, _job_id: int, pcm: bytes) -> None:
        self._chunks.append(pcm)
        self.unread += len(pcm)
        self._job_bytes += len(pcm)

    def discard(self, _job_id: int) -> bool:
        """Drop the job's audio. False if the reader already has some of it."""
        if self._job_bytes > self.unread:
            return False
        self.unread -= self._job_bytes
        while self._job_bytes:
            chunk = self._chunks.pop()
            assert isinstance(chunk, bytes)
            self._job_bytes -= len(chunk)
        return True

    def join(self, _job_id: int, _size: int) -> None:
        self._job_bytes = 0

    def add_silence(self, size: int) -> None:
        self._chunks.append(size)
        self.unread += size

    def take(self) -> bytes:
        """Up to a second."""
        pcm = bytearray()
        while self._chunks and (wanted := TAKE_BYTES - len(pcm)):
            chunk = self._chunks.popleft()
            if isinstance(chunk, int):
                pcm += bytes(min(chunk, wanted))
                rest: bytes | int = max(0, chunk - wanted)
            else:
                pcm += chunk[:wanted]
                rest = chunk[wanted:]
            if rest:
                self._chunks.appendleft(rest)
        self.unread -= len(pcm)
        self.was_read |= bool(pcm)
        return bytes(pcm)

    def close(self) -> None:
        self._chunks.clear()
        self.unread = self._job_bytes = 0


class Spool:
    """A whole file's jobs run side by side. They share one temporary file, in which each has a list of extents."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115 - it lives as long as the request
        self._close_file = weakref.finalize(self, _close_quietly, self._file)
        self._unwritten: dict[int, bytearray] = collections.defaultdict(bytearray)
        self._extents: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)  # Offsets and sizes.
        self._joined: list[tuple[int | None, int]] = []  # In the order of the script. Silence has no offset.

    def write(self, job_id: int, pcm: bytes) -> None:
        self._unwritten[job_id] += pcm
        if len(self._unwritten[job_id]) >= EXTENT_BYTES:
            self.flush(job_id)

    def flush(self, job_id: int) -> None:
        if pcm := self._unwritten.pop(job_id, None):
            self._extents[job_id].append((self._file.tell(), len(pcm)))
            self._file.write(pcm)

    def discard(self, job_id: int) -> bool:
        self._unwritten.pop(job_id, None)
        self._extents.pop(job_id, None)
        return True

    def join(self, job_id: int, size: int) -> None:
        """The first `size` bytes of a job that has been flushed come next."""
        for offset, length in self._extents.pop(job_id, ()):
            self._joined.append((offset, min(length, size)))
            size = max(0, size - length)

    def add_silence(self, size: int) -> None:
        self._joined.append((None, size))

    def read(self) -> Iterator[bytes]:
        for offset, size in self._joined:
            if offset is None:
                yield from (bytes(min(EXTENT_BYTES, size - done)) for done in range(0, size, EXTENT_BYTES))
            elif size:
                self._file.seek(offset)
                yield self._file.read(size)

    def close(self) -> None:
        self._unwritten.clear()
        self._close_file()


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing flushes, and the disk may be full.
        file.close()
