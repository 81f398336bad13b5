"""CUDA graphs beside a direct run of the parts that they recorded, from the same live state."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from workerpool.engine.check.scores import least_for, worst_db
from workerpool.engine.families.family import Family, Piece
from workerpool.engine.program import Program, Shape
from workerpool.engine.runtime.made_up import SPARE_POSITIONS, live
from workerpool.engine.sequence import POSITIVE
from workerpool.findings import Part
from workerpool.model import attention

LONGEST = 1000  # Positions.


def compare_graphs(family: Family[Any]) -> Iterator[Part]:
    """The largest graph of each program, and the largest for its fewest rows."""
    programs: dict[str, Program[Any] | None] = {"frame": family.frame_program, "prefill": family.prefill_program}
    for name, program in programs.items():
        if program and program.graphs:
            fewest, pairs = min(program.graphs).rows, list[tuple[Tensor, Tensor]]()
            for shape in {max(program.graphs), max(shape for shape in program.graphs if shape.rows == fewest)}:
                got, wanted = (_outcome(family, shape, run) for run in (program.run, program.run_directly))
                pairs += zip(got, wanted, strict=True)
            yield Part(f"{name} graphs", worst_db(pairs), least_for(family.model))


def _outcome(family: Family[Any], shape: Shape, run: Callable[..., Tensor]) -> list[Tensor]:
    """All that a step gives and changes. `live` makes the same state each time."""
    cache, slots = family.cache, family.slots
    longest = min(LONGEST, shape.width * cache.block_size - 2 * SPARE_POSITIONS)
    with live(family, [longest, *(11 * row % 90 for row in range(1, shape.rows))], shape.steps or 1) as sequences:
        spans = [sequence.span(POSITIVE) for sequence in sequences]
        tokens = list(range(min(shape.tokens, SPARE_POSITIONS)))
        items = sequences if shape.rows else [Piece(tokens, spans[0]._replace(rows=len(tokens)), sequences[0].adapter)]
        result = run(items, shape, family.attention or attention.gathered)
        written = [span.table[span.past // cache.block_size] * cache.block_size for span in spans]
        written = [first + span.past % cache.block_size for first, span in zip(written, spans, strict=True)]
        own = [sequence.slot for sequence in sequences]
        outcome = [cache.kv.flatten(2, 3)[:, :, written].movedim(2, 0), slots.inputs[own], slots.codec_state[own]]
        return [each.to("cpu", copy=True) for each in ([*outcome, result] if shape.rows else outcome)]
