"""The time of each part of a frame, and its distance from this machine's measured limits.

python -m tools.profile_frame [--model random-realtime] [--rows 1 8 32] [--device cuda] [--operators]
"""

import argparse
import contextlib
import math
import statistics
from collections import Counter

from workerpool.engine.runtime.host import tune_environment

tune_environment(sharers=1)

# ruff: noqa: E402
import torch

from workerpool.engine.check import timing
from workerpool.engine.check.timing import PROMPT
from workerpool.engine.families.family import Family
from workerpool.engine.runtime.device import wait_for
from workerpool.engine.runtime.load import load_vibevoice
from workerpool.messages import Start
from workerpool.settings import Settings

LONG_PROMPT = 8000  # Positions of a long script's prompt.
PARTS = "language", "lower", "upper", "head", "decoder", "semantic"


def parts(family: Family, prompts: list[int], frames: int, at_once: int) -> dict[str, float]:
    """Seconds a frame. A CUDA graph is replayed whole, so then only the whole is timed."""
    spent: Counter[str] = Counter()

    def clock() -> float:
        return wait_for(family.cache.kv.device)

    with contextlib.ExitStack() as stack:
        for name in PARTS:
            if module := getattr(family.model, name, None):
                stack.enter_context(module.register_forward_pre_hook(lambda *_, n=name: spent.update({n: -clock()})))
                stack.enter_context(module.register_forward_hook(lambda *_, n=name: spent.update({n: clock()})))
        frame = timing.frame_seconds(family, prompts, family.capabilities.steps, frames, at_once)
    return {name: total / frames for name, total in spent.items()} | {"frame": frame}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--no_compile", action="store_true")
    parser.add_argument("--operators", action="store_true", help="also print torch's profile of each size, for a GPU")
    args = parser.parse_args()
    settings = {"batch_per_worker": max(8, *args.rows), "quantize": args.quantize, "no_compile": args.no_compile}
    start = Start(Settings.checked(model=args.model, **settings), "direct", args.device, sharers=1)
    family = load_vibevoice(start, lambda *_: None).family
    frames, limit = timing.period(family), timing.Limit.measure(family, family.capabilities.steps)
    size, flop, bandwidth, speed = limit
    print(f"A frame reads {size / 1e9:.2f} GB of weights, and takes {flop / 1e9:.1f} GFLOP a request.")
    print(f"This machine reads {bandwidth / 1e9:.0f} GB/s and multiplies at {speed / 1e9:.0f} GFLOP/s.")
    for count in args.rows:
        for at_once in sorted({1, family.most_pending(count)}):
            period = math.lcm(frames, at_once)
            runs = [parts(family, [PROMPT] * count, period, at_once) for _ in range(7 if count * period < 16 else 3)]
            median = {name: statistics.median(each[name] for each in runs) for name in runs[0]}
            least = limit.seconds(count)
            times = "  ".join(f"{name} {1000 * spent:.0f}" for name, spent in median.items())
            ratio = f"limit {1000 * least:.0f}  ({median['frame'] / least:.2f} times)"
            print(f"{count:3} rows, ms: {times}  {ratio if at_once == 1 else f'decoding {at_once} frames at once'}")
        if args.operators:
            with torch.profiler.profile() as profile:
                parts(family, [PROMPT] * count, frames, 1)
            print(profile.key_averages().table("self_cpu_time_total", row_limit=16, max_name_column_width=50))
    short, long = [PROMPT] * 8, [LONG_PROMPT] + [PROMPT] * 7
    ratios = [parts(family, long, 2, 1)["frame"] / parts(family, short, 2, 1)["frame"] for _ in range(3)]
    print(f"One of 8 rows at {LONG_PROMPT} positions slows a frame {statistics.median(ratios):.2f} times.")


if __name__ == "__main__":
    main()
