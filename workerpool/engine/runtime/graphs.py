"""CUDA graphs: each piece of the 1.5B's frame is captured for each bucket, and checked against a direct run."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from workerpool.engine.families.family import Piece
from workerpool.engine.families.longform import LongFormFamily, Pieces
from workerpool.engine.runtime.compilation import check_close
from workerpool.engine.runtime.trial import Trial
from workerpool.errors import one_line
from workerpool.model import attention

log = logging.getLogger("workerpool")

# Records a call, and gives back a function that repeats it on the same addresses and returns the same tensors.
Capture = Callable[[Callable[[], tuple[Tensor, ...]]], Callable[[], tuple[Tensor, ...]]]


def buckets(batch: int) -> tuple[int, ...]:
    """1, 2, 3, 4, 6, 8, 12, ...: a step is padded by at most a half."""
    sizes = {size for power in range(batch.bit_length()) for size in (2**power, 3 * 2**power)}
    return (*sorted(size for size in sizes if size < batch), batch)


def cuda_capture() -> Capture:
    pool = torch.cuda.graph_pool_handle()

    def capture(call: Callable[[], tuple[Tensor, ...]]) -> Callable[[], tuple[Tensor, ...]]:
        # Graphs that share a pool overwrite each other's results, so those are copied out of it.
        outputs = tuple(torch.empty_like(output) for output in call())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            for output, result in zip(outputs, call(), strict=True):
                output.copy_(result)

        def replay() -> tuple[Tensor, ...]:
            graph.replay()
            return outputs

        return replay

    return capture


class Graphed:
    """A piece, captured the first time that it meets each batch size."""

    def __init__(self, piece: Piece, capture: Capture) -> None:
        self._piece, self._capture = piece, capture
        self._graphs: dict[int, tuple[list[Tensor], Callable[[], tuple[Tensor, ...]]]] = {}

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if len(tensors[0]) not in self._graphs:
            fixed = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
            self._graphs[len(tensors[0])] = fixed, self._capture(lambda: self._piece(*fixed))
        inputs, replay = self._graphs[len(tensors[0])]
        for fixed_input, tensor in zip(inputs, tensors, strict=True):
            fixed_input.copy_(tensor)
        return replay()


def capture_frame(family: LongFormFamily, trial: Trial, tolerance: float, capture: Capture) -> bool:
    """Capture all three pieces, or else the two with no attention. False if the frame stays as it was."""
    plain, sizes = family.pieces, buckets(trial.batch)
    paged = functools.partial(family.language, lay_out=attention.for_cuda_graph)
    language, solver, codec = (Graphed(piece, capture) for piece in (paged, plain.solver, plain.codec))
    width = -(-family.limits.context // family.cache.block_size)
    attempts = {  # By what runs without graphs if the attempt fails.
        "The language model": Pieces(language, solver, codec, sizes, width),
        "The whole step": Pieces(plain.language, solver, codec, sizes),
    }
    for part, pieces in attempts.items():
        family.pieces = pieces._replace(
            language=_checked("language", pieces.language, plain.language, tolerance),
            solver=_checked("solver", solver, plain.solver, tolerance),
            codec=_checked("codec", codec, plain.codec, tolerance),
        )
        try:
            for size in reversed(sizes):  # The largest first, so that the others fit in its memory.
                trial.decode(size, steps=2, frames=3)  # Later frames replay on other inputs than were captured.
        except Exception as error:
            log.warning("%s runs without CUDA graphs: %.300s", part, one_line(error))
        else:
            family.pieces = pieces
            return True
    family.pieces = plain
    return False


def _checked(name: str, graphed: Piece, plain: Piece, tolerance: float) -> Piece:
    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        wanted, got = plain(*tensors), graphed(*tensors)
        # Integers are left out, since rounding may tip a near tie between control tokens.
        floats = [[each for each in results if each.is_floating_point()] for results in (got, wanted)]
        check_close(f"The {name} graph", floats[0], floats[1], tolerance)
        return got

    return run
