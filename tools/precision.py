"""How far each lower precision is from float32, one step from the same inputs: the first frame of each parity case.

    python -m tools.precision [--model FOLDER]

Later frames would also measure how the model amplifies a difference. The default is the small checkpoint in bfloat16.
"""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests import parity
from tests.engine.rig import Rig, torch_products
from tools import upstream


def first_frames(model: Path, cases: list[dict], device: str, **settings: object) -> list[np.ndarray]:
    rig = Rig(model, parity.VOICES, device=device, **settings)
    return [np.frombuffer(rig.say(**parity.options(case), max_frames=1), "<i2") / 32768 for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", type=int, default=len(parity.CASES), help="how many to run")
    args = parser.parse_args()
    cases, device = parity.CASES[: args.cases], args.device
    with tempfile.TemporaryDirectory() as scratch:
        model = args.model.resolve() if args.model else parity.rewritten(Path(scratch), parity.in_bfloat16)
        exact = upstream.speak(str(model), cases, parity.FOLDER, "float32", device, steps=1)
        served = first_frames(model, cases, device)
        with torch_products(torch.bfloat16) if device == "cpu" else contextlib.nullcontext():
            narrow = first_frames(model, cases, device, no_compile=device == "cpu")
        int8 = first_frames(model, cases, device, quantize="int8")
        comparisons = {
            "upstream, bfloat16": (exact, upstream.speak(str(model), cases, parity.FOLDER, "bfloat16", device, 1)),
            "workerpool, as it runs here": (exact, served),
            "workerpool, bfloat16 products": (exact, narrow),
            "workerpool, int8": (exact, int8),
        }
        if device == "cpu":
            comparisons["workerpool, w8a8"] = exact, first_frames(model, cases, device, quantize="w8a8")
    print(f"{'dB against upstream in float32':34}{'worst':>8}{'mean':>8}")
    for name, (wanted, got) in comparisons.items():
        scores = list(map(parity.snr, wanted, got))
        print(f"{name:34}{min(scores):8.1f}{statistics.mean(scores):8.1f}")


if __name__ == "__main__":
    main()
