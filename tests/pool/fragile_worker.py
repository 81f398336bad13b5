"""The real worker, except that it dies on the word "Boom"."""

import os

from workerpool.engine.__main__ import load
from workerpool.engine.worker.process import run


def load_fragile(start, report):
    engine = load(start, report)
    step = engine.step

    def fragile_step():
        if any("Boom" in each.job.turns[0].text and each.frames for each in engine.sequences.values()):
            os._exit(1)
        return step()

    engine.step = fragile_step
    return engine


run(load_fragile)
