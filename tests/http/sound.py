"""Any reply's audio, read back."""

import io

import av
import numpy as np

from tests.support import TONES
from tools.readback import read, text_of


def decoded(data: bytes, format: str) -> tuple[np.ndarray, int]:
    if format == "pcm":
        return np.frombuffer(data, np.int16), 24000
    raw = {"format": format, "options": {"sample_rate": "8000"}} if format in ("mulaw", "alaw") else {}
    with av.open(io.BytesIO(data), **raw) as container:
        frames = list(container.decode(audio=0))
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


def said(data: bytes, format: str = "wav") -> str:
    return text_of(*decoded(data, format))


def runs(pcm: bytes) -> list[tuple[str, str]]:
    names = {hz: name for name, hz in TONES.items()}
    return [(names.get(run.voice, "?"), run.text) for run in read(*decoded(pcm, "pcm"))]
