"""An M4B or mp3 file, with its tags and its cover."""

import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
import av.stream

from workerpool.audio.cycles import release_graph
from workerpool.audio.samples import Samples
from workerpool.book.document import Cover
from workerpool.book.mastering import float_frame
from workerpool.units import SAMPLE_RATE


@dataclass(frozen=True)
class Kind:
    container: str
    codec: str
    rate: int
    bit_rate: int
    muxing: dict[str, str]
    coding: dict[str, str]


# FFmpeg's usual AAC coder takes three times as long, and a GPU would wait for it.
M4B = Kind("mp4", "aac", SAMPLE_RATE, 64_000, {"brand": "M4B ", "movflags": "+faststart"}, {"aac_coder": "fast"})
AAC = replace(M4B, container="adts", muxing={})  # One chapter, before it joins an M4B.
ACX_MP3 = Kind("mp3", "libmp3lame", 44_100, 192_000, {"id3v2_version": "3"}, {})  # Windows reads no later tags.


class TaggedFile:
    """It is whole only after `finish`. Any thread may call it, one at a time."""

    def __init__(self, path: Path, kind: Kind, tags: Mapping[str, str], cover: Cover | None) -> None:
        self.samples, self._rate = 0, kind.rate
        self._container = av.open(f"file:{path}", "w", kind.container, container_options=kind.muxing)
        self._container.metadata.update({name: _plain(value) for name, value in tags.items() if value})
        self._stream = cast(
            av.AudioStream, self._container.add_stream(kind.codec, kind.rate, kind.coding, layout="mono")
        )
        self._stream.codec_context.bit_rate = kind.bit_rate
        if cover:
            with _picture(cover) as source:
                stream = self._container.add_stream_from_template(source.streams.video[0], opaque=True)
                stream.disposition = av.stream.Disposition.attached_pic
                stream.metadata["comment"] = "Cover (front)"
                packet = av.Packet(cover.data)
                packet.stream, packet.pts, packet.dts, packet.time_base = stream, 0, 0, Fraction(1)
                self._container.mux(packet)

    def write(self, samples: Samples) -> None:
        self._container.mux(self._stream.encode(float_frame(samples, self._rate, self.samples)))
        self.samples += len(samples)

    def append_aac(self, path: Path) -> None:
        """Copies the packets of an `AAC` file that starts in silence. Its first packet is only the encoder's delay."""
        self._container.start_encoding()
        length, unit = self._stream.codec_context.frame_size, Fraction(1, self._rate)
        with av.open(f"file:{path}", "r", "aac") as source:
            for packet in itertools.islice(source.demux(), 1, None):
                if packet.size:
                    packet.stream, packet.time_base = self._stream, unit
                    packet.pts, packet.dts, packet.duration = self.samples, self.samples, length
                    self._container.mux_one(packet)
                    self.samples += length

    def finish(self, chapters: Sequence[tuple[str, int]] = ()) -> None:
        """Each chapter is its title and its first sample."""
        self._container.mux(self._stream.encode(None))
        ends, unit = [*(start for _, start in chapters[1:]), self.samples], Fraction(1, self._rate)
        self._container.set_chapters(
            [
                {"id": at, "start": start, "end": ends[at], "time_base": unit, "metadata": {"title": _plain(title)}}
                for at, (title, start) in enumerate(chapters)
            ]
        )
        self._container.close()

    def close(self) -> None:
        release_graph(self._stream.codec_context)
        with contextlib.suppress(OSError, ValueError, av.FFmpegError):  # Unless it is finished, nobody wants it.
            self._container.close()


def is_usable(cover: Cover) -> bool:
    try:
        with _picture(cover) as source:
            return bool(source.streams.video[0].width)
    except av.FFmpegError:
        return False


@contextlib.contextmanager
def _picture(cover: Cover) -> Iterator[av.container.InputContainer]:
    with av.open(io.BytesIO(cover.data), "r", "png_pipe" if cover.media_type == "image/png" else "jpeg_pipe") as source:
        yield source


def _plain(text: str) -> str:
    """A title may come from a file's name, which need not be valid Unicode."""
    return text.encode(errors="replace").decode()


def chapter_titles(path: Path) -> list[str]:
    """Empty if the file is missing, or is no M4B."""
    if not path.is_file():
        return []
    try:
        with path.open("rb") as file, av.open(file, "r", format="mp4", metadata_errors="replace") as container:
            return [chapter["metadata"].get("title", "") for chapter in container.chapters()]
    except (OSError, av.FFmpegError):
        return []
