"""Test signals, and real encoders and decoders to carry them."""

import io

import av
import numpy as np
import soundfile

from tools import readback

RATE = 24_000


def tone(seconds, hz=200, level=0.25, rate=RATE):
    return (level * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def spelled(text):
    """The frames that the readback checkpoint makes for `text`."""
    time = np.arange(readback.FRAME) / readback.PERIOD
    envelope = np.interp(time, np.arange(len(readback.ENVELOPE)) + 1, readback.ENVELOPE)
    chord = np.sin(2 * np.pi * np.outer(readback.HARMONICS, time))
    frames = []
    for byte in text.encode():
        bits = [byte >> place & 1 for place in range(8)]
        frames.append(0.025 * envelope * ([1, *bits, 1 - sum(bits) % 2, 0, 0, 0] @ chord))
    return np.concatenate(frames)


def pcm_of(samples):
    return np.round(samples * 32768).astype("<i2").tobytes()


def pitch_of(samples, rate=RATE):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def sound_file(samples, rate=RATE, subtype="PCM_16", format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def recording(samples, rate, container, codec, **options):
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=options) as output:
        stream = output.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([samples, samples]), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def decode(data, encoding):
    """Samples and their rate. The format is found from the content, unless it has no header."""
    if subtype := {"pcm": "PCM_16", "mulaw": "ULAW", "alaw": "ALAW"}.get(encoding.format):
        return soundfile.read(io.BytesIO(data), samplerate=encoding.rate, channels=1, format="RAW", subtype=subtype)
    with av.open(io.BytesIO(data), "r") as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return samples / (32768 if samples.dtype == np.int16 else 1), frames[0].sample_rate
