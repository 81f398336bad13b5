"""A program: an audio file on standard input, and two float32 mono mixes of it, interleaved, on standard output.

FFmpeg allocates what a header asks for, and cannot be interrupted. In a process of its own it
can be given a memory limit, be killed, or crash, at no cost to the server.
"""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import av
import av.filter

MEMORY_BYTES = 512 * 2**20
PAIR_BYTES = 8
# None of these follows a reference to another file: no playlist, and no concat.
DEMUXERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,mov,matroska,asf,amr"
# Nor is a cover picture or a video track ever decoded.
CODECS = ("pcm_", "adpcm_", "gsm", "flac", "alac", "mp2", "mp3", "aac", "vorbis", "opus", "wma", "amr")


def frames_in(data: bytes) -> Iterator[av.AudioFrame]:
    options = {
        "format_whitelist": DEMUXERS,
        "codec_whitelist": ",".join(name for name in av.codecs_available if name.startswith(CODECS)),
        "protocol_whitelist": "none",
    }
    # Before 19, PyAV refuses a file whose tags are not UTF-8, unless it is told otherwise.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    with av.open(io.BytesIO(data), "r", container_options=options, **lenient) as container:
        stream = container.streams.audio[0]
        stream.codec_context.thread_count = 1
        # As a player does: skip a damaged packet, and stop where a cut file ends.
        with contextlib.suppress(av.InvalidDataError, av.EOFError):
            for packet in container.demux(stream):
                with contextlib.suppress(av.InvalidDataError):
                    yield from stream.decode(packet)


def mixes(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[bytes]:
    """The mean of the channels, and their mean with every second one inverted."""
    # Joined recordings change their rate or channels on the way.
    for (source_rate, format, layout, channels), run in itertools.groupby(
        frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name, frame.layout.nb_channels)
    ):
        mean = "".join(f"+c{channel}" for channel in range(1, channels))
        inverted = "".join(f"{'+-'[channel % 2]}c{channel}" for channel in range(1, channels))
        graph = av.filter.Graph()
        graph.threads = 1  # Their stacks count towards the memory limit.
        graph.link_nodes(
            graph.add("abuffer", sample_rate=str(source_rate), sample_fmt=format, channel_layout=layout),
            graph.add("aformat", "flt"),
            graph.add("pan", f"stereo|c0<c0{mean}|c1<c0{inverted}"),
            graph.add("aresample", f"{rate}:out_sample_fmt=flt"),
            graph.add("abuffersink"),
        ).configure()
        for frame in itertools.chain(run, [None]):
            graph.push(frame)
            with contextlib.suppress(BlockingIOError, EOFError):
                while isinstance(out := graph.pull(), av.AudioFrame):
                    yield bytes(out.planes[0])[: out.samples * PAIR_BYTES]


def main(rate: int, seconds: int) -> None:
    with contextlib.suppress(ImportError, ValueError):  # Not every system has such a limit.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    room = rate * seconds * PAIR_BYTES
    for samples in mixes(frames_in(sys.stdin.buffer.read()), rate):
        room -= sys.stdout.buffer.write(samples[:room])
        if not room:
            break


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
