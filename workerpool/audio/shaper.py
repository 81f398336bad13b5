"""Changes of tempo and sample rate, on a stream of PCM."""

import contextlib
import math
import weakref

import av
import av.filter

from workerpool.audio.cycles import release_graph
from workerpool.units import SAMPLE_BYTES, SAMPLE_RATE

_BLOCK_BYTES = 800 * SAMPLE_BYTES
_PADDING = bytes(SAMPLE_RATE // 4 * SAMPLE_BYTES)


def frame_of(pcm: bytes, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame("s16", "mono", len(pcm) // SAMPLE_BYTES)
    frame.planes[0].update(pcm)
    frame.sample_rate = rate
    return frame


class Shaper:
    """The model's PCM in, whole samples at `rate` and `speed` out."""

    def __init__(self, rate: int, speed: float) -> None:
        self._stretches = speed != 1
        self._ratio = rate / SAMPLE_RATE / speed
        self._graph = _graph(rate, speed) if rate != SAMPLE_RATE or speed != 1 else None
        if self._graph:
            weakref.finalize(self, release_graph, self._graph).atexit = False
        self._pending = b""
        self._bytes_in = 0
        self.samples_out = 0

    def feed(self, pcm: bytes) -> bytes:
        self._bytes_in += len(pcm)
        pcm = self._pending + pcm
        # The filters see the same blocks however the input is cut, so a stream equals a whole file.
        usable = len(pcm) - len(pcm) % (_BLOCK_BYTES if self._graph else SAMPLE_BYTES)
        pcm, self._pending = pcm[:usable], pcm[usable:]
        if self._graph:
            blocks = (pcm[start : start + _BLOCK_BYTES] for start in range(0, usable, _BLOCK_BYTES))
            pcm = b"".join(_filter(self._graph, block) for block in blocks)
        self.samples_out += len(pcm) // SAMPLE_BYTES
        return pcm

    def finish(self) -> bytes:
        if not self._graph:
            return b""
        # The filters drop or fade what they still hold at the end, so push it out with silence, then cut the
        # silence off again. A change of tempo moves sound by a few milliseconds, perhaps past the expected end.
        rest = self._pending[: len(self._pending) // SAMPLE_BYTES * SAMPLE_BYTES]
        tail = _filter(self._graph, rest + _PADDING) + _filter(self._graph, None)
        owed = round(self._bytes_in // SAMPLE_BYTES * self._ratio) - self.samples_out
        sounding = math.ceil(len(tail.rstrip(b"\0")) / SAMPLE_BYTES) if self._stretches else 0
        tail = tail[: max(owed, sounding) * SAMPLE_BYTES]
        self.samples_out += len(tail) // SAMPLE_BYTES
        return tail


def _graph(rate: int, speed: float) -> av.filter.Graph:
    # One atempo refuses to go under 0.5, and skips input over 2.
    tempos = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [math.sqrt(speed)] * 2
    graph = av.filter.Graph()
    graph.threads = 1  # Or every stream keeps an idle thread for each core.
    graph.link_nodes(
        graph.add("abuffer", f"sample_rate={SAMPLE_RATE}:sample_fmt=s16:channel_layout=mono"),
        *(graph.add("atempo", str(tempo)) for tempo in tempos),
        graph.add("aresample", f"{rate}:out_sample_fmt=s16"),
        graph.add("abuffersink"),
    ).configure()
    return graph


def _filter(graph: av.filter.Graph, pcm: bytes | None) -> bytes:
    """Push samples, or None for the end, and take what is ready."""
    graph.push(None if pcm is None else frame_of(pcm, SAMPLE_RATE))
    out = bytearray()
    with contextlib.suppress(BlockingIOError, EOFError):
        while isinstance(frame := graph.pull(), av.AudioFrame):
            out += memoryview(frame.planes[0])[: frame.samples * SAMPLE_BYTES]
    return bytes(out)
