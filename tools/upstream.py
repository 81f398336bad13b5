"""Runs Microsoft's `vibevoice` package in its own environment, which is made on first use."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
ENVIRONMENT = ROOT / ".venv-upstream"
REQUIREMENTS = ROOT / "tools" / "upstream-requirements.txt"
CHECKOUT_HELP = "a checkout of github.com/microsoft/VibeVoice at e73d1e1, since its package lacks the Realtime model"


def python() -> Path:
    interpreter, stamp = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed.txt"
    if not stamp.exists() or stamp.read_text() != REQUIREMENTS.read_text():
        print(f"Installing upstream in {ENVIRONMENT}", file=sys.stderr)
        venv.create(ENVIRONMENT, with_pip=True)
        install = ["install", "--quiet", "--no-compile", "-r", REQUIREMENTS, "-c", ROOT / "constraints.txt"]
        subprocess.run([interpreter, "-m", "pip", *install], check=True)
        stamp.write_text(REQUIREMENTS.read_text())
    return interpreter


def checkout(name: str) -> Path:
    """The type of a flag that names a checkout of upstream's repository."""
    if not Path(name, "vibevoice", "modular", "modeling_vibevoice_streaming_inference.py").is_file():
        raise argparse.ArgumentTypeError(f"give {CHECKOUT_HELP}")
    return Path(name).resolve()


def run(peer: str, task: dict, output: Path, checkout: Path | None = None) -> None:
    """Run a module of tools/peers, on the checkout's code if one is given."""
    env = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    command = [python(), "-m", f"tools.peers.{peer}", output]
    subprocess.run(command, input=json.dumps(task), text=True, check=True, cwd=ROOT, env=env)


def speak(
    model: str,
    cases: list[dict],
    folder: Path,
    dtype: str,
    device: str,
    steps: int | None,
    checkout: Path | None = None,
) -> list[np.ndarray]:
    """Upstream's audio for each parity case, as floats, stopping after `steps` tokens. Realtime needs the checkout."""
    with tempfile.TemporaryDirectory() as scratch:
        task = {"model": model, "cases": cases, "folder": str(folder), "dtype": dtype, "device": device, "steps": steps}
        run("realtime" if checkout else "oracle", task, Path(scratch, "audio.npz"), checkout)
        with np.load(Path(scratch, "audio.npz")) as audio:
            return [audio[case["name"]] for case in cases]
