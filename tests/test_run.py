"""How run.py chooses a model."""

import socket
import sys

import pytest

import run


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


@pytest.mark.parametrize(
    ("flags", "extras"),
    [(["--model", "random"], []), (["say", "Hi.", "--model=mine"], []), (["--model", "piper"], [".[piper]"])],
)
def test_a_chosen_model_is_left_alone(installed, capfd, flags, extras):
    assert run.with_a_model(list(flags)) == flags
    assert (installed, capfd.readouterr().err) == (extras, "")
