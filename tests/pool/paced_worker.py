"""The real worker, except that it is slow until its first Pause, so that it cannot outrun that message."""

import time
from unittest import mock

from workerpool.engine.__main__ import load
from workerpool.engine.worker.process import run


def load_paced(start, report):
    engine = load(start, report)
    step, engine.pause = engine.step, mock.Mock(wraps=engine.pause)

    def paced_step():
        if not engine.pause.called:
            time.sleep(0.02)
        return step()

    engine.step = paced_step
    return engine


run(load_paced)
