"""Compiles the kernels, and keeps the library in the cache."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from workerpool.model.cache import writable_folder
from workerpool.settings import cache_folder

FOLDER = Path(__file__).parent
FLAGS = (
    *("-O3", "-std=c++17", "-fopenmp", "-shared", "-fPIC"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),  # Not -ffast-math, which would hide a NaN.
)


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def build(*flags: str) -> ctypes.CDLL:
    command = [*compiler(), *FLAGS, *flags]
    sources, headers = sorted(FOLDER.glob("*.cpp")), sorted(FOLDER.glob("*.h"))
    code = b"".join(file.read_bytes() for file in sources + headers)
    key = hashlib.sha256(code + repr((command, platform.machine())).encode()).hexdigest()[:16]
    # A cache that is read-only, as in an image, may hold them already.
    return _load(cache_folder(), key) or _load(writable_folder(), key) or _compile([*command, *sources], key)


def _name(key: str, file: Path) -> str:
    """It holds the file's own digest, since loading a damaged library kills the process."""
    return f"kernels-{key}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.so"


def _load(folder: Path, key: str) -> ctypes.CDLL | None:
    for file in folder.glob(f"kernels-{key}-*.so") if os.access(folder, os.R_OK) else ():
        with contextlib.suppress(OSError):
            if file.name == _name(key, file):
                return ctypes.CDLL(str(file))
            file.unlink()
    return None


def _compile(command: list[str | Path], key: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*command, "-o", file := Path(scratch, "kernels.so")], check=True, capture_output=True)
        file = file.rename(file.with_name(_name(key, file)))  # Converted weights are kept under its name.
        # The cache may be full, or mounted so that no code in it can run.
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=(folder := writable_folder())) as staging:
            return ctypes.CDLL(str(Path(shutil.copy(file, staging)).replace(folder / file.name)))
        return ctypes.CDLL(str(file))
