"""Builds the CPU kernels on first use, for this processor."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

from workerpool.model.cache import writable_folder
from workerpool.settings import cache_folder

log = logging.getLogger("workerpool")

FOLDER = Path(__file__).parent
FLAGS = (
    *("-O3", "-std=c++17", "-fopenmp", "-shared", "-fPIC"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),  # Not -ffast-math, which would hide a NaN.
)
# Named, not -march=native, so that machines with different processors can share a cache folder.
TARGETS = {
    "AVX2": ("-mavx2", "-mfma"),
    "AVX512": ("-mavx512bw", "-mfma"),
    "VNNI": ("-mavx512bw", "-mfma", "-mavx512vnni"),
}


def target() -> str:
    capability = torch.backends.cpu.get_cpu_capability()
    return "VNNI" if capability == "AVX512" and torch.cpu._is_vnni_supported() else capability


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def build(*flags: str) -> ctypes.CDLL:
    command = [*_compiler(), *FLAGS, *flags]
    sources, headers = sorted(FOLDER.glob("*.cpp")), sorted(FOLDER.glob("*.h"))
    code = b"".join(file.read_bytes() for file in sources + headers)
    key = hashlib.sha256(code + repr((command, platform.machine())).encode()).hexdigest()[:16]
    # A cache that is read-only, as in an image, may hold them already.
    built = _load(cache_folder(), key) or _load(writable_folder(), key) or _compile([*command, *sources], key)
    address: type = ctypes.c_void_p
    number: type = ctypes.c_long
    source, layer = [address, *[number] * 4], [address, address, *[number] * 3]
    for function, arguments in (
        (built.product, [*source, *layer, address, number]),
        (built.feed_forward, [*source, *layer, *layer, ctypes.c_bool, address, number]),
        (built.codec_block, [*[address] * 5, *layer, *layer, number, number, ctypes.c_float, number]),
        (built.attend, [*[address] * 5, *[number] * 8]),
    ):
        function.argtypes, function.restype, function.errcheck = arguments, ctypes.c_bool, _raise_if_out_of_memory
    return built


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
        # The cache may be full, or mounted so that no code in it can run.
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=(folder := writable_folder())) as staging:
            return ctypes.CDLL(str(Path(shutil.copy(file, staging)).replace(folder / _name(key, file))))
        return ctypes.CDLL(str(file))


def _raise_if_out_of_memory(succeeded: Any, *_: object) -> Any:
    if not succeeded:
        raise MemoryError
    return succeeded


@functools.cache
def library() -> ctypes.CDLL:
    return build(*TARGETS.get(target(), ()))


@functools.cache
def available() -> bool:
    try:
        library()
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").splitlines() or [f"the compiler exited with {error.returncode}"]
        reason = next((line for line in said if "error" in line), said[-1])
        advice = "They need C++17 and OpenMP, as g++ has"
    except OSError as error:
        reason = str(error)
        advice = "Check TMPDIR and XDG_CACHE_HOME" if shutil.which(_compiler()[0]) else "Install g++"
    else:
        return True
    log.warning("The fast CPU kernels could not be built (%.200s), so speech is much slower. %s.", reason, advice)
    return False
