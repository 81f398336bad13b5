"""How far each lower precision is from float32, one step from the same inputs: the first frame of each parity case.

    python -m tools.precision [--model FOLDER]

Later frames would also measure how the model amplifies a difference. The default is the small checkpoint in bfloat16.
It exits 1 if our mean is under that of upstream in bfloat16, or with w8a8 more than 6 dB under it.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tools import parity_cases, upstream
from tools.rig import Rig, torch_products

BASELINE = "upstream, bfloat16"
ALLOWANCE_DB = {"workerpool, w8a8": 6}  # It rounds the inputs of its products to 8 bits too.


def too_far(means: dict[str, float]) -> list[str]:
    """The limit follows upstream's own figure, because all of them depend on the checkpoint and the processor."""
    return [name for name, mean in means.items() if not mean >= means[BASELINE] - ALLOWANCE_DB.get(name, 0)]


def first_frames(model: Path, cases: list[dict], device: str, **settings: object) -> list[np.ndarray]:
    rig = Rig(model, parity_cases.VOICES, device=device, **settings)
    return [np.frombuffer(rig.say(**parity_cases.options(case), max_frames=1), "<i2") / 32768 for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", type=int, default=len(parity_cases.CASES), help="how many to run")
    args = parser.parse_args()
    cases, device = parity_cases.CASES[: args.cases], args.device
    with tempfile.TemporaryDirectory() as scratch:
        model = args.model.resolve() if args.model else parity_cases.rewritten(Path(scratch), parity_cases.in_bfloat16)
        exact = upstream.speak(str(model), cases, parity_cases.FOLDER, "float32", device, steps=1)
        served = first_frames(model, cases, device)
        with torch_products(torch.bfloat16) if device == "cpu" else contextlib.nullcontext():
            narrow = first_frames(model, cases, device, no_compile=device == "cpu")
        int8 = first_frames(model, cases, device, quantize="int8")
        comparisons = {
            BASELINE: (exact, upstream.speak(str(model), cases, parity_cases.FOLDER, "bfloat16", device, 1)),
            "workerpool, as it runs here": (exact, served),
            "workerpool, bfloat16 products": (exact, narrow),
            "workerpool, int8": (exact, int8),
        }
        if device == "cpu":
            comparisons["workerpool, w8a8"] = exact, first_frames(model, cases, device, quantize="w8a8")
    print(f"{'dB against upstream in float32':34}{'worst':>8}{'mean':>8}")
    means = {}
    for name, (wanted, got) in comparisons.items():
        scores = list(map(parity_cases.snr, wanted, got))
        means[name] = statistics.mean(scores)
        print(f"{name:34}{min(scores):8.1f}{means[name]:8.1f}")
    if missed := too_far(means):
        sys.exit(f"Too far from float32: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
