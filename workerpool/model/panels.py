"""Builds and calls panels.cpp, the CPU product over packed weights that several processes can map."""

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

import torch
from torch import Tensor
from torch.nn import functional

from workerpool.settings import cache_folder

log = logging.getLogger("workerpool")

SOURCE = Path(__file__).with_suffix(".cpp")
FLAGS = ("-O3", "-std=c++17", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.int16, torch.int8)
GROUP, LENGTH = 256, 32767  # As in panels.cpp.
ROWS_AT_A_TIME = 128  # Of weights to convert: few enough that their float32 form stays in the processor's cache.
# Named, not -march=native, so that machines with different processors can share a cache folder.
_TARGETS = {"AVX512": ("-mavx512bw", "-mfma"), "AVX2": ("-mavx2", "-mfma")}


def build(*flags: str) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *flags]
    key = hashlib.sha256(SOURCE.read_bytes() + repr((command, platform.machine())).encode()).hexdigest()[:16]
    path = cache_folder() / f"panels-{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            subprocess.run([*command, SOURCE, "-o", Path(scratch, path.name)], check=True, capture_output=True)
            Path(scratch, path.name).replace(path)
    library = ctypes.CDLL(str(path))
    library.panel_product.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_long] * 5
    library.panel_product.restype = ctypes.c_bool
    return library


@functools.cache
def _library() -> ctypes.CDLL:
    capability = torch.backends.cpu.get_cpu_capability()
    vnni = capability == "AVX512" and torch.cpu._is_vnni_supported()
    return build(*_TARGETS.get(capability, ()), *["-mavx512vnni"] * vnni)


@functools.cache
def available() -> bool:
    try:
        _library()
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it needs C++17 and OpenMP"
        log.warning("The fast CPU kernel could not be built (%s). Install g++ for several times the speed.", reason)
    else:
        return True
    return False


def fixed_point_pays() -> bool:
    """Whether this processor multiplies 16-bit integers faster than floats."""
    return torch.backends.cpu.get_cpu_capability() in _TARGETS and available()


def int16_scale(weight: Tensor) -> Tensor:
    """One step size for each output, such that none of its groups of weights is longer than LENGTH steps."""
    padding = (0, -weight.shape[1] % GROUP)
    groups = (functional.pad(rows.float(), padding).unflatten(1, (-1, GROUP)) for rows in weight.split(ROWS_AT_A_TIME))
    return torch.cat([each.norm(dim=2).amax(1) for each in groups]).clamp(min=1e-30) / LENGTH


def layout() -> str:
    """Differs whenever packed weights would."""
    return str(_library()._name)


def packed_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    width: int = _library().panel_width()
    return -(-outputs // width), inputs, width


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs] -> [panels, inputs, width], padded with zero outputs. Integers need even `inputs`."""
    panels, inputs, width = packed_shape(*weight.shape)
    if missing := panels * width - len(weight):
        weight = functional.pad(weight, (0, 0, 0, missing))
    if not weight.is_floating_point():  # Neighbouring inputs stay together, so they move as one word.
        pairs = weight.contiguous().view(torch.int32 if weight.dtype == torch.int16 else torch.int16)
        return pairs.view(panels, width, -1).mT.flatten().view(weight.dtype).view(panels, inputs, width)
    if weight.dtype == torch.bfloat16:  # Columns i and i + width / 2 share a word.
        return weight.reshape(panels, 2, width // 2, inputs).permute(0, 3, 2, 1).contiguous().flatten(2)
    return weight.reshape(panels, width, inputs).transpose(1, 2).contiguous()


def _product(x: Tensor, packed: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    panels, depth, width = packed.shape
    assert x.dtype == torch.float32
    assert x.shape[-1] == depth
    x = x.contiguous()
    y = x.new_empty((*x.shape[:-1], panels * width))
    if not _library().panel_product(
        *(x.data_ptr(), packed.data_ptr(), scale.data_ptr(), bias.data_ptr(), y.data_ptr()),
        *(x.numel() // depth, panels * width, depth, WEIGHT_TYPES.index(packed.dtype), torch.get_num_threads()),
    ):
        raise MemoryError
    return y


# As an operator, the product can sit inside a compiled region.
_OPERATORS = torch.library.Library("workerpool", "FRAGMENT")
_OPERATORS.define("panel_product(Tensor x, Tensor packed, Tensor scale, Tensor bias) -> Tensor")
_OPERATORS.impl("panel_product", _product, "CPU")
_OPERATORS.impl("panel_product", lambda x, packed, scale, bias: x.new_empty((*x.shape[:-1], len(bias))), "Meta")
