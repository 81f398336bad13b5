"""Workers on a Ray cluster. The same packets travel two hops further:

    front ── pipes ──► relay ── Ray ──► actor ── pipes ──► worker

To the pool, the relay is a worker process like any other. It is the Ray driver, because a driver takes over signals
and exits when it loses its cluster, and the front must do neither. Ray ends an actor with its driver.
"""

import importlib.util
import sys
from collections.abc import Callable

from workerpool.errors import SetupError
from workerpool.messages import Died, Event, Start
from workerpool.pool.process import ProcessLink

RELAY_COMMAND = (sys.executable, "-P", "-m", __name__)


def launch_on_ray(
    start: Start, on_events: Callable[[list[Event]], None], on_exit: Callable[[Died], None]
) -> ProcessLink:
    if importlib.util.find_spec("ray") is None:
        raise SetupError("--ray needs an extra: run pip install '.[ray]' in workerpool's clone")
    return ProcessLink(start, on_events, on_exit, RELAY_COMMAND)
