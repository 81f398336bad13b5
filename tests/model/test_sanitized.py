import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.model.builds import BUILDS


@pytest.mark.compiler
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's runtime")
@pytest.mark.parametrize("build", BUILDS)
def test_no_kernel_reads_or_writes_outside_its_memory(build):
    """The tests on odd shapes again, under AddressSanitizer."""
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # The first must find the second's functions when it starts.
    ]
    env = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "ONLY_BUILD": build}
    files = [Path(__file__).with_name(name) for name in ("test_products.py", "test_native.py")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-s",
        "-p",
        "no:cacheprovider",
        *files,
        "-k",
        "right",
    ]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[:4000]
