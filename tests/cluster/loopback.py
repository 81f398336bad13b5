"""Runs tests in a network of their own that has only loopback, where they may use fixed ports and start Ray."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

# When the first process of the PID namespace ends, the kernel kills whatever the tests left running.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ENTER = [*UNSHARE, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def run_isolated(test_file: str, folder: Path) -> None:
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | {"PATH": PATH}
    need(shutil.which("unshare") and shutil.which("ip", path=PATH), "unshare and ip")
    need(subprocess.run([*ENTER, "true"], env=env, capture_output=True).returncode == 0, "the right to make namespaces")
    file = Path(__file__).with_name(test_file)
    command = [*ENTER, sys.executable, "-m", "pytest", file, "-x", "-p", "no:cacheprovider", "--basetemp", folder]
    done = subprocess.run(command, cwd=file.parents[2], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_isolated() -> None:
    interfaces = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    assert interfaces == ["lo"], "run this file through tests/cluster/test_isolated.py"
