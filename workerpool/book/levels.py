"""Where a take's speech lies, and how loud it is."""

import numpy as np
from numpy.typing import NDArray

from workerpool.units import SAMPLE_BYTES, SAMPLE_RATE

_BLOCK = SAMPLE_RATE // 20  # Power is measured over this many samples.
_MARGIN_BLOCKS = 2  # Left at each end, for soft consonants.
_NO_SOUND_DB = -60  # Of full scale.
_SILENCE_DB = -45  # Of the loudest block.
_PAUSE_DB = -15  # Of the mean.


def trimmed(pcm: bytes) -> bytes:
    """Without the silence at its ends, so that a pause has the length that the book gives it. Empty if it is silent."""
    powers = _powers(pcm)
    if powers.max(initial=0) < _ratio(_NO_SOUND_DB):
        return b""
    first, last = np.flatnonzero(powers > powers.max() * _ratio(_SILENCE_DB))[[0, -1]]
    size = _BLOCK * SAMPLE_BYTES
    return pcm[max(0, first - _MARGIN_BLOCKS) * size : (last + 1 + _MARGIN_BLOCKS) * size]


def speech_db(pcm: bytes) -> float:
    """The RMS level of audio that is not silent. Its pauses do not count."""
    powers = _powers(pcm)
    return decibels(powers[powers > powers.mean() * _ratio(_PAUSE_DB)].mean())


def decibels(power: float) -> float:
    return float(10 * np.log10(power))


def samples_of(pcm: bytes) -> NDArray[np.float32]:
    return np.frombuffer(pcm, "<i2").astype(np.float32) / np.float32(32768)


def _powers(pcm: bytes) -> NDArray[np.float32]:
    samples = samples_of(pcm)
    powers: NDArray[np.float32] = np.pad(samples, (0, -len(samples) % _BLOCK)).reshape(-1, _BLOCK).var(axis=1)
    return powers


def _ratio(db: float) -> float:
    return 10 ** (db / 10)
