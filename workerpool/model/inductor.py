"""What Inductor, the compiler behind torch.compile, needs of this machine."""

import hashlib
import logging
import os
import platform
import re
import shutil
import struct
import sys
import sysconfig
from pathlib import Path

from workerpool.model.cache import writable_folder

log = logging.getLogger("workerpool")

CPU_INFO = Path("/proc/cpuinfo")
_IDENTITY = re.compile(r"^(?:vendor_id|cpu family|model|flags|CPU implementer|CPU part|Features|isa)\s*:.*", re.M)
_ELF_HEADER = struct.Struct("=4s36xQ10xHH2x")  # The magic number; the section table's offset, entry size and length.


def folder() -> Path:
    """One for each kind of processor: Inductor builds with -march=native, and machines may share the cache."""
    identity = sorted(set(_IDENTITY.findall(CPU_INFO.read_text()))) if CPU_INFO.exists() else [platform.processor()]
    return writable_folder(f"inductor-{platform.machine()}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}")


def use_disk_cache() -> None:
    """Call it before anything imports Inductor, which would settle on a folder under /tmp."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder()))


def prepare() -> None:
    """Call it before compiling, while no other worker is compiling into `folder()`."""
    import torch._inductor.config

    if not shutil.which("openssl"):  # Inductor runs it only to hash its precompiled headers.
        log.warning("The openssl command is missing, so compiling takes longer. Install openssl.")
        torch._inductor.config.cpp_cache_precompile_headers = False
    # Inductor links in place, so a worker that is killed can leave half a library, and loading that is a bus error.
    for library in folder().rglob("*.so") if sys.platform == "linux" else ():
        if not _is_whole(library):
            library.unlink(missing_ok=True)


def advice() -> str:
    """After a failure: a sentence for each thing that compiling needs and this machine lacks."""
    needs = {
        "There is no C++ compiler; install g++. ": shutil.which(os.environ.get("CXX", "g++")),
        "Python.h is missing; install python3-dev. ": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    return "".join(sentence for sentence, present in needs.items() if not present)


def _is_whole(library: Path) -> bool:
    """An ELF file ends with its section table."""
    try:
        with library.open("rb") as file:
            magic, offset, entry_size, entries = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
        return bool(magic == b"\x7fELF" and offset + entry_size * entries <= library.stat().st_size)
    except (OSError, struct.error):
        return False
