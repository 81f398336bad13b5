"""The time of each part of a frame, and its distance from this machine's measured limits.

python -m tools.profile_frame [--model random-realtime] [--rows 1 8 32] [--device cuda] [--operators]
"""

import argparse
import contextlib
import functools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from workerpool.engine.runtime.host import tune_environment

tune_environment(sharers=1)

# ruff: noqa: E402
import torch

from tests.engine.rig import Rig
from workerpool.engine.families.family import Family
from workerpool.engine.families.longform import Pieces
from workerpool.engine.runtime.trial import made_up
from workerpool.engine.sequence import Sequence
from workerpool.model import kernels
from workerpool.model.formats import KernelFormat, Linear
from workerpool.model.kernels.matrix import Panels

PROMPT, LONG_PROMPT = 170, 8000  # Positions of the standard request's prompt, and of a long script's.
PARTS = "language", "lower", "upper", "head", "decoder", "semantic"


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call: Callable[[], object]) -> float:
    began = clock()
    call()
    return clock() - began


def limits(device: torch.device, dtype: torch.dtype, quantize: str) -> tuple[float, float]:
    """The best bytes a second of a plain read, and the best FLOP a second of a large product, torch's or ours."""
    memory = torch.ones(2**28, device=device)
    x, weight = (torch.randn(rows, 1536, device=device).to(dtype) for rows in (768, 4096))
    products = [lambda: x @ weight.T]
    if ours := device.type == "cpu" and kernels.best():
        for panels in [Panels.BFLOAT16_FOR_AMX, Panels.INT16] + [Panels.ROTATED_INT8] * (quantize == "w8a8"):
            format = KernelFormat(ours, panels)
            products.append(functools.partial(format.linear(format.pack(weight), torch.zeros(4096), 1536), x.float()))
    quickest = min(seconds(product) for product in products for _ in range(8))
    return memory.nbytes / min(seconds(memory.sum) for _ in range(8)), 2 * len(x) * weight.numel() / quickest


@contextlib.contextmanager
def prefilled(family: Family, prompts: list[int]) -> Iterator[list[Sequence]]:
    """Sequences with text to say, whose positive branches hold so many made-up positions."""
    with made_up(family, len(prompts), 30, family.capabilities.steps) as sequences:
        for sequence, length in zip(sequences, prompts, strict=True):
            sequence.prefix_lengths = (length, *sequence.prefix_lengths[1:])
            sequence.lengths = list(sequence.prompt_lengths)
            assert family.cache.grow(sequence.blocks, sequence.lengths_after(64))
            family.cache.kv[:, :, sequence.blocks.owned] = 0.1
        yield sequences


def run(family: Family, sequences: list[Sequence], frames: int, at_once: int) -> None:
    for frame in range(1, frames + 1):
        family.frame(sequences)
        if frame % at_once == 0:
            family.audio(sequences)
            for sequence in sequences:
                sequence.pending.clear()


def work(family: Family, frames: int) -> tuple[float, float]:
    """Bytes of weights that a frame reads when it is decoded alone, and FLOP for each row, counted eagerly."""
    counts: Counter[str] = Counter()

    def count(module: torch.nn.Module, inputs: tuple[torch.Tensor], _: object) -> None:
        if isinstance(module, Linear):
            counts["flop"] += 2 * inputs[0].numel() * module.outputs
            counts["bytes"] += module.packed.nbytes

    with contextlib.ExitStack() as stack:
        if hasattr(family, "pieces"):  # CUDA graphs would skip the hook.
            plain = Pieces(family.language, family.model.head.step, family.codec)
            stack.enter_context(mock.patch.object(family, "pieces", plain))
        for module in family.model.modules():  # So would a compiled `forward`.
            stack.enter_context(mock.patch.dict(vars(module)))
            vars(module).pop("forward", None)
        stack.enter_context(torch.nn.modules.module.register_module_forward_hook(count))
        run(family, stack.enter_context(prefilled(family, [PROMPT])), frames, 1)
    return counts["bytes"] / frames, counts["flop"] / frames


def parts(family: Family, prompts: list[int], frames: int, at_once: int) -> dict[str, float]:
    """Seconds a frame. Under CUDA graphs the pieces are replayed, so only the whole is timed."""
    spent: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        for name in PARTS:
            if module := getattr(family.model, name, None):
                stack.enter_context(module.register_forward_pre_hook(lambda *_, n=name: spent.update({n: -clock()})))
                stack.enter_context(module.register_forward_hook(lambda *_, n=name: spent.update({n: clock()})))
        sequences = stack.enter_context(prefilled(family, prompts))
        spent["frame"] = seconds(lambda: run(family, sequences, frames, at_once))
    return {name: total / frames for name, total in spent.items()}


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
    family = Rig(args.model, Path(), device=args.device, **settings).family
    frames = family.most_pending(1)  # The Realtime model's work repeats after so many.
    bandwidth, speed = limits(family.cache.kv.device, family.cache.kv.dtype, args.quantize)
    size, flop = work(family, frames)
    print(f"A frame reads {size / 1e9:.2f} GB of weights, and takes {flop / 1e9:.1f} GFLOP a request.")
    print(f"This machine reads {bandwidth / 1e9:.0f} GB/s and multiplies at {speed / 1e9:.0f} GFLOP/s.")
    for count in args.rows:
        for at_once in sorted({1, family.most_pending(count)}):
            period = math.lcm(frames, at_once)
            runs = [parts(family, [PROMPT] * count, period, at_once) for _ in range(7 if count * period < 16 else 3)]
            median = {name: statistics.median(each[name] for each in runs) for name in runs[0]}
            limit = max(size / bandwidth, count * flop / speed)
            times = "  ".join(f"{name} {1000 * spent:.0f}" for name, spent in median.items())
            ratio = f"limit {1000 * limit:.0f}  ({median['frame'] / limit:.2f} times)"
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
