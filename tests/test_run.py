"""How run.py chooses a model."""

import shutil
import socket
import sys
import tomllib

import pytest

import run
from tests.support import READBACK


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """What run.py would install, with an empty cache and a hub that refuses connections."""
    wanted = []
    monkeypatch.setattr(run, "install", wanted.append)
    monkeypatch.setattr(run, "PYTHON", sys.executable)
    for name in "WORKERPOOL_MODEL", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE":
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield wanted


def test_without_the_hub_it_falls_back_to_piper_and_says_so(installed, capfd):
    assert run.with_a_model(["--port", "0"]) == ["--port", "0", "--model", "piper"]
    assert installed == [".[piper]"]
    said = capfd.readouterr().err
    assert "uses the small Piper engine" in said
    assert "Traceback" not in said


def test_a_damaged_checkpoint_does_not_start_piper(installed, tmp_path):
    repository = tmp_path / "hub" / "models--microsoft--VibeVoice-1.5B"
    snapshot = shutil.copytree(READBACK, repository / "snapshots" / ("c" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    (snapshot / "model.safetensors").write_text("damaged")
    assert (run.with_a_model([]), installed) == ([], [])


@pytest.mark.parametrize("version", [(3, 10, 9), (3, run.NEWEST_PYTHON[1] + 1, 0)])
def test_a_python_without_a_torch_is_refused_before_anything_is_installed(installed, monkeypatch, version):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=rf"^.*torch.*, not 3\.{version[1]}\..*$"):
        patch.setattr(sys, "version_info", version)
        run.main(["install"])
    assert installed == []


def test_it_allows_the_pythons_that_the_package_does():
    allowed = tomllib.loads((run.ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    assert allowed == f">=3.{run.OLDEST_PYTHON[1]},<3.{run.NEWEST_PYTHON[1] + 1}"


@pytest.mark.parametrize(
    ("flags", "extras"),
    [(["--model", "random"], []), (["say", "Hi.", "--model=mine"], []), (["--model", "piper"], [".[piper]"])],
)
def test_a_chosen_model_is_left_alone(installed, capfd, flags, extras):
    assert run.with_a_model(list(flags)) == flags
    assert (installed, capfd.readouterr().err) == (extras, "")
