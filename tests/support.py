"""What most tests need: a real daemon, the readback checkpoints, and a way to hear what was said."""

import io

import soundfile

from tools.checkpoints import FIXTURES, READBACK, REALTIME_READBACK, REALTIME_VOICES
from tools.daemon import Daemon, Reply, free_port, until
from tools.readback import read

__all__ = [
    "FIXTURES",
    "READBACK",
    "REALTIME_READBACK",
    "REALTIME_VOICES",
    "TONES",
    "Daemon",
    "Reply",
    "free_port",
    "heard",
    "until",
]

TONES = {"a": 200, "b": 400, "c": 1600, "d": 3200}


def heard(audio_file: bytes) -> list[tuple[str, str]]:
    """(voice, text) for each run of one voice in a readback recording."""
    names = {hz: name for name, hz in TONES.items()}
    return [(names.get(run.voice, "?"), run.text) for run in read(*soundfile.read(io.BytesIO(audio_file)))]
