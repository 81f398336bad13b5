"""Make the bundled voice samples from the Piper voices that voices/voices.json names. Needs the `piper` extra."""

import argparse
from pathlib import Path

import numpy as np
import soundfile

from workerpool.audio import BUNDLED_FOLDER
from workerpool.engine.piper.engine import PEAK
from workerpool.engine.piper.voices import load_readers
from workerpool.engine.runtime.host import threads
from workerpool.units import SAMPLE_RATE

PAUSE = np.zeros(round(0.3 * SAMPLE_RATE), np.float32)
# Varied sounds and a question, so that the sample shows more than one intonation.
TEXT = (
    "Every morning a small boat crosses the lake to the village. "
    "Do you prefer to look at the mountains, or read a good book? "
    "I usually choose a quiet chair and enjoy the view."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=BUNDLED_FOLDER, help="folder to write to (default: voices/)")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    for name, reader in load_readers(threads(sharers=1)).items():
        samples = np.concatenate([part for sentence in reader.read(TEXT) for part in (PAUSE, sentence)])
        soundfile.write(out / f"{name}.wav", samples * PEAK / np.abs(samples).max(), SAMPLE_RATE, "PCM_16")
        print(f"{name}: {len(samples) / SAMPLE_RATE:.1f} s")


if __name__ == "__main__":
    main()
