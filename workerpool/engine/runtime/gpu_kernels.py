"""Chooses the Triton kernels. One is used only if, on this card, it agrees with the plain path and is faster.

The comparison also runs each kernel in every form that serving needs, so that none is compiled later.
"""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workerpool.engine.families.family import Family
from workerpool.engine.runtime.compilation import check_close
from workerpool.engine.runtime.device import mean_seconds
from workerpool.engine.runtime.made_up import live
from workerpool.engine.runtime.trial import Trial
from workerpool.engine.sequence import NEGATIVE, POSITIVE
from workerpool.errors import one_line
from workerpool.model import attention, codec, formats, inductor
from workerpool.model.realtime import Realtime

log = logging.getLogger("workerpool")

LENGTHS = (1500, 1, 255, 256, 38, 700)  # Of the live sequences: long, short, and on both sides of a block's end.
ROW_LIMITS = (2, 8, 16, 64, 256)  # The product is used up to the last of these at which it is still faster.
FLOAT32_TOLERANCE = 1e-3
REPLAYS, TIMINGS = 4, 3

Arguments = tuple[Any, ...]


class Slower(Exception):
    """A kernel is right, but gains nothing here."""


def choose(family: Family[Any], trial: Trial, tolerance: float, *, brief: bool = False) -> list[str]:
    """The names of the kernels that are now in use. Call it before compiling or capturing."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(inductor.folder() / "triton"))
    # Only the product repays a brief job for compiling it: without it, every product first widens its weights.
    candidates = {} if brief else {"attention": _use_attention, "codec": _use_codec}
    if _narrow_linears(family):
        candidates["product"] = _use_product
    chosen = []
    for name, use in candidates.items():
        try:
            use(family, trial, tolerance)
        except Slower as error:
            log.info("The Triton %s kernel is left out: %s", name, error)
        except Exception as error:  # Also a missing Triton, or the C compiler that it needs.
            log.warning("The Triton %s kernel is left out: %.300s", name, one_line(error))
        else:
            chosen.append(name)
    return chosen


def _use_attention(family: Family[Any], trial: Trial, tolerance: float) -> None:
    from workerpool.model.gpu.attention import paged

    kv, config = family.cache.kv, family.model.config.language
    with live(family, list(LENGTHS[: trial.batch]), trial.steps) as sequences:
        spans = [each.span(branch) for each in sequences for branch in (POSITIVE, NEGATIVE)]
        positions, tables, *_ = attention.for_spans(spans, kv)
        queries = _noise(family, len(spans), config.heads, config.head_size).to(kv.dtype)
        calls = [(queries, kv[0], positions, tables), (queries[:1], kv[-1], positions[:1], tables[:1])]
        for call in calls:  # Row by row, since a long row's result is small beside a short one's.
            check_close("Triton attention", paged(*call).unbind(), attention.gathered(*call).unbind(), tolerance)
        _check_faster(paged, attention.gathered, calls)
    family.attention = paged


def _use_codec(family: Family[Any], trial: Trial, tolerance: float) -> None:
    from workerpool.model.gpu.codec import mix

    seen = _block_inputs(family, trial)
    calls: list[Arguments]
    calls = [(*inputs, block.norm.gain, block.taps, block.bias, block.norm.eps) for block, inputs in seen.items()]
    for call in calls:  # It is all in float32, whatever the products are in.
        check_close("The Triton codec", mix(*call), codec.mix(*call), min(tolerance, FLOAT32_TOLERANCE))
    _check_faster(mix, codec.mix, calls)
    for block in seen:
        block.mix = mix


def _use_product(family: Family[Any], trial: Trial, tolerance: float) -> None:
    from workerpool.model.gpu.product import multiply

    def plain(x: Tensor, weight: Tensor, stored: torch.dtype, scale: Tensor, bias: Tensor) -> Tensor:
        return formats.multiply(x, weight.view(stored), scale, bias)

    linears, kernel = _narrow_linears(family), None
    kinds = {(each.format, each.outputs, each.inputs): each for each in linears}.values()
    for rows in ROW_LIMITS:
        fast = functools.partial(multiply, most_rows=rows)
        inputs = [_noise(family, rows, each.inputs).to(each.computed) for each in kinds]
        calls: list[Arguments]
        calls = [(x, k.weight_bytes, k.stored, k.scale, k.bias) for x, k in zip(inputs, kinds, strict=True)]
        for x, *rest in calls:  # One row short of a whole tile.
            check_close("The Triton product", fast(x[1:], *rest), plain(x[1:], *rest), tolerance)
        try:
            _check_faster(fast, plain, calls)
        except Slower:
            if kernel is None:
                raise
            log.info("The Triton product kernel takes up to %d rows", kernel.keywords["most_rows"])
            break
        kernel = fast
    for linear in linears:
        linear.kernel = kernel


def _narrow_linears(family: Family[Any]) -> list[formats.TorchLinear]:
    linears = (module for module in family.model.modules() if isinstance(module, formats.TorchLinear))
    return [linear for linear in linears if linear.stored.itemsize < linear.computed.itemsize]


def _block_inputs(family: Family[Any], trial: Trial) -> dict[codec.Block, Arguments]:
    """What each block of a frame is given, when live slots decode."""
    model, seen = family.model, dict[codec.Block, Arguments]()
    with live(family, [1] * min(trial.batch, len(LENGTHS)), trial.steps) as sequences:
        state = family.slots.codec_state[[sequence.slot for sequence in sequences]]
    frames = (2,) if isinstance(model, Realtime) else ()
    blocks = (module for module in model.modules() if isinstance(module, codec.Block))
    hooks = [block.register_forward_pre_hook(seen.__setitem__) for block in blocks]
    try:
        model.decode(_noise(family, len(state), *frames, model.config.acoustic.latent), state)
    finally:
        for hook in hooks:
            hook.remove()
    return seen


def _noise(family: Family[Any], *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(family.cache.kv.device)


def _check_faster(fast: Callable[..., object], plain: Callable[..., object], calls: list[Arguments]) -> None:
    ours, theirs = seconds(fast, calls), seconds(plain, calls)
    if ours >= theirs:
        raise Slower(f"it takes {ours * 1e3:.3f} ms here, and the plain path {theirs * 1e3:.3f} ms")


def seconds(function: Callable[..., object], calls: list[Arguments]) -> float:
    """For all the calls. On CUDA they are replayed from a graph, as in a frame, so Python's time does not count."""

    def run() -> None:
        for arguments in calls:
            function(*arguments)

    device = calls[0][0].device
    if device.type != "cuda":
        return mean_seconds(run, device)
    run()  # Whatever compiles or loads on first use must do so outside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        run()
    return min(mean_seconds(graph.replay, device, REPLAYS) for _ in range(TIMINGS))
