"""Our CPU kernels, built on first use with the best instructions that this processor has and that prove right."""

import contextlib
import ctypes
import functools
import logging
import shutil
import subprocess
import timeit
from pathlib import Path
from typing import NamedTuple

import torch

from workerpool.model.cache import writable_folder
from workerpool.model.kernels import matrix
from workerpool.model.kernels.building import build, compiler
from workerpool.model.kernels.calls import Matrix
from workerpool.model.kernels.matrix import Panels

log = logging.getLogger("workerpool")

# Each needs those before it. Named, not -march=native, so that different processors can share a cache folder.
TARGETS = {
    "portable": (),
    "AVX2": ("-mavx2", "-mfma"),
    "AVX512": ("-mavx512bw", "-mfma"),
    "VNNI": ("-mavx512bw", "-mfma", "-mavx512vnni"),
    "AMX": ("-mavx512bw", "-mfma", "-mavx512vnni", "-DWITH_AMX"),
}
AMX_ROWS, NEVER = (4, 8, 16, 32, 64), 2**62  # The numbers of rows from which AMX may take over.


class Kernels(NamedTuple):
    target: str
    library: ctypes.CDLL

    @property
    def key(self) -> str:
        """Changes whenever packed weights might."""
        return Path(self.library._name).stem


class Unusable(Exception):
    """A build that this machine cannot use."""


def targets_here() -> list[str]:
    """The best first."""
    capability = torch.backends.cpu.get_cpu_capability()
    best = capability if capability in TARGETS else "portable"
    if best == "AVX512" and torch.cpu._is_vnni_supported():
        best = "AMX" if torch.cpu._is_amx_tile_supported() else "VNNI"
    return list(TARGETS)[list(TARGETS).index(best) :: -1]


@functools.cache
def best() -> Kernels | None:
    """None, after a warning, if no build works."""
    failures = []
    for target in targets_here():
        try:
            kernels = _prepare(target)
        except (Unusable, subprocess.CalledProcessError, OSError) as error:
            failures.append((target, *_explain(error)))
        else:
            for failed, reason, _ in failures:
                log.warning("The CPU kernels do without %s (%.200s), and use %s.", failed, reason, target)
            return kernels
    log.warning("The fast CPU kernels could not be built (%.200s), so speech is much slower. %s.", *failures[-1][1:])
    return None


def _prepare(target: str) -> Kernels:
    kernels = Kernels(target, build(*TARGETS[target]))
    if target == "AMX":
        use_amx(kernels.library, from_rows=AMX_ROWS[0])
    check_products(kernels.library)
    if target == "AMX":
        if (rows := _remembered_amx_rows(kernels)) == NEVER:
            raise Unusable("it is no faster here")
        use_amx(kernels.library, rows)
    return kernels


def use_amx(library: ctypes.CDLL, from_rows: int) -> None:
    library.use_amx.restype = ctypes.c_bool
    if not library.use_amx(ctypes.c_long(from_rows)):
        raise Unusable("the operating system refuses it")


def check_products(library: ctypes.CDLL) -> None:
    """Each format against torch, in every size of tile."""
    generator = torch.Generator().manual_seed(0)
    weight, x, bias = (torch.randn(shape, generator=generator) for shape in ((50, 330), (100, 330), (50,)))
    for panels in Panels:
        packed = matrix.describe(library, panels, matrix.pack(library, panels, weight), bias, weight.shape[1])
        for rows in (*x.split([*range(1, 13), 22]), x):
            wanted = rows @ weight.T + bias
            if not ((matrix.multiply(library, rows, packed) - wanted).norm(dim=1) < 0.03 * wanted.norm(dim=1)).all():
                raise Unusable(f"its {panels.name} product is wrong")


def _remembered_amx_rows(kernels: Kernels) -> int:
    """AMX rounds its inputs, so a threshold that moved between starts would change a seed's audio."""
    file = writable_folder() / f"{kernels.key}.amx_rows"
    with contextlib.suppress(OSError, ValueError):
        return int(file.read_text())
    rows = _measure_amx_rows(kernels.library)
    with contextlib.suppress(OSError):
        file.write_text(str(rows))
    return rows


def _measure_amx_rows(library: ctypes.CDLL) -> int:
    """The fewest rows at which AMX clearly wins, on weights too large for a core's own cache."""
    weight = torch.ones(4096, 1536, dtype=torch.bfloat16)
    panels = Panels.BFLOAT16_FOR_AMX
    packed = matrix.describe(library, panels, matrix.pack(library, panels, weight), torch.zeros(4096), 1536)

    def seconds(rows: int, from_rows: int) -> float:
        use_amx(library, from_rows)
        return _seconds(library, packed, rows)

    return next((rows for rows in AMX_ROWS if seconds(rows, 1) < 0.8 * seconds(rows, NEVER)), NEVER)


def _seconds(library: ctypes.CDLL, packed: Matrix, rows: int) -> float:
    x = torch.ones(rows, packed.inputs)
    return min(timeit.repeat(lambda: matrix.multiply(library, x, packed), number=1, repeat=9))


def _explain(error: Exception) -> tuple[str, str]:
    """The cause, and what to do about it."""
    if isinstance(error, subprocess.CalledProcessError):
        said = error.stderr.decode(errors="replace").splitlines() or [f"the compiler exited with {error.returncode}"]
        return next((line for line in said if "rror" in line), said[-1]), "They need C++17 and OpenMP, as g++ has"
    if isinstance(error, OSError):
        return str(error), "Check TMPDIR and XDG_CACHE_HOME" if shutil.which(compiler()[0]) else "Install g++"
    return str(error), "Try another compiler, with CXX"
