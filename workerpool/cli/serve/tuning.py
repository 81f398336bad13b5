"""Settings of the front process that keep many streams smooth."""

import contextlib
import ctypes
import gc
import resource
import sys

OPEN_FILES = 65_536  # Each connection takes one, and the usual limit is 1,024.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # While another thread computes, the event loop waits this long for the GIL after each system call.
    sys.setswitchinterval(0.0005)
    # Garbage collection stops every stream, so leave the imported modules out of it, and run it less often.
    gc.freeze()
    gc.set_threshold(20_000)
    # Once it has freed one large body, glibc would keep the pages of every later one.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 2**20)
        mallopt(M_TRIM_THRESHOLD, 2**22)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
