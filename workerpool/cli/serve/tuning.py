"""Settings of the front process that keep many streams smooth."""

import contextlib
import gc
import resource
import sys

OPEN_FILES = 65_536  # Each connection takes one, and the usual limit is 1,024.


def tune_process() -> None:
    # While another thread computes, the event loop waits this long for the GIL after each system call.
    sys.setswitchinterval(0.0005)
    # Garbage collection stops every stream, so leave the imported modules out of it, and run it less often.
    gc.freeze()
    gc.set_threshold(20_000)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
