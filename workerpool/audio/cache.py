"""Decoded voices, kept for as long as their files stay the same."""

import hashlib
import threading
import time
from collections import OrderedDict
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from workerpool.audio.folder import Kind
from workerpool.audio.prompts import load_prompt
from workerpool.audio.samples import MAX_SAMPLE_BYTES, load_sample
from workerpool.messages import Voice
from workerpool.units import FRAME_SAMPLES

_CAPACITY = 32
_CAPACITY_BYTES = 256 * 2**20  # A recording has at most 2.9 MB, but a prompt may have 50.
# File times are coarse, so a file this fresh could change again and keep them. Its content is compared instead.
_SETTLING_SECONDS = 2


class _Entry(NamedTuple):
    stamp: tuple[int, ...] | None
    content: bytes
    voice: Voice


class VoiceCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[Path, Kind], _Entry] = OrderedDict()
        self._lock = threading.Lock()
        # Callers who want the same new voice at once share one decoding, and hold up no hit.
        self._loading = threading.Lock()

    def get(self, file: Path, kind: Kind, *, bundled: bool = False) -> Voice:
        key, status = (file, kind), file.stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if (entry := self._recall(key)) and entry.stamp == stamp:
            return entry.voice
        settled = time.time() - status.st_ctime > _SETTLING_SECONDS
        with file.open("rb") as opened:
            data = opened.read(MAX_SAMPLE_BYTES + 1)
        content = hashlib.sha256(data).digest()
        with nullcontext() if entry and entry.content == content else self._loading:
            if (entry := self._recall(key)) and entry.content == content:
                voice = entry.voice
            elif kind == "prompt":
                voice = load_prompt(file.stem, data)
            else:
                samples = load_sample(data).tobytes()
                frames = -(-len(samples) // (4 * FRAME_SAMPLES))
                voice = Voice(file.stem, hashlib.sha256(samples).hexdigest(), samples, frames, bundled)
            self._keep(key, _Entry(stamp if settled else None, content, voice))
        return voice

    def _recall(self, key: tuple[Path, Kind]) -> _Entry | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def _keep(self, key: tuple[Path, Kind], entry: _Entry) -> None:
        with self._lock:
            self._entries[key] = entry
            while len(self._entries) > _CAPACITY or self._bytes() > _CAPACITY_BYTES:
                self._entries.popitem(last=False)

    def _bytes(self) -> int:
        return sum(len(entry.voice.data) for entry in self._entries.values())
