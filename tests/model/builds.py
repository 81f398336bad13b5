"""The kernels for each instruction set that this processor has, and portable code laid out as for those it lacks."""

import functools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from workerpool.model import kernels
from workerpool.model.formats import KernelFormat

EMULATED_AMX = ("-DLANES=16", "-DWITH_AMX", "-O1", "-include", str(Path(__file__).with_name("emulated_amx.h")))
BUILDS = {target: kernels.TARGETS[target] for target in kernels.targets_here()}
if len(BUILDS) > 1:
    BUILDS["portable"] = ("-O1",)  # Optimising it takes half a minute.
BUILDS["emulated AMX"] = (*EMULATED_AMX, *BUILDS.get("AVX2", ()))  # Even beside AMX, since a sanitizer can see into it.
if only := os.environ.get("ONLY_BUILD"):
    BUILDS = {only: BUILDS[only]}
SANITIZED = ("-fsanitize=address", "-O1", "-g1") if "asan" in os.environ.get("LD_PRELOAD", "") else ()
AMX_ROWS = 14  # Past one tile of the vector kernels, so that a build with AMX tests both.

every_build = pytest.mark.parametrize("build", BUILDS)


@functools.cache
def built(name):
    library = kernels.build(*BUILDS[name], *SANITIZED, "-DFOR_TESTS")  # The last keeps it apart from the engine's.
    if "AMX" in name:
        try:
            kernels.use_amx(library, AMX_ROWS, AMX_ROWS)
        except kernels.Unusable as refusal:
            pytest.skip(str(refusal))
    return kernels.Kernels(name, library)


def format_of(build, panels):
    return KernelFormat(built(build), panels)


def linear(format, weight, bias=None):
    return format.linear(format.pack(weight), torch.zeros(len(weight)) if bias is None else bias, weight.shape[1])


def threads(count):
    return mock.patch("torch.get_num_threads", lambda: count)


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()
