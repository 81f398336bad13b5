"""CUDA graphs: each piece of the step is captured for each bucket, and checked against a direct run."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workerpool.engine.compilation import check_close
from workerpool.engine.step import Piece, Pieces, Row, Step
from workerpool.errors import one_line
from workerpool.model import attention
from workerpool.model.tokenizer import Control

log = logging.getLogger("workerpool")

# Records a call, and gives back a function that repeats it on the same addresses and returns the same tensors.
Capture = Callable[[Callable[[], tuple[Tensor, ...]]], Callable[[], tuple[Tensor, ...]]]


def buckets(batch: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ...: a step is padded by at most a half."""
    sizes = {size for power in range(batch.bit_length()) for size in (2**power, 3 * 2**power)}
    return [*sorted(size for size in sizes if size < batch), batch]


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


def capture_step(step: Step, batch: int, trial_rows: Callable[[int], list[Row]], capture: Capture) -> bool:
    """Capture all three pieces, or else the two with no attention. False if the step stays as it was."""
    language, solver, codec = (Graphed(piece, capture) for piece in (step.language, step.model.head.step, step.codec))
    for pieces in (Pieces(language, solver, codec, buckets(batch)), Pieces(None, solver, codec, buckets(batch))):
        try:
            for size in reversed(pieces.buckets):  # The largest first, so that the others fit in its memory.
                for _ in range(2):  # The second time replays on other inputs than were captured.
                    _check(step, pieces, trial_rows(size))
        except Exception as error:
            part = "The language model" if pieces.language else "The whole step"
            log.warning("%s runs without CUDA graphs: %.300s", part, one_line(error))
        else:
            step.captured = pieces
            return True
    return False


def _check(step: Step, pieces: Pieces, rows: Sequence[Row]) -> None:
    model, exact = step.model, step.model.is_exact
    slots, starts, pasts, steps, cfg_scale, noise = step.upload(rows)
    spans = [span for row in rows for span in (row.positive, row.negative)]
    hidden, _ = step.language(slots, starts, pasts, attention.sliced(spans))
    if pieces.language:
        check_close("The language graph", pieces.language(slots, starts, pasts)[0], hidden, exact)

    latent = model.head(noise, hidden, cfg_scale, steps, 2, model.head.step)
    check_close("The solver graph", model.head(noise, hidden, cfg_scale, steps, 2, pieces.solver), latent, exact)

    no_frame = torch.full_like(slots, Control.END)  # So the codec's state stands still between the two runs.
    check_close("The codec graph", pieces.codec(slots, latent, no_frame), step.codec(slots, latent, no_frame), exact)
