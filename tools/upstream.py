"""Runs Microsoft's `vibevoice` package in its own environment, which is made on first use."""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
ENVIRONMENT = ROOT / ".venv-upstream"
REQUIREMENTS = ROOT / "tools" / "upstream-requirements.txt"


def python() -> Path:
    interpreter, stamp = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed.txt"
    if not stamp.exists() or stamp.read_text() != REQUIREMENTS.read_text():
        print(f"Installing upstream in {ENVIRONMENT}", file=sys.stderr)
        venv.create(ENVIRONMENT, with_pip=True)
        install = ["install", "--quiet", "--no-compile", "-r", REQUIREMENTS, "-c", ROOT / "constraints.txt"]
        subprocess.run([interpreter, "-m", "pip", *install], check=True)
        stamp.write_text(REQUIREMENTS.read_text())
    return interpreter


def speak(model: str, cases: list[dict], folder: Path, dtype: str, device: str, steps: int | None) -> list[np.ndarray]:
    """Upstream's audio for each parity case, as floats, stopping after `steps` tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        task = {"model": model, "cases": cases, "folder": str(folder), "dtype": dtype, "device": device, "steps": steps}
        command = [python(), "-m", "tools.peers.oracle", Path(scratch, "audio.npz")]
        subprocess.run(command, input=json.dumps(task), text=True, check=True, cwd=ROOT)
        with np.load(Path(scratch, "audio.npz")) as audio:
            return [audio[case["name"]] for case in cases]
