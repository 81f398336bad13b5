"""Set up a private environment in .venv, then serve or test. It needs only Python.

python3 run.py [FLAGS]      run `workerpool FLAGS`; with none, serve
python3 run.py test [ARGS]  run the tests in parallel, or else with these arguments for pytest
python3 run.py install      set up for development: every extra, the tests and the linters
"""

from __future__ import annotations  # So that an old Python gets as far as our message.

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)  # As in pyproject.toml. Our torch has no later build.
ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = str(ENVIRONMENT / "bin" / "python")
IN_PARALLEL = ["-n", "logical", "--maxprocesses", "4", "--dist", "loadfile", "--no-loadscope-reorder"]
NOT_FETCHED = 3
FETCH = f"""
from workerpool.errors import SetupError
from workerpool.model.hub import NotDownloaded
from workerpool.model.source import open_model
from workerpool.settings import Settings
try:
    open_model(Settings().model)
except NotDownloaded as error:
    print(error, file=__import__("sys").stderr)
    raise SystemExit({NOT_FETCHED})
except SetupError:
    pass  # The command will meet it too, and say so.
"""


def install(*wanted: str) -> None:
    inputs = repr(wanted).encode() + (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes()
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(inputs).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", file=sys.stderr)
    if not (ENVIRONMENT / "bin" / "pip").exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    for arguments in (["pip>=25.1"], ["-c", "constraints.txt", "-e", *wanted]):
        if subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *arguments], cwd=ROOT).returncode:
            sys.exit("The installation failed; pip's reason is above.")
    stamp.touch()


def with_a_model(flags: list[str]) -> list[str]:
    """The default model, or Piper if that cannot be downloaded, so that a first run always speaks."""
    names = {flag.partition("=")[0] for flag in flags}
    variables = ["model", "ray", "url"] if flags[:1] == ["say"] or "--test" in flags else ["model", "ray"]
    names |= {f"--{name}" for name in variables if os.environ.get(f"WORKERPOOL_{name.upper()}")}
    chosen = names & {"--model", "--url", "--ray", "--help", "-h"}
    if not chosen and flags[:1] not in (["voices"], ["plan"], ["unit"]):
        if subprocess.run([PYTHON, "-c", FETCH]).returncode != NOT_FETCHED:
            return flags
        print(
            "The VibeVoice weights cannot be fetched, so this run uses the small Piper engine (GPL) instead. "
            "It speaks the bundled voices and cannot clone.",
            file=sys.stderr,
        )
        flags = [*flags, "--model", "piper"]
    if {"piper", "--model=piper"} & {*flags, os.environ.get("WORKERPOOL_MODEL")}:
        install(".[piper]")
    return flags


def check_python() -> None:
    """pip would search through every old release of torch, and then fail with pages of output."""
    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        oldest, newest, this = (f"{v[0]}.{v[1]}" for v in (OLDEST_PYTHON, NEWEST_PYTHON, sys.version_info))
        sys.exit(f"workerpool and torch need Python {oldest} to {newest}, not {this}. Try `python{newest} run.py`.")


def main(arguments: list[str]) -> None:
    check_python()
    if arguments[:1] in (["test"], ["install"]):
        install(".[otel,piper,ray,whisper,wyoming]", "--group", "test", "--group", "lint")
        if arguments[0] == "test":
            os.chdir(ROOT)
            os.execv(PYTHON, [PYTHON, "-m", "pytest", *(arguments[1:] or IN_PARALLEL)])
    else:
        install(".")
        os.execv(PYTHON, [PYTHON, "-m", "workerpool", *with_a_model(arguments)])


if __name__ == "__main__":
    main(sys.argv[1:])
