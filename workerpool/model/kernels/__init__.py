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
from filelock import FileLock

from workerpool.model import inductor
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
AMX_FLAGS = {"amx_tile", "amx_bf16", "amx_int8"}
# Of a product's result, relative to its length.
GREATEST_ERRORS = {Panels.INT16: 1e-3, Panels.BFLOAT16_FOR_AMX: 5e-3, Panels.INT8: 0.03, Panels.ROTATED_INT8: 0.03}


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
        flags = set(inductor.CPU_INFO.read_text().split()) if inductor.CPU_INFO.exists() else set()
        best = "AMX" if flags >= AMX_FLAGS else "VNNI"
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
        use_amx(kernels.library, AMX_ROWS[0], AMX_ROWS[0])
    check_products(kernels.library)
    if target == "AMX":
        if (rows := _remembered_amx_rows(kernels))[0] == NEVER:
            raise Unusable("it is no faster here")
        use_amx(kernels.library, *rows)
    return kernels


def use_amx(library: ctypes.CDLL, bfloat16_rows: int, w8a8_rows: int) -> None:
    """For products of so many rows or more."""
    library.use_amx.restype = ctypes.c_bool
    if not library.use_amx(ctypes.c_long(bfloat16_rows), ctypes.c_long(w8a8_rows)):
        raise Unusable("the operating system refuses it")


def check_products(library: ctypes.CDLL) -> None:
    """Each format against torch, in every size of tile, and on rows so deep that they are taken in slices."""
    generator = torch.Generator().manual_seed(0)
    for inputs, sizes in (330, [*range(1, 13), 22]), (2500, [100]):
        weight, x, bias = (torch.randn(shape, generator=generator) for shape in ((50, inputs), (100, inputs), (50,)))
        weight = weight.bfloat16()
        wanted = x.double() @ weight.double().T + bias
        for panels in Panels:
            packed = _packed(library, panels, weight, bias)
            got = torch.cat([matrix.multiply(library, rows, packed) for rows in x.split(sizes)])
            if not ((got - wanted).norm(dim=1) < GREATEST_ERRORS.get(panels, 1e-5) * wanted.norm(dim=1)).all():
                raise Unusable(f"its {panels.name} product is wrong")


def _packed(library: ctypes.CDLL, panels: Panels, weight: torch.Tensor, bias: torch.Tensor) -> Matrix:
    return matrix.describe(library, panels, matrix.pack(library, panels, weight), bias, weight.shape[1])


def _remembered_amx_rows(kernels: Kernels) -> tuple[int, int]:
    """AMX rounds its inputs, so a threshold that differed between starts or workers would change a seed's audio."""
    file = inductor.folder() / f"{kernels.key}.amx_rows"  # That folder is for one kind of processor.
    with FileLock(f"{file}.lock"):
        with contextlib.suppress(OSError, ValueError):
            bfloat16_rows, w8a8_rows = map(int, file.read_text().split())
            return bfloat16_rows, w8a8_rows
        rows = _measure_amx_rows(kernels.library)
        with contextlib.suppress(OSError):
            file.write_text(" ".join(map(str, rows)))
        return rows


def _measure_amx_rows(library: ctypes.CDLL) -> tuple[int, int]:
    """For bfloat16 and for w8a8: the fewest rows at which AMX clearly wins, on weights too large for a core's cache."""
    weight = torch.ones(4096, 1536, dtype=torch.bfloat16)

    def wins(rows: int, on_amx: Panels, on_vectors: Panels) -> bool:
        times = []
        for panels, from_rows in (on_amx, 1), (on_vectors, NEVER):
            use_amx(library, from_rows, from_rows)
            times.append(_seconds(library, _packed(library, panels, weight, torch.zeros(len(weight))), rows))
        return times[0] < 0.8 * times[1]

    def fewest(panels: Panels) -> int:
        return next((rows for rows in AMX_ROWS if wins(rows, panels, panels)), NEVER)

    # Without AMX the weights would be in fixed point, which is more precise, so it must beat that as well.
    beats_fixed_point = wins(AMX_ROWS[-1], Panels.BFLOAT16_FOR_AMX, Panels.INT16)
    return fewest(Panels.BFLOAT16_FOR_AMX) if beats_fixed_point else NEVER, fewest(Panels.ROTATED_INT8)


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
