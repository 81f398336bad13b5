"""Steps on made-up sequences: to compile, to compare fast paths with plain ones, and to time the machine."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from workerpool.engine.families.family import Family
from workerpool.engine.runtime.device import wait_for
from workerpool.engine.scheduling import admission
from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.scheduling.scheduler import LEAST_PENDING
from workerpool.engine.sequence import Sequence
from workerpool.messages import Job

TOKENS = 48


class Trial:
    def __init__(self, family: Family[Any], batch: int, steps: int) -> None:
        self._family, self.steps = family, steps
        self.batch = min(batch, family.cache.blocks // 3)  # A small budget holds fewer, at a block for each branch.

    def warm_up(self) -> None:
        """Eight rows guide the compiler's choices."""
        for rows in (min(8, self.batch), 1):
            self.decode(rows, steps=2)
        self.prefill(TOKENS)

    def costs(self) -> tuple[Cost, Cost]:
        """Of prefill, for tokens, and of decode, for rows."""
        return _fit(self.prefill, TOKENS), _fit(lambda rows: self.decode(rows, self.steps), self.batch)

    def prefill(self, tokens: int) -> float:
        with made_up(self._family, 1, tokens, self.steps) as sequences:
            return self._timed(lambda: sequences[0].prefill_left and self._family.prefill(sequences, tokens))

    def decode(self, rows: int, steps: int, frames: int = 1) -> float:
        """The seconds of its last frame, with as many frames decoded at once as any listener allows."""
        family, at_once = self._family, min(LEAST_PENDING, self._family.most_pending(rows))

        def frame() -> None:
            for _ in range(at_once):
                family.frame(sequences)
            if pending := [sequence for sequence in sequences if len(sequence.pending) == at_once]:
                family.audio(pending)
            for sequence in sequences:
                sequence.pending.clear()

        with made_up(family, rows, 1, steps) as sequences:
            if sequences[0].prefill_left:
                family.prefill(sequences, 2 * rows)
            return [self._timed(frame) for _ in range(frames)][-1] / at_once

    def _timed(self, work: Callable[[], object]) -> float:
        began = wait_for(self._family.cache.kv.device)
        work()
        return wait_for(self._family.cache.kv.device) - began


@contextlib.contextmanager
def made_up(family: Family[Any], count: int, tokens: int, steps: int) -> Iterator[list[Sequence]]:
    """Sequences with no voice and so many tokens of text, each with its slot and blocks."""
    sequences = []
    for n in range(count):
        job = Job(id=n, turns=[], voices=[], seed=n, cfg_scale=1.3, steps=steps, max_frames=8, required_frames=1)
        sequences.append(sequence := family.sequence(job, [(n + at) % 100 for at in range(tokens)]))
        sequence.slot = family.slots.take(family.first_input(sequence))
    admission.admit(sequences, family.cache, now=0)
    try:
        yield sequences
    finally:
        for sequence in sequences:
            family.slots.release(sequence.slot)
            family.cache.free(sequence.blocks)


def _fit(run: Callable[[int], float], most: int) -> Cost:
    def seconds(size: int) -> float:
        """The best of a few runs, unless they are slow."""
        times: list[float] = []
        while len(times) < 4 and sum(times) < 1:
            times.append(run(size))
        return max(min(times), 1e-5)

    full, one = seconds(most), seconds(1)
    each = max((full - one) / max(most - 1, 1), one / most / 10)
    return Cost(max(one - each, one / 10), each)
