"""CUDA graphs of a whole frame and of a prefill, captured for each bucket and compared with a direct run."""

import itertools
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
WIDE_POSITIONS = 2**16  # Over all rows, in a graph for the longer ones. A batch runs its long rows apart.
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


def capture_all(
    family: Family[Any],
    trial: Trial,
    tolerance: float,
    capture: Capture,
    on_progress: Callable[[float], None] = lambda _: None,
) -> bool:
    """False if frames stay without graphs. A graph that fails is left out, and a larger one then takes its steps."""
    # The largest go first, so that the others fit in their memory.
    wanted: list[tuple[Program[Any], Shape]]
    wanted = [(family.frame_program, shape) for shape in sorted(_frame_shapes(family, trial), reverse=True)]
    if prefill := family.prefill_program:
        widths = _widths(family, PREFILL_POSITIONS)
        wanted += [(prefill, Shape(0, tokens, width, 0)) for tokens in PREFILL_TOKENS[::-1] for width in widths]
    failures = []
    # They share memory, so none is checked before all are captured.
    for done, (is_captured, (program, shape)) in enumerate(itertools.product((False, True), wanted)):
        on_progress(done / (2 * len(wanted)))
        try:
            if not is_captured:
                program.capture(shape, family.attention or attention.gathered, capture)
            elif shape in program.graphs:
                graph_check.check(family, shape, tolerance)
        except Exception as error:
            failures.append(one_line(error))
            program.graphs.pop(shape, None)
    if failures:
        log.warning("%d of %d CUDA graphs are left out: %.300s", len(failures), len(wanted), failures[0])
    return bool(family.frame_program.graphs)


def _frame_shapes(family: Family[Any], trial: Trial) -> set[Shape]:
    """If text goes in with frames, then for none of the rows, for a quarter of them, and for all."""
    narrowest, *others = _widths(family, family.limits.context)
    sizes = [(rows, narrowest) for rows in buckets(trial.batch)]
    for rows, width in itertools.product(buckets(trial.batch), others):
        sizes += [(rows, width)] * (rows * width * family.cache.block_size <= WIDE_POSITIONS)
    return {
        Shape(rows, family.tokens_with_frame * with_text, width, trial.steps)
        for rows, width in sizes
        for with_text in (0, -(-rows // 4) if width == narrowest else rows, rows)
    }


def _widths(family: Family[Any], most: int) -> list[int]:
    most = min(most, family.limits.context)
    lengths = [most] if family.attention else POSITIONS
    return sorted({-(-min(positions, most) // family.cache.block_size) for positions in lengths})
