"""Compares a CUDA graph with a direct run from the same live state, row by row."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from workerpool.engine.families.family import Family, Piece
from workerpool.engine.program import Program, Shape
from workerpool.engine.runtime.compilation import check_close
from workerpool.engine.runtime.made_up import LIVE_TOKENS, SPARE_POSITIONS, live
from workerpool.engine.sequence import POSITIVE, Sequence
from workerpool.model import attention

LONGEST = 3000  # Positions.
SPAN_GAIN = 2  # Another attention kernel rounds differently in every layer.
QUIETEST = 1000  # Of 16-bit samples. Added to each, so that rounding does not count against a quiet frame.


def check(family: Family[Any], shape: Shape, tolerance: float) -> None:
    """Raises Mismatch."""
    for name, (got, wanted) in outcomes(family, shape).items():
        errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
        worst = errors.argsort(descending=True)[:1]  # A NaN comes first.
        check_close(
            f"The {name} of the graph for {shape}",
            got[worst],
            wanted[worst],
            tolerance * (SPAN_GAIN if name == "attention" else 1),
        )


def outcomes(family: Family[Any], shape: Shape) -> dict[str, tuple[Tensor, Tensor]]:
    """All that a step changes or gives, as [rows, values]: by the graph, and by the same kernels run directly.

    "attention" is the graph's new KV beside that of a direct run with attention by spans.
    """
    longest = min(shape.width * family.cache.block_size - SPARE_POSITIONS, LONGEST)
    if shape.rows:  # One long row, and short ones of many lengths.
        with live(family, [longest, *(7 * row % 100 for row in range(1, shape.rows))], shape.steps) as sequences:
            for sequence in sequences[shape.tokens // LIVE_TOKENS :]:
                sequence.tokens = []
            return _run_both(family, sequences, family.frame_program, sequences, shape)
    assert family.prefill_program
    with live(family, [longest, 20], 1) as sequences:  # The ends of a long branch and a short one, and some padding.
        pieces = []
        for sequence, most in zip(sequences, (shape.tokens - 4, 3), strict=True):
            sequence.lengths[POSITIVE] -= (count := min(most, sequence.lengths[POSITIVE]))
            pieces.append(Piece([at % 100 for at in range(count)], sequence.span(POSITIVE, count), sequence.adapter))
        return _run_both(family, sequences, family.prefill_program, pieces, shape)


def _run_both(
    family: Family[Any], sequences: list[Sequence], program: Program[Any], items: list[Any], shape: Shape
) -> dict[str, tuple[Tensor, Tensor]]:
    kv, size, slots = family.cache.kv.flatten(2, 3), family.cache.block_size, family.slots
    spans = [each.span(branch) for each in sequences for branch in range(len(each.lengths))]
    most = 1 + family.tokens_with_frame if shape.rows else shape.tokens  # New positions in a branch.
    written = [
        span.table[at // size] * size + at % size
        for span in spans
        for at in range(span.past, min(span.past + most, len(span.table) * size))
    ]
    own = [sequence.slot for sequence in sequences]
    before = kv[:, :, written], slots.inputs[own], slots.codec_state[own]

    def outcome(run: Callable[..., Tensor], paged: attention.Paged | None) -> list[Tensor]:
        kv[:, :, written], slots.inputs[own], slots.codec_state[own] = before
        result = run(items, shape, paged)
        return [
            kv[:, :, written].movedim(2, 0).flatten(1).float(),
            result.clone(),
            slots.inputs[own],
            slots.codec_state[own],
        ]

    paged = family.attention or attention.gathered
    new_kv, results, inputs, states = zip(
        outcome(program.run, paged), outcome(program.run_directly, paged), strict=True
    )
    found: dict[str, tuple[Tensor, ...]] = {
        "KV": new_kv,
        "attention": (new_kv[0], outcome(program.run_directly, None)[0]),
    }
    if shape.rows:
        found["decision"] = tuple(each[:, :1].float() + 0.5 for each in results)  # Never zero, so that it has a size.
        found["frame"] = tuple(each[:, 1:].float() + (0 if each.is_floating_point() else QUIETEST) for each in results)
        found["next input"], found["codec state"] = inputs, states
    return {name: (got, wanted) for name, (got, wanted) in found.items()}
