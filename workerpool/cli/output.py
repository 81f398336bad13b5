"""Where a command's results go. An older file is replaced only by a whole result."""

import contextlib
import fcntl
import io
import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from workerpool.errors import SetupError, TTSError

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


def check_writable(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """A run can take hours, so find out at its start whether its results can be kept."""
    taken = {os.path.realpath(name) for name in inputs if name}
    for name in filter(None, outputs):
        path = Path(os.path.realpath(name))
        if str(path) in taken:
            raise SetupError(f"{name!r} is named twice, and would be overwritten; give each file its own name.")
        taken.add(str(path))
        try:
            if path.is_dir() or not path.parent.is_dir():
                raise SetupError(f"Cannot write {name!r}: name a file in a folder that exists.")
            if not os.access(name if Path(name).exists() else path.parent, os.W_OK):
                raise SetupError(f"Cannot write {name!r}: it is read-only; choose another place.")
            if has_content(Path(name)) and not os.access(path.parent, os.W_OK):
                raise SetupError(f"Cannot replace {name!r} safely: its folder is read-only; choose another place.")
        except OSError as error:
            raise SetupError(f"Cannot write {name!r}: {error.strerror}.") from None


def has_content(path: Path) -> bool:
    """A device, a pipe or an empty file has nothing to lose."""
    return path.is_file() and path.stat().st_size > 0


@contextlib.contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TTSError(f"Cannot write to {name}: {error.strerror}.") from None


def tell(message: str) -> None:
    print("workerpool:", message, file=sys.stderr)


class _AppendOnly(io.BufferedWriter):
    def seekable(self) -> bool:
        return False


def standard_output() -> BinaryIO:
    """After `>>`, a header that was written again would land at the end."""
    raw = io.FileIO(sys.stdout.fileno(), "w", closefd=False)
    return _AppendOnly(raw) if fcntl.fcntl(raw, fcntl.F_GETFL) & os.O_APPEND else io.BufferedWriter(raw)
