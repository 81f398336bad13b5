"""A chapter's takes and pauses as one recording, at an even level. Only one piece is in memory at a time."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple

import av
import av.filter
import numpy as np

from workerpool.audio.cycles import release_graph
from workerpool.audio.samples import Samples
from workerpool.audio.shaper import Shaper
from workerpool.book.levels import decibels, samples_of, speech_db, trimmed
from workerpool.book.making import Kept
from workerpool.book.store import Store
from workerpool.units import SAMPLE_RATE

SPEECH_DB = -19.0  # With its pauses, an ordinary chapter then lies in the middle of ACX's range.
PEAK_DB = -4.0  # An encoder may overshoot, and ACX allows -3.
ACX_DB = (-22.3, -18.5)  # Inside -23 to -18, as the mp3 encoder lowers the level a little.
HEAD_SECONDS, TAIL_SECONDS = 0.6, (1.5, 4.5)  # ACX asks for 0.5 to 1 s before a chapter, and 1 to 5 s after it.
_MOST_FITTINGS = 5


class Span(NamedTuple):
    """Where a piece is spoken, in seconds from the start of its chapter."""

    start: float
    end: float


class Master:
    def __init__(self, store: Store, kept: Sequence[Kept], speed: float, rate: int, stop: threading.Event) -> None:
        self.spans: list[Span] = []  # Of the pieces rendered so far.
        self._store, self._kept, self._speed, self._rate = store, kept, speed, rate
        self._speech_db, self._stop = SPEECH_DB, stop

    def fit_to_acx(self) -> None:
        """Moves the level if ACX would refuse it, as it would a lone heading between two pauses."""
        for _ in range(_MOST_FITTINGS):
            energy, count = 0.0, 0
            for samples in self.render():
                energy, count = energy + float(np.square(samples).sum()), count + len(samples)
            level, (low, high) = decibels(energy / count), ACX_DB
            if low <= level <= high:
                return
            self._speech_db += (low + 0.3 if level < low else high - 0.3) - level

    def render(self) -> Iterator[Samples]:
        graph = av.filter.Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add("abuffer", f"sample_rate={SAMPLE_RATE}:sample_fmt=flt:channel_layout=mono"),
            graph.add("aresample", str(self._rate)),
            graph.add("alimiter", f"limit={10 ** (PEAK_DB / 20)}:level=false:latency=true"),
            graph.add("aformat", "flt"),
            graph.add("abuffersink"),
        ).configure()
        try:
            position = 0
            for samples in self._parts():
                if self._stop.is_set():
                    raise CancelledError
                graph.push(float_frame(samples, SAMPLE_RATE, position))
                position += len(samples)
                yield from _ready(graph)
            graph.push(None)
            yield from _ready(graph)
        finally:
            release_graph(graph)

    def _parts(self) -> Iterator[Samples]:
        self.spans, at = [], HEAD_SECONDS
        yield from _silence(HEAD_SECONDS)
        for number, kept in enumerate(self._kept, 1):
            shaper = Shaper(SAMPLE_RATE, self._speed)
            pcm = shaper.feed(trimmed(self._store.pcm(kept.recipe, kept.take))) + shaper.finish()
            speech = samples_of(pcm) * np.float32(10 ** ((self._speech_db - speech_db(pcm)) / 20))
            pause = kept.piece.pause / self._speed
            if number == len(self._kept):
                pause = float(np.clip(pause, *TAIL_SECONDS))
            self.spans.append(Span(at, at + len(speech) / SAMPLE_RATE))
            at = self.spans[-1].end + round(pause * SAMPLE_RATE) / SAMPLE_RATE
            yield speech
            yield from _silence(pause)


def float_frame(samples: Samples, rate: int, position: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate, frame.pts = rate, position
    return frame


def _silence(seconds: float) -> Iterator[Samples]:
    """In parts, as a script's pause tags can add up to hours."""
    count, most = round(seconds * SAMPLE_RATE), 30 * SAMPLE_RATE
    for start in range(0, count, most):
        yield np.zeros(min(most, count - start), np.float32)


def _ready(graph: av.filter.Graph) -> Iterator[Samples]:
    with contextlib.suppress(BlockingIOError, EOFError):
        while isinstance(frame := graph.pull(), av.AudioFrame):
            yield frame.to_ndarray()[0].astype(np.float32, copy=False)
