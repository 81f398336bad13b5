"""Steps on made-up sequences: to compile, to compare fast paths with plain ones, and to time the machine."""

import functools
from collections.abc import Callable
from typing import Any

from workerpool.engine.families.family import Family
from workerpool.engine.runtime.device import mean_seconds
from workerpool.engine.runtime.made_up import made_up, make_audio
from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.scheduling.scheduler import LEAST_PENDING, Scheduler
from workerpool.messages import USUAL_BATCH
from workerpool.units import FRAME_SECONDS

TOKENS = 48
# A batch that is slower than real time is doubled only if a row gets this much cheaper, and a step stays this short.
LEAST_SAVING, LONGEST_FRAME = 0.1, 1.0


class Trial:
    def __init__(self, family: Family[Any], batch: int, steps: int) -> None:
        self._family, self.steps = family, steps
        self.batch = min(batch, family.cache.blocks // 3)  # A small budget holds fewer, at a block for each branch.

    def warm_up(self) -> None:
        """Eight rows guide the compiler's choices."""
        for rows in (min(8, self.batch), 1):
            self.decode(rows, steps=2)
        self.prefill(TOKENS)

    def scheduler(self, *, choose_batch: bool) -> Scheduler:
        """With measured costs. Its batch is the whole of ours, unless it is to choose one."""
        frame = functools.cache(lambda rows: _best_time(lambda: self.decode(rows, self.steps)))
        least = 1 if self._family.cache.kv.is_cuda else USUAL_BATCH
        batch = best_batch(frame, least, self.batch) if choose_batch else self.batch
        prefill = _fit(lambda tokens: _best_time(lambda: self.prefill(tokens)), TOKENS)
        return Scheduler(batch, self.steps, prefill, _fit(frame, batch))

    def correct(self, scheduler: Scheduler) -> None:
        """Time the smallest steps again, in case the machine was busy when the costs were measured."""
        scheduler.prefill.lower_to(TOKENS, _best_time(lambda: self.prefill(TOKENS)))
        scheduler.decode.lower_to(1, _best_time(lambda: self.decode(1, self.steps)))

    def prefill(self, tokens: int) -> float:
        with made_up(self._family, 1, tokens, self.steps) as sequences:
            return self._timed(lambda: sequences[0].prefill_left and self._family.prefill(sequences, tokens))

    def decode(self, rows: int, steps: int) -> float:
        """The seconds of a frame, with as many frames decoded at once as any listener allows."""
        family, at_once = self._family, min(LEAST_PENDING, self._family.most_pending(rows))
        with made_up(family, rows, 1, steps) as sequences:
            if sequences[0].prefill_left:
                family.prefill(sequences, 2 * rows)
            return self._timed(lambda: make_audio(family, sequences, at_once)) / at_once

    def _timed(self, work: Callable[[], object]) -> float:
        return mean_seconds(work, self._family.cache.kv.device)


def best_batch(frame_seconds: Callable[[int], float], least: int, most: int) -> int:
    """Doubled while that holds more listeners or makes rows cheaper. No size is run unless it promises to."""
    batch = min(least, most)
    while (larger := min(2 * batch, most)) > batch:
        cost = _fit(frame_seconds, batch)
        now, then = cost.seconds(batch), cost.seconds(larger)
        is_cheaper = then / larger < (1 - LEAST_SAVING) * now / batch
        if then > (LONGEST_FRAME if is_cheaper else FRAME_SECONDS):
            break
        batch = larger
    return batch


def _best_time(run: Callable[[], float]) -> float:
    """Of a few runs, unless they are slow."""
    times: list[float] = []
    while len(times) < 4 and sum(times) < 1:
        times.append(run())
    return max(min(times), 1e-5)


def _fit(seconds: Callable[[int], float], most: int) -> Cost:
    full, one = seconds(most), seconds(1)
    each = max((full - one) / max(most - 1, 1), one / most / 10)
    return Cost(max(one - each, one / 10), each)
