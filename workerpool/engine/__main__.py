"""A worker process: commands on standard input, events on standard output."""

from workerpool.engine.worker.loop import Engine, Report
from workerpool.engine.worker.process import run
from workerpool.messages import Start


def load(start: Start, report: Report) -> Engine:
    """Imports happen here, after the process is set up and is sending heartbeats."""
    if start.settings.model == "piper":
        from workerpool.engine.piper.engine import load_piper

        return load_piper(start, report)
    from workerpool.engine.runtime.load import load_vibevoice

    return load_vibevoice(start, report)


if __name__ == "__main__":
    run(load)
