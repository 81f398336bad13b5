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

REMEMBERED_VOICES = 16  # Of a few megabytes each.


class CommandCodec:
    """One end of a link, over which a voice's data travels only when the other end lacks it.

    Both ends see the same voices in the same order, so they forget the same ones with no message.
    """

    def __init__(self) -> None:
        self._data: OrderedDict[str, bytes] = OrderedDict()  # By digest, the least recently used first.

    def encode(self, command: Command) -> bytes:
        return encode(self._with_voices(command, self._leave_out))

    def decode(self, packet: bytes) -> Command:
        return self._with_voices(decode_command(packet), self._fill_in)

    def _leave_out(self, voice: Voice) -> bytes:
        known = voice.digest in self._data
        self._remember(voice.digest, b"")
        return b"" if known else voice.data

    def _fill_in(self, voice: Voice) -> bytes:
        return self._remember(voice.digest, voice.data)

    def _remember(self, digest: str, data: bytes) -> bytes:
        data = self._data.setdefault(digest, data)
        self._data.move_to_end(digest)
        if len(self._data) > REMEMBERED_VOICES:
            self._data.popitem(last=False)
        return data

    @staticmethod
    def _with_voices(command: Command, data_of: Callable[[Voice], bytes]) -> Command:
        if not isinstance(command, Job):
            return command
        voices = [msgspec.structs.replace(voice, data=data_of(voice)) for voice in command.voices]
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
