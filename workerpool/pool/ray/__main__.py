"""A relay process: commands on standard input, events on standard output."""

import os

if __name__ == "__main__":
    # Ray reads these on import. The front's log gets the worker's output, and one line of ours for each fault.
    for name, value in ("RAY_BACKEND_LOG_LEVEL", "fatal"), ("RAY_SCHEDULER_EVENTS", "0"), ("RAY_COLOR_PREFIX", "0"):
        os.environ.setdefault(name, value)

    from workerpool.pool.ray.relay import Relay

    Relay().run()
