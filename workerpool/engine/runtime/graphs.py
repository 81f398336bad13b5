"""CUDA graphs of a whole frame and of a prefill, captured for each bucket and compared with a direct run."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workerpool.engine.families.family import Family
from workerpool.engine.program import Capture, Program, Replay, Shape
from workerpool.engine.runtime import graph_check
from workerpool.engine.runtime.trial import Trial
from workerpool.errors import one_line
from workerpool.model import attention

log = logging.getLogger("workerpool")

# The plain attention reads as many positions as its tables hold, so it has graphs for these. Triton's needs only one.
POSITIONS = 512, 2048, 8192
# Past these, a prefill is bound by arithmetic and not by launches, and attention by spans is faster.
PREFILL_TOKENS, PREFILL_POSITIONS = (16, 32, 48, 64, 96, 128, 192, 256), 2048


def buckets(batch: int) -> tuple[int, ...]:
    """1, 2, 3, 4, 6, 8, 12, ...: a step is padded by at most a half."""
    sizes = {size for power in range(batch.bit_length()) for size in (2**power, 3 * 2**power)}
    return (*sorted(size for size in sizes if size < batch), batch)


def cuda_capture() -> Capture:
    pool = torch.cuda.graph_pool_handle()

    def capture(call: Callable[[], Tensor]) -> Replay:
        call()  # Libraries allocate and choose their kernels at the first call, which a capture does not allow.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            result = call()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return capture


def capture_all(family: Family[Any], trial: Trial, tolerance: float, capture: Capture) -> bool:
    """False if frames stay without graphs. The largest go first, so that the others fit in their memory."""

    def attempt(name: str, program: Program[Any], shapes: set[Shape]) -> bool:
        try:
            for shape in sorted(shapes, reverse=True):
                program.capture(shape, family.attention or attention.gathered, capture)
            for shape in shapes:  # After all are captured, since they share memory.
                graph_check.check(family, shape, tolerance)
        except Exception as error:
            log.warning("%s runs without CUDA graphs: %.300s", name, one_line(error))
            program.graphs.clear()
        return bool(program.graphs)

    if not attempt("The model", family.frame_program, _frame_shapes(family, trial)):
        return False
    if family.prefill_program:
        shapes = {
            Shape(0, tokens, width, 0) for tokens in PREFILL_TOKENS for width in _widths(family, PREFILL_POSITIONS)
        }
        attempt("Prefill", family.prefill_program, shapes)
    return True


def _frame_shapes(family: Family[Any], trial: Trial) -> set[Shape]:
    """If text goes in with frames, then for none of the rows, for a quarter of them, and for all."""
    return {
        Shape(rows, family.tokens_with_frame * with_text, width, trial.steps)
        for rows in buckets(trial.batch)
        for with_text in (0, -(-rows // 4), rows)
        for width in _widths(family, family.limits.context)
    }


def _widths(family: Family[Any], most: int) -> set[int]:
    most = min(most, family.limits.context)
    return {
        -(-min(positions, most) // family.cache.block_size) for positions in ([most] if family.attention else POSITIONS)
    }
