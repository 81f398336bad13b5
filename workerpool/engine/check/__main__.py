"""A `Start` on standard input; `Findings`, or the reason why the engine cannot start, on standard output."""

import logging
import os
import signal
import sys

import msgspec

from workerpool.engine.runtime.host import tune_environment
from workerpool.errors import SetupError
from workerpool.findings import Findings
from workerpool.messages import Start


def main() -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not corrupt the pipe.
    logging.basicConfig(format="workerpool: %(message)s")
    logging.getLogger("workerpool").setLevel(logging.INFO)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    start = msgspec.json.decode(sys.stdin.buffer.read(), type=Start)
    tune_environment(start.sharers)
    from workerpool.engine.check.examine import examine  # torch reads the environment as it is imported.

    try:
        result: Findings | str = examine(start, lambda stage: print(f"workerpool: {stage}", file=sys.stderr))
    except SetupError as error:
        result = error.message
    with output:
        output.write(msgspec.json.encode(result))


if __name__ == "__main__":
    main()
