"""Set up a private environment in .venv, then serve or test. It needs only Python 3.11.

python3 run.py [FLAGS]      run `workerpool FLAGS`; with none, serve
python3 run.py test [ARGS]  run the tests in parallel, or else with these arguments for pytest
python3 run.py install      set up for development: every extra, the tests and the linters
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = str(ENVIRONMENT / "bin" / "python")
IN_PARALLEL = ["-n", "logical", "--maxprocesses", "4", "--dist", "loadfile", "--no-loadscope-reorder"]
NOT_FETCHED = 3
FETCH = f"""
from workerpool.errors import SetupError
from workerpool.model.source import open_model
from workerpool.settings import Settings
try:
    open_model(Settings().model)
except SetupError as error:
    print(error, file=__import__("sys").stderr)
    raise SystemExit({NOT_FETCHED})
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
    """The default model if it can be had, and otherwise Piper, so that a first run always speaks."""
    names = {flag.partition("=")[0] for flag in flags}
    chosen = "WORKERPOOL_MODEL" in os.environ or names & {"--model", "--url", "--ray", "--help", "-h"}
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


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs before anything has checked
        sys.exit("workerpool needs Python 3.11 or later.")
    if arguments[:1] in (["test"], ["install"]):
        install(".[otel,piper,ray]", "--group", "test", "--group", "lint")
        if arguments[0] == "test":
            os.chdir(ROOT)
            os.execv(PYTHON, [PYTHON, "-m", "pytest", *(arguments[1:] or IN_PARALLEL)])
    else:
        install(".")
        os.execv(PYTHON, [PYTHON, "-m", "workerpool", *with_a_model(arguments)])


if __name__ == "__main__":
    main(sys.argv[1:])
