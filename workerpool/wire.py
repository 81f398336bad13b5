"""How messages cross a pipe: as msgpack, in packets that start with their length."""

import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import BinaryIO

import msgspec

from workerpool.messages import Command, Event, Job, Voice

# A worker sends a list of events for each step, and an empty one as a sign of life when idle.
encode = msgspec.msgpack.encode
decode_command = msgspec.msgpack.Decoder[Command](Command).decode
decode_events = msgspec.msgpack.Decoder(list[Event]).decode

REMEMBERED_VOICES = 16  # Of at most 2.9 MB each.


class CommandCodec:
    """One end of a link, over which a voice's samples travel only when the other end lacks them.

    Both ends see the same voices in the same order, so they forget the same ones without a word about it.
    """

    def __init__(self) -> None:
        self._samples: OrderedDict[str, bytes] = OrderedDict()  # By digest, the least recently used first.

    def encode(self, command: Command) -> bytes:
        return encode(self._with_voices(command, self._leave_out))

    def decode(self, packet: bytes) -> Command:
        return self._with_voices(decode_command(packet), self._fill_in)

    def _leave_out(self, voice: Voice) -> bytes:
        known = voice.digest in self._samples
        self._remember(voice.digest, b"")
        return b"" if known else voice.samples

    def _fill_in(self, voice: Voice) -> bytes:
        return self._remember(voice.digest, voice.samples)

    def _remember(self, digest: str, samples: bytes) -> bytes:
        samples = self._samples.setdefault(digest, samples)
        self._samples.move_to_end(digest)
        if len(self._samples) > REMEMBERED_VOICES:
            self._samples.popitem(last=False)
        return samples

    @staticmethod
    def _with_voices(command: Command, samples_of: Callable[[Voice], bytes]) -> Command:
        if not isinstance(command, Job):
            return command
        voices = [msgspec.structs.replace(voice, samples=samples_of(voice)) for voice in command.voices]
        return msgspec.structs.replace(command, voices=voices)


_LENGTH = struct.Struct("<Q")


def write_packet(pipe: BinaryIO, packet: bytes) -> None:
    pipe.write(_LENGTH.pack(len(packet)))
    pipe.write(packet)
    pipe.flush()


def read_packet(pipe: BinaryIO) -> bytes | None:
    """The next packet, or None once the other side is gone."""
    header = pipe.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        return None
    (size,) = _LENGTH.unpack(header)
    packet = pipe.read(size)
    return packet if len(packet) == size else None
