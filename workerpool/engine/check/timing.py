"""The time of a frame, and the least that this device could take for the frame's reading or its arithmetic."""

import contextlib
import functools
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from workerpool.engine.families.family import Family
from workerpool.engine.runtime.device import mean_seconds
from workerpool.engine.runtime.made_up import live, make_audio
from workerpool.findings import Frame
from workerpool.model.formats import KernelFormat, Linear, TorchFormat
from workerpool.model.kernels.matrix import Panels

PROMPT = 170  # Positions of the standard request's prompt.
ROWS = (1, 8, 32, 128, 256)
TEXT_PERIOD = 6  # A model that takes text with its frames repeats its work after so many.


class Limit(NamedTuple):
    frame_bytes: float  # Of weights, that a frame reads when it is decoded alone.
    row_flop: float
    bytes_a_second: float
    flop_a_second: float

    @classmethod
    def measure(cls, family: Family[Any], steps: int) -> "Limit":
        return cls(*_work(family, steps), _bandwidth(family.cache.kv.device), _speed(family))

    def seconds(self, rows: int) -> float:
        return max(self.frame_bytes / self.bytes_a_second, rows * self.row_flop / self.flop_a_second)


def time_frames(family: Family[Any], batch: int, steps: int) -> Iterator[Frame]:
    limit = Limit.measure(family, steps)
    for rows in (*(rows for rows in ROWS if rows < batch), batch):
        times: list[float] = []
        while len(times) < 3 or (len(times) < 15 and sum(times) * period(family) < 1):
            times.append(frame_seconds(family, [PROMPT] * rows, steps, period(family)))
        yield Frame(rows, 1000 * statistics.median(times), 1000 * limit.seconds(rows))


def period(family: Family[Any]) -> int:
    return TEXT_PERIOD if family.tokens_with_frame else 1


def frame_seconds(family: Family[Any], lengths: list[int], steps: int, frames: int, at_once: int = 1) -> float:
    """The mean over so many frames, of which `at_once` are gathered before they become audio."""
    with live(family, lengths, steps) as sequences:
        calls = frames // at_once
        each = mean_seconds(lambda: make_audio(family, sequences, at_once), family.cache.kv.device, calls)
        return calls * each / frames


def _work(family: Family[Any], steps: int) -> tuple[float, float]:
    counts: Counter[str] = Counter()

    def count(module: nn.Module, inputs: tuple[Tensor], _: object) -> None:
        if isinstance(module, Linear):
            counts.update(flop=2 * inputs[0].numel() * module.outputs, bytes=module.packed.nbytes)

    with contextlib.ExitStack() as stack:  # A graph or a faster `forward` would skip the hook.
        stack.enter_context(mock.patch.object(family.frame_program, "graphs", {}))
        for module in family.model.modules():
            if "forward" in vars(module):
                stack.enter_context(mock.patch.object(module, "forward", type(module).forward.__get__(module)))
        stack.enter_context(nn.modules.module.register_module_forward_hook(count))
        frame_seconds(family, [PROMPT], steps, period(family))
    return counts["bytes"] / period(family), counts["flop"] / period(family)


def _bandwidth(device: torch.device) -> float:
    """Of a plain read, of far more than the device's caches hold."""
    memory = torch.ones(2**28 if device.type == "cpu" else 2**26, device=device)
    return memory.nbytes / _quickest(memory.sum, device)


def _speed(family: Family[Any]) -> float:
    """Of a large product, torch's or ours."""
    device, formats = family.cache.kv.device, {m.format for m in family.model.modules() if isinstance(m, Linear)}
    dtype = next((format.computed for format in formats if isinstance(format, TorchFormat)), torch.float32)
    sizes = 768 if device.type == "cpu" else 8192, 4096
    x, weight = (torch.randn(rows, 1536, device=device).to(dtype) for rows in sizes)
    products: list[Callable[[], object]] = [lambda: x @ weight.T]
    if ours := [format for format in formats if isinstance(format, KernelFormat)]:
        for panels in {Panels.BFLOAT16_FOR_AMX, Panels.INT16, *(format.panels for format in ours)}:
            format = KernelFormat(ours[0].kernels, panels)
            products.append(functools.partial(format.linear(format.pack(weight), torch.zeros(4096), 1536), x))
    return 2 * len(x) * weight.numel() / min(_quickest(product, device) for product in products)


def _quickest(call: Callable[[], object], device: torch.device) -> float:
    """A GPU is given several at once, since starting one takes about as long as running it."""
    repeats, times = 1 if device.type == "cpu" else 16, list[float]()
    while len(times) < 8 and sum(times) < 2:  # A type that the device only emulates takes seconds.
        times.append(mean_seconds(call, device, repeats))
    return min(times)
