"""Compare /tts with live upstream in float32, on any checkpoint in Microsoft's layout.

    python -m tools.parity [--model microsoft/VibeVoice-1.5B --frames 8] [--device cuda]
    python -m tools.parity --upstream CHECKOUT [--model microsoft/VibeVoice-Realtime-0.5B --voice FILE.pt --frames 8]

The second form is for a Realtime checkpoint. The cases' own voices fit only the small one, so give any other a voice.
It exits 1 if a case scores under 60 dB. On a large model rounding grows from frame to frame, so limit --frames.
"""

import argparse
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

from tools import parity_cases, upstream
from tools.daemon import Daemon

PASS_DB = 60


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="default: the tests' small checkpoint")
    parser.add_argument("--upstream", type=upstream.checkout, help=upstream.CHECKOUT_HELP)
    parser.add_argument("--voice", type=Path, help="a Realtime voice for every case")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--frames", type=int, help="compare at most this many")
    parser.add_argument("--no_compile", action="store_true")
    args = parser.parse_args()
    if args.upstream:
        checkpoint, cases, voices = (
            parity_cases.REALTIME_CHECKPOINT,
            parity_cases.REALTIME_CASES,
            parity_cases.REALTIME_VOICES,
        )
    else:
        checkpoint, cases, voices = parity_cases.CHECKPOINT, parity_cases.CASES, parity_cases.VOICES
    if args.voice:
        if not args.upstream:
            parser.error("--voice is for a Realtime checkpoint; add --upstream")
        cases, voices = (
            [case | {"voices": [str(args.voice.absolute())]} for case in cases],
            args.voice.absolute().parent,
        )
    model = args.model or str(checkpoint)
    model = str(Path(model).resolve()) if Path(model).is_dir() else model
    wanted = upstream.speak(model, cases, voices.parent, "float32", args.device, args.frames, args.upstream)

    flags = "--voices", voices, "--device", args.device, "--dtype", "float32", "--batch_per_worker", 8
    with Daemon(*flags, model=model, compiled=not args.no_compile) as daemon:

        def score(case: dict, audio: np.ndarray) -> float:
            limit = {"max_seconds": (len(audio) + 100) / 24_000} if args.frames else {}
            reply = daemon.tts(**parity_cases.options(case), **limit)
            assert reply.status == 200, reply.body
            return parity_cases.snr(audio.clip(-1, 1), soundfile.read(io.BytesIO(reply.body))[0])

        alone = list(map(score, cases, wanted))
        with ThreadPoolExecutor(len(wanted)) as threads:
            together = list(threads.map(score, cases, wanted))
    print(f"{'dB':20}{'alone':>8}{'batched':>8}")
    for case, *scores in zip(cases, alone, together, strict=True):
        print(f"{case['name']:20}" + "".join(f"{score:8.1f}" for score in scores))
    return int(not all(score >= PASS_DB for score in alone + together))


if __name__ == "__main__":
    sys.exit(main())
