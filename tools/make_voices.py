"""Make the bundled voice samples from the Piper voices that voices/voices.json names. Needs the `piper` extra."""

import argparse
import json
from pathlib import Path

import av
import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

VOICES = Path(__file__).parents[1] / "voices"
REPOSITORY = "rhasspy/piper-voices"
RATE = 24_000
PEAK = 0.7
PAUSE_SECONDS = 0.3
# Varied sounds and a question, so that the sample shows more than one intonation.
TEXT = (
    "Every morning a small boat crosses the lake to the village. "
    "Do you prefer to look at the mountains, or read a good book? "
    "I usually choose a quiet chair and enjoy the view."
)


def speak(model: str, shift: float) -> np.ndarray:
    """Playing speech at `shift` times its rate moves pitch and formants together; `length_scale` restores the pace."""
    voice = PiperVoice.load(hf_hub_download(REPOSITORY, model), hf_hub_download(REPOSITORY, f"{model}.json"))
    config = SynthesisConfig(length_scale=voice.config.length_scale * shift, normalize_audio=False)
    rate = round(voice.config.sample_rate * shift)
    pause = np.zeros(round(PAUSE_SECONDS * rate), np.float32)
    parts = [part for sentence in voice.synthesize(TEXT, config) for part in (pause, sentence.audio_float_array)]
    frame = av.AudioFrame.from_ndarray(np.concatenate(parts)[None], format="flt", layout="mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler(rate=RATE)
    samples = np.concatenate([out.to_ndarray()[0] for out in resampler.resample(frame) + resampler.resample(None)])
    return samples * PEAK / np.abs(samples).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=VOICES, help="folder to write to (default: voices/)")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    for name, recipe in json.loads((VOICES / "voices.json").read_text()).items():
        samples = speak(recipe["piper"], recipe["shift"])
        soundfile.write(out / f"{name}.wav", samples, RATE, "PCM_16")
        print(f"{name}: {len(samples) / RATE:.1f} s")


if __name__ == "__main__":
    main()
