"""Converted weights in the cache folder, so that a warm start need not convert them and workers can share them."""

import contextlib
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from workerpool.model.cache import writable_folder

log = logging.getLogger("workerpool")

UNUSED_SECONDS = 30 * 24 * 3600


class Converted:
    """One folder, for one checkpoint in one set of formats."""

    def __init__(self, identity: str, *, shared: bool) -> None:
        # The model's code decides how its tensors are joined, rearranged and probed.
        code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
        self.folder = writable_folder("weights", hashlib.sha256(identity.encode() + code).hexdigest()[:16])
        self.shared, self._is_full = shared, False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold it while loading. The first worker converts, and the others wait and find the files."""
        with FileLock(self.folder / "lock"):
            self.folder.touch()
            yield

    def tensor(self, name: str, size: int, make: Callable[[], Tensor]) -> Tensor:
        """So many bytes. Workers that share a host map them. A lone one reads them, since that gets it huge pages."""
        path = self.folder / f"{name}.{size}"
        if not path.exists() or path.stat().st_size != size:
            self._write(path, (made := make()).numpy().data)
            if not self.shared:
                return made
        mapped = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8)
        return mapped if self.shared else mapped.clone()

    def number(self, name: str) -> float | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return float((self.folder / name).read_bytes())
        return None

    def keep_number(self, name: str, value: float) -> None:
        self._write(self.folder / name, memoryview(str(value).encode()))

    def _write(self, path: Path, data: memoryview) -> None:
        """After a crash or a power cut, the file is whole or absent. A lone worker can do without it."""
        if self._is_full:
            return
        partial = self.folder / "partial"
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            partial.unlink(missing_ok=True)
            if self.shared:
                raise
            log.warning("Converted weights cannot be kept in %s (%s), so each start converts them", self.folder, error)
            self._is_full = True


def drop_unused(cache: Path) -> None:
    """Those that no worker has loaded for long. One that still runs keeps what it has mapped."""
    for folder in cache.glob("weights/*/"):
        with contextlib.suppress(OSError):  # Which includes a lock that is held.
            if time.time() - folder.stat().st_mtime > UNUSED_SECONDS:
                with FileLock(folder / "lock", timeout=0):
                    shutil.rmtree(folder)
