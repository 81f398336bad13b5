import os
import shutil
import socket
from pathlib import Path
from unittest import mock

import pytest
import soundfile
from hypothesis.internal.conjecture import providers

from tests.support import TONES, Daemon
from tools.readback import voice_sample

# The checkpoints are tiny, and OpenMP threads that share cores with the test itself are very slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    """Files that compile take minutes, so they go first, and no core is left waiting for one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("compiler")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("compiler") and not shutil.which("c++") and os.environ.get("CI") != "true":
        pytest.skip("needs a C++ compiler")


@pytest.fixture(scope="session", autouse=True)
def private_data_folder(tmp_path_factory):
    """No test sees or changes the user's own voice library."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session", autouse=True)
def no_voice_downloads():
    """No test, nor any daemon that it starts, reaches out for an official voice: the mirror refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        os.environ["WORKERPOOL_VOICE_MIRROR"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield


@pytest.fixture(scope="session", autouse=True)
def same_examples_in_every_process():
    """Even when derandomized, Hypothesis draws constants from whichever of our modules have been imported."""
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        yield


@pytest.fixture(scope="session")
def tones(tmp_path_factory) -> Path:
    """A voice library of a, b, c and d, which the readback checkpoint tells apart."""
    folder = tmp_path_factory.mktemp("voices")
    for name, hz in TONES.items():
        soundfile.write(folder / f"{name}.wav", voice_sample(hz, seconds=1.5), 24000)
    return folder


@pytest.fixture(scope="session")
def daemon(tones):
    """One server on the readback checkpoint, for every test that leaves it as it found it."""
    with Daemon("--voices", tones, "--voice", "a", "--batch_per_worker", 16) as running:
        yield running
