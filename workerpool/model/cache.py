"""Where built code and converted weights can be written."""

import contextlib
import functools
import logging
import os
import stat
import tempfile
from pathlib import Path

from workerpool.settings import cache_folder

log = logging.getLogger("workerpool")


def writable_folder(*parts: str) -> Path:
    """A folder in the cache, or a temporary one if the cache cannot be written."""
    with contextlib.suppress(OSError):
        (folder := cache_folder().joinpath(*parts)).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    (folder := _temporary_cache(tempfile.gettempdir()).joinpath(*parts)).mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _temporary_cache(parent: str) -> Path:
    """The same for each of a user's workers, so that they share it and a restart adds nothing."""
    folder = Path(parent, f"workerpool-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    # Code is loaded from it, so it must not be one that another user can write.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        folder = Path(tempfile.mkdtemp(prefix="workerpool-", dir=parent))
    log.warning("%s cannot be written, so %s is used; set XDG_CACHE_HOME for a lasting one", cache_folder(), folder)
    return folder
