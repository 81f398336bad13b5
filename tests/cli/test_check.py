import importlib.util
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import workerpool
from tools import parity_cases
from workerpool.cli import main
from workerpool.cli.check.words import word_errors


def check(*flags, cwd=None, **environment):
    command = [sys.executable, "-m", "workerpool", "check", "--device", "cpu", "--batch_per_worker", 4, *flags]
    env = os.environ | {"HF_HUB_OFFLINE": "1", **environment}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=env)


def figures(path):
    found = json.loads(path.read_text())
    assert list(found) == ["ok", "parts", "frames"]
    assert all(list(part) == ["name", "db"] and math.isfinite(part["db"]) for part in found["parts"])
    assert all(list(frame) == ["rows", "ms", "limit_ms"] and min(frame.values()) > 0 for frame in found["frames"])
    return found


@pytest.mark.compiler
@pytest.mark.parametrize(
    "model", [parity_cases.CHECKPOINT, parity_cases.REALTIME_CHECKPOINT], ids=["longform", "realtime"]
)
def test_it_passes_with_no_voice_and_no_network(model, tmp_path):
    done = check("--model", model, "--json", tmp_path / "check.json")
    assert done.returncode == 0, done.stdout + done.stderr
    found = figures(tmp_path / "check.json")
    assert found["ok"] is True
    assert {"diffusion head", "decoder"} < {part["name"] for part in found["parts"]}
    assert all(part["db"] > 90 and part["name"] in done.stdout for part in found["parts"])
    assert [frame["rows"] for frame in found["frames"]] == [1, 4]
    assert "torch 2." in done.stdout and "compiled; kernels" in done.stdout


@pytest.mark.compiler
def test_a_kernel_that_is_wrong_only_on_long_branches_fails(tmp_path):
    """Start-up tries short ones, so it keeps this kernel."""
    shutil.copytree(Path(workerpool.__file__).parent, tmp_path / "workerpool")
    source = tmp_path / "workerpool" / "model" / "kernels" / "attention.h"
    assert "table[index] *" in source.read_text()
    source.write_text(source.read_text().replace("table[index] *", "table[index % 16] *"))
    (compiler := tmp_path / "c++").write_text('#!/bin/sh\nexec c++ "$@" -O0\n')  # Optimising takes half a minute.
    compiler.chmod(0o755)
    flags = "--model", parity_cases.CHECKPOINT, "--json", "check.json"
    done = check(*flags, cwd=tmp_path, CXX=str(compiler), XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert done.returncode == 1, done.stdout + done.stderr
    assert [line.split("  ")[0] for line in done.stdout.splitlines() if "WRONG" in line] == ["language model"]
    assert figures(tmp_path / "check.json")["ok"] is False


def test_a_model_that_cannot_load_leaves_no_earlier_pass(tmp_path):
    (file := tmp_path / "check.json").write_text('{"ok": true}')
    done = check("--model", tmp_path, "--json", file)
    assert (done.returncode, done.stdout) == (2, "")
    assert "config.json cannot be read" in done.stderr and "Traceback" not in done.stderr
    assert figures(file)["ok"] is False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--json /nowhere/check.json", "--json: cannot write"),
        ("--ray auto", "run it on a node"),
        ("--model piper", "give it --words"),
        ("--whisper openai/whisper-tiny", "is for --words"),
        ("--words", "pip install '.[whisper]'"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(flags, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["check", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("heard", "errors"), [("a b c", 0), ("a c", 1), ("a x c d", 2), ("", 3), ("b c a", 2)])
def test_word_errors(heard, errors):
    assert word_errors(["a", "b", "c"], heard.split()) == errors


def test_whisper_understands_an_engine_that_really_speaks():
    for extra in "piper", "transformers":
        if not importlib.util.find_spec(extra):
            pytest.skip(f"needs {extra}")
    done = check("--model", "piper", "--words", "--whisper", "openai/whisper-tiny", HF_HUB_OFFLINE="0")
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"Word error rate: .*% \((\d+) of 202 words\)", done.stdout)[1]) < 50
