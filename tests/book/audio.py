"""A finished book, read back."""

from dataclasses import dataclass

import av
import numpy as np

from tools.readback import read, text_of

OPENING = "Every morning a small boat crosses the lake to the village."  # The first 4 s of each bundled voice.


@dataclass
class Heard:
    samples: np.ndarray
    rate: int
    bit_rate: int
    tags: dict
    cover: bytes | None
    marks: list[tuple[str, float, float]]

    @property
    def text(self):
        return text_of(self.samples, self.rate)

    @property
    def runs(self):
        return [(run.voice, run.text) for run in read(self.samples, self.rate)]

    @property
    def chapters(self):
        """Each title, and what is said between its marks."""
        return [(title, text_of(self.between(start, end), self.rate)) for title, start, end in self.marks]

    def between(self, start, end):
        return self.samples[round(start * self.rate) : round(end * self.rate)]


def listen(path) -> Heard:
    with av.open(str(path)) as file:
        stream, frames, cover = file.streams.audio[0], [], None
        for packet in file.demux():
            if packet.stream is stream:
                frames += [frame.to_ndarray()[0] for frame in packet.decode()]
            elif packet.stream.type == "video" and packet.size:
                cover = bytes(packet)
        marks = [
            (
                mark["metadata"]["title"],
                float(mark["start"] * mark["time_base"]),
                float(mark["end"] * mark["time_base"]),
            )
            for mark in file.chapters()
        ]
        return Heard(np.concatenate(frames), stream.rate, stream.bit_rate, dict(file.metadata), cover, marks)


def rms_db(samples):
    return 10 * np.log10(np.square(samples).mean())


def picture(codec):
    """A small JPEG (`mjpeg`) or PNG."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = 16, 24, "rgb24" if codec == "png" else "yuvj420p"
    frame = av.VideoFrame.from_ndarray(np.full((24, 16, 3), 99, np.uint8), "rgb24")
    return b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None)))
