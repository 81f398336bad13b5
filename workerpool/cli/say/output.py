"""A file that `say` writes. An older one of that name is replaced only by a whole result."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from workerpool.errors import TTSError

_MAX_STEM_BYTES = 200  # It leaves room for the rest of a partial file's name.


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.partial: Path | None = None  # What is written in the meantime, if there is an older file.

    def open(self) -> BinaryIO:
        if not has_content(self.path):
            return self.path.open("wb")
        old = self.path.resolve() if self.path.is_symlink() else self.path
        stem = os.fsencode(old.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
        marks = itertools.chain(["partial"], (f"partial-{number}" for number in itertools.count(2)))
        names = (old.with_name(f"{stem}.{mark}{old.suffix}") for mark in marks)
        partial = next(name for name in names if not os.path.lexists(name))
        file, self.partial, status = partial.open("xb"), partial, old.stat()
        with contextlib.suppress(OSError):  # Not every file system has modes, and few users may give a file away.
            partial.chmod(status.st_mode & 0o777)
            os.chown(partial, status.st_uid, status.st_gid)
        return file

    def commit(self) -> None:
        """Once the file is whole and closed."""
        if self.partial:
            with writing(f"{self.path} (the new one is {self.partial})"):
                with self.partial.open("rb") as file:
                    os.fsync(file.fileno())
                try:
                    self.partial.replace(self.path.resolve())
                except OSError:  # A mounted file, or another user's in a sticky folder, can only be written over.
                    shutil.copyfile(self.partial, self.path)
                    self.partial.unlink()
            self.partial = None

    def discard(self) -> None:
        if self.partial:
            with contextlib.suppress(OSError):
                self.partial.unlink()


def has_content(path: Path) -> bool:
    """A device, a pipe or an empty file has nothing to lose."""
    return path.is_file() and path.stat().st_size > 0


@contextlib.contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TTSError(f"Cannot write to {name}: {error.strerror}.") from None
