"""The model's PCM to any format, as a stream or as a whole file."""

import contextlib
import io
import struct
import weakref
from typing import BinaryIO, TypeAlias, cast

import av

from workerpool.audio.aac import padded
from workerpool.audio.cycles import release_graph
from workerpool.audio.formats import Encoding
from workerpool.audio.shaper import Shaper, frame_of
from workerpool.units import SAMPLE_BYTES

_Packets: TypeAlias = "list[av.Packet[av.AudioStream]]"

_UNKNOWN_SIZE = 0xFFFFFFFF
_DS64 = struct.Struct("<4sIQQQI")

# Container, codec, and bits a second at 24 kHz.
_CODECS = {
    "mp3": ("mp3", "libmp3lame", 96_000),
    "opus": ("ogg", "libopus", 48_000),
    "aac": ("adts", "aac", 64_000),
    "m4a": ("ipod", "aac", 64_000),
    "flac": ("flac", "flac", 0),
    "mulaw": ("mulaw", "pcm_mulaw", 0),
    "alaw": ("alaw", "pcm_alaw", 0),
}
# Muxers hold back up to a second by default. A tag before the first mp3 frame would land in the
# middle of the audio for a client that joins one reply to the next.
_LIVE_MUXING = {
    "mp3": {"id3v2_version": "0"},
    "ogg": {"page_duration": "20000"},
    "ipod": {"movflags": "+delay_moov+default_base_moof", "frag_duration": "1000000"},
}
# AAC is padded to this multiple of the encoder's rate, which the encoder exceeds at the start of speech.
_AAC_HEADROOM = 1.5


class FileEncoder:
    """Writes to `file` as the audio comes. If it can seek, `close` puts the true length in the header."""

    def __init__(self, encoding: Encoding, file: BinaryIO) -> None:
        self._rate = encoding.rate
        self._shaper = Shaper(encoding.rate, encoding.speed)
        self._writer = _WRITERS.get(encoding.format, _CodecWriter)(encoding, file)
        self._file = file
        self._closed = False

    def write(self, pcm: bytes) -> None:
        self._writer.write(self._shaper.feed(pcm))

    def close(self) -> float:
        """Flush the last samples and return the seconds of audio written. The file stays open."""
        if not self._closed:
            self._closed = True
            self._writer.write(self._shaper.finish())
            self._writer.close()
            self._file.flush()
        return self._shaper.samples_out / self._rate


class StreamEncoder:
    """Hands over bytes as soon as the codec makes them. Any thread may call it, one at a time."""

    def __init__(self, encoding: Encoding) -> None:
        self._pipe = _Pipe()
        self._encoder = FileEncoder(encoding, self._pipe)

    def feed(self, pcm: bytes) -> bytes:
        self._encoder.write(pcm)
        return self._pipe.drain()

    def finish(self) -> bytes:
        self._encoder.close()
        return self._pipe.drain()


class _Pipe(io.BytesIO):
    def seekable(self) -> bool:
        return False

    def drain(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


class _RawWriter:
    def __init__(self, encoding: Encoding, file: BinaryIO) -> None:
        self._encoding = encoding
        self._file = file

    def write(self, pcm: bytes) -> None:
        self._file.write(pcm)

    def close(self) -> None:
        pass


class _WavWriter(_RawWriter):
    """The sizes say "unknown" until the end, so a stream or an interrupted file still plays."""

    def __init__(self, encoding: Encoding, file: BinaryIO) -> None:
        super().__init__(encoding, file)
        # Only slowed audio can pass 4 GiB within a request's 12 hours. It keeps room for RF64's 64-bit sizes.
        self._room = _DS64.pack(b"JUNK", 28, 0, 0, 0, 0) if encoding.speed < 1 and file.seekable() else b""
        self._start = file.tell() if file.seekable() else None
        file.write(self._header(b"RIFF", _UNKNOWN_SIZE, self._room, _UNKNOWN_SIZE))

    def close(self) -> None:
        if self._start is None:
            return
        end = self._file.tell()
        riff_size = end - self._start - 8
        data_size = riff_size - 36 - len(self._room)
        self._file.seek(self._start)
        if riff_size < _UNKNOWN_SIZE:
            self._file.write(self._header(b"RIFF", riff_size, self._room, data_size))
        elif self._room:
            sizes = _DS64.pack(b"ds64", 28, riff_size, data_size, data_size // SAMPLE_BYTES, 0)
            self._file.write(self._header(b"RF64", _UNKNOWN_SIZE, sizes, _UNKNOWN_SIZE))
        self._file.seek(end)

    def _header(self, magic: bytes, riff_size: int, first_chunk: bytes, data_size: int) -> bytes:
        rate = self._encoding.rate
        return (
            struct.pack("<4sI4s", magic, riff_size, b"WAVE")
            + first_chunk
            + struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, rate * SAMPLE_BYTES, SAMPLE_BYTES, 16)
            + struct.pack("<4sI", b"data", data_size)
        )


class _CodecWriter(_RawWriter):
    def __init__(self, encoding: Encoding, file: BinaryIO) -> None:
        super().__init__(encoding, file)
        container, codec, bit_rate = _CODECS[encoding.format]
        live = not file.seekable()
        # Without bitexact, Ogg draws a random serial number and one seed gives different files.
        options = {"fflags": "+bitexact", "metadata_header_padding": "0"}
        if live:
            options |= {"flush_packets": "1", **_LIVE_MUXING.get(container, {})}
        self._container = av.open(file, "w", container, container_options=options)
        self._stream = cast(av.AudioStream, self._container.add_stream(codec, encoding.rate, layout="mono"))
        weakref.finalize(self, _release, self._container, self._stream.codec_context).atexit = False
        self._stream.codec_context.thread_count = 1
        if bit_rate:
            self._stream.codec_context.bit_rate = encoding.bit_rate or bit_rate * min(encoding.rate, 32_000) // 24_000
        if codec == "flac" and live:
            self._stream.codec_context.options = {"frame_size": str(encoding.rate // 25)}
        self._container.start_encoding()
        self._samples = 0

    def write(self, pcm: bytes) -> None:
        if pcm:
            frame = frame_of(pcm, self._encoding.rate)
            frame.pts = self._samples
            self._samples += frame.samples
            self._mux(self._stream.encode(frame))

    def close(self) -> None:
        self._mux(self._stream.encode(None))
        self._container.close()

    def _mux(self, packets: _Packets) -> None:
        self._container.mux(packets)


class _Mp3Writer(_CodecWriter):
    """The header takes the encoder's delay from the first packet, but PyAV 19's FFmpeg spreads it over two."""

    def __init__(self, encoding: Encoding, file: BinaryIO) -> None:
        super().__init__(encoding, file)
        self._begun = False

    def _mux(self, packets: _Packets) -> None:
        if packets and not self._begun:
            self._begun, first = True, packets[0]
            if first.pts and first.has_sidedata("skip_samples"):
                skip = first.get_sidedata("skip_samples")
                skip.update(struct.pack("<I", -first.pts) + bytes(skip)[4:])
                first.set_sidedata(skip)
        super()._mux(packets)


class _AacWriter(_CodecWriter):
    def __init__(self, encoding: Encoding, file: BinaryIO) -> None:
        super().__init__(encoding, file)
        codec = self._stream.codec_context
        self._frame_bytes = round(_AAC_HEADROOM * (codec.bit_rate or 0) * codec.frame_size / (8 * encoding.rate))
        self._owed = 0  # Negative after a larger frame, which the next ones make up for.

    def _mux(self, packets: _Packets) -> None:
        for packet in packets:
            self._owed += self._frame_bytes
            full = av.Packet(padded(bytes(packet), self._owed))
            full.stream, full.time_base, full.pts, full.dts = self._stream, packet.time_base, packet.pts, packet.dts
            self._owed -= full.size
            self._container.mux(full)


_WRITERS = {"pcm": _RawWriter, "wav": _WavWriter, "mp3": _Mp3Writer, "aac": _AacWriter}


def _release(container: av.container.OutputContainer, codec: av.CodecContext) -> None:
    """An open container and its stream also refer to each other, which matters when a listener hangs up."""
    release_graph(codec)
    with contextlib.suppress(OSError, ValueError, av.FFmpegError):  # Nobody wants the rest.
        container.close()
