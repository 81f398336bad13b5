"""Temporary files, through which a voice appears whole or not at all."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_PATTERN = f".{'[0-9a-f]' * 32}.tmp"  # Only ours: tools that sync a folder keep their own `.*.tmp` in it.
_STALE_SECONDS = 3600  # A younger one may be another process's write in progress.


@contextlib.contextmanager
def staged(folder: Path, data: bytes) -> Iterator[Path]:
    """A hidden file that holds all the data, for the block to rename."""
    path = folder / f".{uuid.uuid4().hex}.tmp"
    try:
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


def sweep(folder: Path) -> None:
    """Delete the temporary files that a crash left behind, if the folder allows it."""
    with contextlib.suppress(OSError):
        for file in folder.glob(_PATTERN):
            with contextlib.suppress(OSError):
                if time.time() - file.stat().st_mtime > _STALE_SECONDS:
                    file.unlink()
