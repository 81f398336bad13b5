"""The time of each part of a frame, and its distance from this machine's measured limits.

python -m tools.profile_frame [--model random] [--rows 1 8 32] [--device cuda] [--operators]
"""

import argparse
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from workerpool.engine.host import tune_environment

tune_environment(sharers=1)

# ruff: noqa: E402
import torch

from tests.engine.rig import Rig
from workerpool.engine.compilation import Region
from workerpool.engine.step import Row, Step
from workerpool.model import kernels, panels
from workerpool.model.attention import Span
from workerpool.model.layers import FeedForward
from workerpool.model.linear import Linear, OneDnnLinear, PanelLinear

PROMPT, LONG_PROMPT = 170, 8000  # Positions before the middle frame of the standard request; and of a long script.


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call: Callable[[], object]) -> float:
    began = clock()
    call()
    return clock() - began


def limits(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The best bytes a second of a plain read, and the best FLOP a second of a large product, torch's or ours."""
    memory = torch.ones(2**28, device=device)
    x, weight = (torch.randn(rows, 1536, device=device).to(dtype) for rows in (768, 4096))
    products = [lambda: x @ weight.T]
    if device.type == "cpu" and kernels.available():
        for stored in torch.bfloat16, torch.int16:
            product = PanelLinear(panels.pack(weight.to(stored)), None, torch.zeros(4096))
            products.append(functools.partial(product, x.float()))
    quickest = min(seconds(product) for product in products for _ in range(8))
    return memory.nbytes / min(seconds(memory.sum) for _ in range(8)), 2 * len(x) * weight.numel() / quickest


def work(step: Step) -> tuple[int, int]:
    """Bytes of weights that a frame reads, and FLOP for each row, counted on an eager frame."""
    counts: Counter[str] = Counter()

    def count(module: torch.nn.Module, inputs: tuple[torch.Tensor], _: object) -> None:
        fused = isinstance(module, FeedForward) and isinstance(module.up, PanelLinear)
        for linear in module.children() if fused else [module]:
            if isinstance(linear, Linear | PanelLinear | OneDnnLinear):
                weight = linear.weight if isinstance(linear, Linear) else linear.packed
                used = linear.outputs / linear.affine.shape[1] if isinstance(linear, PanelLinear) else 1  # Not padding.
                counts["flop"] += 2 * inputs[0].shape[:-1].numel() * weight.numel() * used
                counts["bytes"] += weight.nbytes

    with (
        mock.patch.object(Region, "__call__", lambda region, *tensors: region.eager(*tensors)),
        mock.patch.object(step, "captured", None),
        torch.nn.modules.module.register_module_forward_hook(count),
    ):
        step.run(rows(step, [PROMPT]))
    return counts["bytes"], counts["flop"]


def rows(step: Step, prompts: list[int]) -> list[Row]:
    made, start = [], 0
    for slot, length in enumerate(prompts):
        step.begin(slot)
        step.kv[:, :, start : start + length + 22] = 0.1
        made.append(Row(slot, Span(start, length), Span(start + length + 1, 20), 1.3, 10, torch.randn(64)))
        start += length + 22
    return made


def parts(step: Step, batch: list[Row]) -> dict[str, float]:
    """One frame. Under CUDA graphs the pieces are replayed, so only the whole is timed."""
    model, spent = step.model, {}
    modules = {"language": model.language, "head": model.head, "decoder": model.decoder, "semantic": model.semantic}
    hooks = []
    for name, module in modules.items() if not step.captured else ():
        hooks.append(module.register_forward_pre_hook(lambda *_, name=name: spent.update({name: -clock()})))
        hooks.append(module.register_forward_hook(lambda *_, name=name: spent.update({name: spent[name] + clock()})))
    whole = seconds(lambda: step.run(batch))
    for hook in hooks:
        hook.remove()
    return spent | {"frame": whole}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--no_compile", action="store_true")
    parser.add_argument("--operators", action="store_true", help="also print torch's profile of each size")
    args = parser.parse_args()
    settings = {"batch_per_worker": max(8, *args.rows), "quantize": args.quantize, "no_compile": args.no_compile}
    step = Rig(args.model, Path(), device=args.device, **settings).engine.stepper
    bandwidth, speed = limits(step.model.device, step.model.language.dtype)
    size, flop = work(step)
    print(f"A frame reads {size / 1e9:.2f} GB of weights, and takes {flop / 1e9:.1f} GFLOP a request.")
    print(f"This machine reads {bandwidth / 1e9:.0f} GB/s and multiplies at {speed / 1e9:.0f} GFLOP/s.")
    for count in args.rows:
        batch = rows(step, [PROMPT] * count)
        frames = [parts(step, batch) for _ in range(7 if count < 16 else 3)]
        median = {name: statistics.median(frame[name] for frame in frames) for name in frames[0]}
        limit = max(size / bandwidth, count * flop / speed)
        times = "  ".join(f"{name} {1000 * spent:.0f}" for name, spent in median.items())
        print(f"{count:3} rows, ms: {times}  limit {1000 * limit:.0f}  ({median['frame'] / limit:.2f} times)")
        if args.operators:
            with torch.profiler.profile() as profile:
                step.run(batch)
            print(profile.key_averages().table("self_cpu_time_total", row_limit=16, max_name_column_width=50))
    short, long = [PROMPT] * 8, [LONG_PROMPT] + [PROMPT] * 7
    ratios = [parts(step, rows(step, long))["frame"] / parts(step, rows(step, short))["frame"] for _ in range(5)]
    print(f"One of 8 rows at {LONG_PROMPT} positions slows a frame {statistics.median(ratios):.2f} times.")


if __name__ == "__main__":
    main()
