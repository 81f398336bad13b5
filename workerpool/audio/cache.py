"""Decoded voices, and the reasons why others are unusable, kept for as long as their files stay the same."""

import copy
import hashlib
import logging
import math
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from workerpool.audio.folder import Kind
from workerpool.audio.names import canonical
from workerpool.audio.prompts import load_prompt
from workerpool.audio.samples import MAX_SAMPLE_BYTES, load_sample, needs_decoder
from workerpool.audio.waiting import shared_future, wait_for
from workerpool.errors import InvalidRequest, TTSError
from workerpool.messages import Voice
from workerpool.units import FRAME_SAMPLES

log = logging.getLogger("workerpool")

_CAPACITY_BYTES = 256 * 2**20  # A recording has at most 2.9 MB, but a prompt may have 50.
_ENTRY_BYTES = 4096  # What an entry takes beside its voice, so that failures are bounded too.
_DECODERS = 4  # Processes at once.
# File times are coarse, so a file this fresh could change again and keep them. Its content is compared instead.
_SETTLING_SECONDS = 2
_DAMAGED_SECONDS = 60  # Not for ever: a good file can time out on a busy machine.
_MISHAP_SECONDS = 1  # For a failure that says nothing about the file.


@dataclass
class _Entry:
    """One attempt to decode one content, shared by everyone who wants it."""

    content: bytes
    stamp: tuple[int, ...] | None = None
    finished: Future[None] = field(default_factory=shared_future)
    outcome: Voice | Exception = field(init=False)
    expires: float = math.inf

    @property
    def size(self) -> int:
        outcome = self.outcome if self.finished.done() else None
        return _ENTRY_BYTES + (len(outcome.data) if isinstance(outcome, Voice) else 0)


class VoiceCache:
    """Safe from any thread. A caller waits only for its own voice: see `waiting.without_waiting`."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[Path, Kind], _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._decoders = threading.Semaphore(_DECODERS)

    def get(self, file: Path, kind: Kind, *, bundled: bool = False) -> Voice:
        status = file.stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        with self._lock:
            entry = self._recall(file, kind)
        if entry is None or entry.stamp != stamp:
            settled = time.time() - status.st_ctime > _SETTLING_SECONDS
            entry = self._entry_by_content(file, kind, bundled)
            entry.stamp = stamp if settled else None
        wait_for(entry.finished)
        if isinstance(entry.outcome, Exception):
            raise copy.copy(entry.outcome)  # Raising the stored error would tie the caller's frames to it.
        return entry.outcome

    def _recall(self, file: Path, kind: Kind) -> _Entry | None:
        entry = self._entries.get((file, kind))
        if entry is None or time.monotonic() >= entry.expires:
            return None
        self._entries.move_to_end((file, kind))
        return entry

    def _entry_by_content(self, file: Path, kind: Kind, bundled: bool) -> _Entry:
        data = _read(file)
        new, slow = _Entry(hashlib.sha256(data).digest()), kind == "recording" and needs_decoder(data)
        with self._lock:
            if (known := self._recall(file, kind)) and known.content == new.content:
                return known
            if slow:
                threading.Thread(target=self._load_in_turn, args=(new, file, bundled), daemon=True).start()
            self._entries[file, kind] = new
            self._entries.move_to_end((file, kind))
        if not slow:
            self._load(new, file, kind, bundled)
        return new

    def _load_in_turn(self, entry: _Entry, file: Path, bundled: bool) -> None:
        with self._decoders:
            self._load(entry, file, "recording", bundled)

    def _load(self, entry: _Entry, file: Path, kind: Kind, bundled: bool) -> None:
        """It reads the file again, so that those who wait for a decoder hold no data."""
        try:
            data = _read(file)
            if hashlib.sha256(data).digest() != entry.content:
                entry.expires = 0  # It has changed meanwhile.
            name = canonical(file.stem)
            entry.outcome = load_prompt(name, data) if kind == "prompt" else _recording(name, data, bundled)
        except (TTSError, OSError) as error:
            entry.outcome = copy.copy(error)  # Without the traceback, which holds the data.
        except Exception:  # Whatever went wrong, nobody may be left waiting.
            log.exception("Cannot load the voice %r", file.stem)
            entry.outcome = TTSError(f"The voice {file.stem!r} could not be loaded. See the server's log.")
        if isinstance(entry.outcome, Exception):
            seconds = _DAMAGED_SECONDS if isinstance(entry.outcome, InvalidRequest) else _MISHAP_SECONDS
            entry.expires = min(entry.expires, time.monotonic() + seconds)
        entry.finished.set_result(None)
        self._trim()

    def _trim(self) -> None:
        with self._lock:
            excess = sum(entry.size for entry in self._entries.values()) - _CAPACITY_BYTES
            while excess > 0:
                excess -= self._entries.popitem(last=False)[1].size


def _read(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(MAX_SAMPLE_BYTES + 1)


def _recording(name: str, data: bytes, bundled: bool) -> Voice:
    samples = load_sample(data).tobytes()
    # Books store their takes under the digest, and a decoder's last bits vary with the CPU and FFmpeg's version.
    digest = hashlib.sha256(data if needs_decoder(data) else samples).hexdigest()
    return Voice(name, digest, samples, -(-len(samples) // (4 * FRAME_SAMPLES)), bundled)
