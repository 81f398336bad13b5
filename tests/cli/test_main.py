import argparse
import socket
import subprocess
import sys

import pytest

from workerpool.cli import main
from workerpool.cli.flags import add_flags, settings_from
from workerpool.errors import SetupError
from workerpool.http import HttpSettings
from workerpool.settings import Settings


def parsed(struct, *words):
    add_flags(parser := argparse.ArgumentParser(), struct)
    return settings_from(parser.parse_args(words), struct)


def workerpool(*words, python=()):
    command = [sys.executable, *python, "-m", "workerpool", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_help_lists_every_flag_without_torch():
    done = workerpool("--help", python=("-X", "importtime"))
    assert done.returncode == 0
    assert all(f"--{name}" in done.stdout for name in (*Settings.__struct_fields__, *HttpSettings.__struct_fields__))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "workerpool.settings" in imported
    assert "torch" not in imported


def test_dashes_underscores_and_variables(monkeypatch):
    for name, value in {"WORKERS": "3", "MAX_QUEUE": "9", "NO_COMPILE": "true", "VOICE": ""}.items():
        monkeypatch.setenv(f"WORKERPOOL_{name}", value)
    settings = parsed(Settings, "--batch-per-worker", "4", "--cfg_scale=2", "--max_queue", "0")
    assert settings == Settings(workers=3, batch_per_worker=4, cfg_scale=2, max_queue=0, no_compile=True)


def test_lists_are_repeated_or_comma_separated(monkeypatch):
    monkeypatch.setenv("WORKERPOOL_ALLOWED_HOST", "a.example, b.example")
    http = parsed(HttpSettings, "--cors_origin", "http://a,http://b", "--cors-origin", "http://c")
    assert http.cors_origin == ("http://a", "http://b", "http://c")
    assert http.allowed_host == ("a.example", "b.example")


def test_each_key_is_kept_whole(monkeypatch):
    monkeypatch.setenv("WORKERPOOL_API_KEY", "a,b")
    assert parsed(HttpSettings).api_key == ("a,b",)
    assert parsed(HttpSettings, "--api_key", "c,d", "--api-key", "e").api_key == ("c,d", "e")


@pytest.mark.parametrize(
    "words",
    [
        "--max_queue 1 --max-queue=-1",
        "say Hi. -o a.mp9 --output b.mp9",
        "say Hi. --voice a --voice b",
        "say Hi. --api_key sesame --api_key b",
        "voices --voices a list --voices b",
        "voices add ann ann.wav --consent a --consent b",
        "plan a.toml --out a --out b",
        "unit --api_key_file a --api_key_file b",
    ],
)
def test_a_second_value_is_refused(capsys, words):
    assert main(words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert ("is given twice" in line, "sesame" in line) == (True, False)


def test_kubernetes_variables_and_the_same_value_twice_change_nothing(monkeypatch, capsys):
    assert main(["unit", "--workers", "2"]) == 0
    plain = capsys.readouterr().out
    link = "tcp://10.96.0.7:80"
    variables = {"PORT": link, "PORT_80_TCP": link, "RAY_PORT": link, "SERVICE_HOST": "10.96.0.7", "SERVICE_PORT": "80"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WORKERPOOL_{name}", value)
    assert main(["unit", "--workers", "2", "--workers", "2"]) == 0
    assert capsys.readouterr().out == plain


@pytest.mark.parametrize(
    ("struct", "name"), [(HttpSettings, "PORT"), (Settings, "DEVICE"), (Settings, "MEMORY_PER_WORKER")]
)
def test_a_bad_variable_is_named(monkeypatch, struct, name):
    monkeypatch.setenv(f"WORKERPOOL_{name}", "service:80")
    with pytest.raises(SetupError, match=f"WORKERPOOL_{name}"):
        parsed(struct)


def test_an_unknown_command(capsys):
    assert main(["sya"]) == 2
    assert "say" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["--prot", 1], "--prot"),
        (["--workers", 0], "--workers"),
        (["--host", "0.0.0.0"], "--api_key"),
        (["--api_key", ""], "--api_key"),
        (["--cors_origin", "example.com"], "https://"),
        (["--voice", "nobody"], "hazel"),
        (["--concurrent", 8], "--test"),
        (["--test", "--url", "127.0.0.1:0", "--ddpm_steps", 5], "--ddpm_steps"),
    ],
)
def test_a_mistake_is_one_line(words, hint):
    done = workerpool(*words)
    [line] = done.stderr.splitlines()
    assert (done.returncode, hint in line) == (2, True)


def test_a_port_in_use_is_found_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = workerpool("--port", taken.getsockname()[1])
    [line] = done.stderr.splitlines()
    assert (done.returncode, "in use" in line) == (2, True)


def test_workers_that_cannot_start_end_the_daemon(tmp_path):
    done = workerpool("--port", 0, "--model", tmp_path)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("workerpool: A worker cannot start")
    assert "Traceback" not in done.stderr
