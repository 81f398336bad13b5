"""A relay process: commands on standard input, events on standard output."""

import os

if __name__ == "__main__":
    # Ray reads these on import. The front's log gets the worker's output, without colours or the autoscaler's tips.
    os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")

    from workerpool.pool.ray.relay import Relay

    Relay().run()
