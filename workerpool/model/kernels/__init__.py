"""Builds the CPU kernels on first use, for this processor."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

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


def build(*flags: str) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *flags]
    sources, headers = sorted(FOLDER.glob("*.cpp")), sorted(FOLDER.glob("*.h"))
    code = b"".join(file.read_bytes() for file in sources + headers)
    key = hashlib.sha256(code + repr((command, platform.machine())).encode()).hexdigest()[:16]
    path = cache_folder() / f"kernels-{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            subprocess.run([*command, *sources, "-o", Path(scratch, path.name)], check=True, capture_output=True)
            Path(scratch, path.name).replace(path)
    built = ctypes.CDLL(str(path))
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
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.strerror if isinstance(error, OSError) else "they need C++17 and OpenMP"
        log.warning("The fast CPU kernels could not be built (%s). Install g++ for several times the speed.", reason)
    else:
        return True
    return False
