"""Any audio file to the samples that the model takes as a voice."""

import contextlib
import io
import logging
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workerpool.errors import InvalidRequest, SetupError, TooLarge
from workerpool.units import SAMPLE_BYTES, SAMPLE_RATE

log = logging.getLogger(__name__)

Samples = NDArray[np.float32]

MAX_SAMPLE_BYTES = 25 * 2**20
_READ_SECONDS = 300  # Of a longer recording, the rest is never decoded.
_DECODE_TIMEOUT = 20
_PARAM = "audio_sample"

_STEP = SAMPLE_RATE // 100  # Loudness is judged every 10 ms; the lengths below count these steps.
_LONGEST = 3000
_LONG_SILENCE = 50
_MARGIN = 10  # Left beside a cut, for soft consonants.
_PAUSE = 15

_NO_SOUND = 1e-4  # Of full scale: a little over the dither in 16-bit audio.
_SILENCE = 0.01  # Of the peak.
_PAUSE_LEVEL = 0.03  # Of the peak: a pause may hold a breath or an echo.


def load_sample(data: bytes) -> Samples:
    """Mono at 24 kHz, without long silence at the ends, and from 1 to 30 seconds long."""
    if len(data) > MAX_SAMPLE_BYTES:
        raise TooLarge("The sample is over 25 MiB; cut it to about 30 seconds.", param=_PARAM)
    samples = _decode(data)
    if not np.isfinite(samples).all():
        raise InvalidRequest("The sample holds values that are not numbers; export it again.", param=_PARAM)
    if len(samples) >= SAMPLE_RATE:
        # Floating-point files come at any scale.
        samples = _cut(_trim(samples / max(1, np.abs(samples).max())))
    if len(samples) < SAMPLE_RATE:
        raise InvalidRequest("The sample has under a second of sound; record about 10 seconds.", param=_PARAM)
    return samples.copy()


def needs_decoder(data: bytes) -> bool:
    """Whether loading it starts a process, which takes far longer than the rest."""
    return not _plain_pcm(data)


def _plain_pcm(data: bytes) -> bytes:
    """The samples of a WAV that is already what the model takes, as the bundled ones are: not worth a process."""
    head = io.BytesIO(data[:4096])
    with contextlib.suppress(wave.Error, EOFError, RuntimeError), wave.open(head) as wav:
        if wav.getparams()[:3] == (1, SAMPLE_BYTES, SAMPLE_RATE):
            return data[head.tell() :][: min(wav.getnframes(), _READ_SECONDS * SAMPLE_RATE) * SAMPLE_BYTES]
    return b""


def _decode(data: bytes) -> Samples:
    if pcm := _plain_pcm(data):
        return np.frombuffer(pcm, np.int16, len(pcm) // SAMPLE_BYTES).astype(np.float32) / np.float32(32768)
    command = [sys.executable, "-P", str(Path(__file__).with_name("decoder.py")), str(SAMPLE_RATE), str(_READ_SECONDS)]
    try:
        decoded = subprocess.run(command, input=data, capture_output=True, timeout=_DECODE_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise InvalidRequest("The sample takes too long to decode; send a shorter one, as WAV.", param=_PARAM) from None
    except OSError as error:  # Callers would take it for a fault of the sample's file.
        raise SetupError(
            f"Python cannot be started to decode the sample: {error.strerror}. Restart the server."
        ) from None
    if decoded.returncode or not decoded.stdout:
        log.debug("The decoder ended with status %d: %r", decoded.returncode, decoded.stderr[-1000:])
        raise InvalidRequest("The sample is not readable audio; use WAV, FLAC, mp3, ogg, m4a or webm.", param=_PARAM)
    return _fuller_mix(np.frombuffer(decoded.stdout, np.float32).reshape(-1, 2))


def _fuller_mix(mixes: Samples) -> Samples:
    """The channels' mean, unless they cancel out, as they do when one is wired the wrong way round."""
    mean, inverted = mixes.T
    with np.errstate(invalid="ignore"):  # Values that are not numbers are refused later.
        cancels = inverted.var(dtype=np.float64) > 2 * mean.var(dtype=np.float64)
    return np.ascontiguousarray(inverted if cancels else mean)


def _levels(samples: Samples) -> Samples:
    """The amplitude in each step, blind to a constant offset."""
    steps = np.pad(samples, (0, -len(samples) % _STEP), "edge").reshape(-1, _STEP)
    levels: Samples = np.ptp(steps, axis=1) / 2
    return levels


def _trim(samples: Samples) -> Samples:
    levels = _levels(samples)
    if levels.max() < _NO_SOUND:
        raise InvalidRequest("The sample is silent; check the microphone and record it again.", param=_PARAM)
    first, last = np.flatnonzero(levels > _SILENCE * levels.max())[[0, -1]]
    start = first - _MARGIN if first > _LONG_SILENCE else 0
    end = last + 1 + _MARGIN if len(levels) - (last + 1) > _LONG_SILENCE else len(levels)
    return samples[start * _STEP : end * _STEP]


def _cut(samples: Samples) -> Samples:
    """At most 30 seconds, ending in the last pause of their second half if there is one."""
    if len(samples) <= _LONGEST * _STEP:
        return samples
    levels = _levels(samples[: _LONGEST * _STEP])
    quiet = np.lib.stride_tricks.sliding_window_view(levels <= _PAUSE_LEVEL * levels.max(), _PAUSE).min(axis=1)
    pauses = np.flatnonzero(quiet[1:] & ~quiet[:-1]) + 1  # Where each begins.
    end = pauses[-1] + _MARGIN if len(pauses) and pauses[-1] >= _LONGEST // 2 else _LONGEST
    return _trim(samples[: end * _STEP])
