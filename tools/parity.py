"""Compare /tts with live upstream in float32, on any checkpoint in Microsoft's layout.

    python -m tools.parity [--model microsoft/VibeVoice-1.5B --frames 8] [--device cuda]

It exits 1 if a case scores under 60 dB. On a large model rounding grows from frame to frame, so limit --frames.
"""

import argparse
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

from tests import parity
from tests.support import Daemon
from tools import upstream

PASS_DB = 60


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=str(parity.CHECKPOINT))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--frames", type=int, help="compare at most this many")
    parser.add_argument("--no_compile", action="store_true")
    args = parser.parse_args()
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    wanted = upstream.speak(model, parity.CASES, parity.FOLDER, "float32", args.device, args.frames)

    flags = "--voices", parity.VOICES, "--device", args.device, "--dtype", "float32", "--batch_per_worker", 8
    with Daemon(*flags, model=model, compiled=not args.no_compile) as daemon:

        def score(case: dict, audio: np.ndarray) -> float:
            limit = {"max_seconds": (len(audio) + 100) / 24_000} if args.frames else {}
            reply = daemon.tts(**parity.options(case), **limit)
            assert reply.status == 200, reply.body
            return parity.snr(audio.clip(-1, 1), soundfile.read(io.BytesIO(reply.body))[0])

        alone = list(map(score, parity.CASES, wanted))
        with ThreadPoolExecutor(len(wanted)) as threads:
            together = list(threads.map(score, parity.CASES, wanted))
    print(f"{'dB':20}{'alone':>8}{'batched':>8}")
    for case, *scores in zip(parity.CASES, alone, together, strict=True):
        print(f"{case['name']:20}" + "".join(f"{score:8.1f}" for score in scores))
    return int(not all(score >= PASS_DB for score in alone + together))


if __name__ == "__main__":
    sys.exit(main())
