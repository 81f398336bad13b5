"""Install the project in a clean environment outside the checkout, and speak from there with no network.

    python -m tests.check_install [--git] [--lowest] [--constraints constraints.txt]
                                  [--python PYTHON] [--tests [PATH ...]]

By default it builds a wheel, and installs it with the newest dependencies.
"""

import argparse
import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.support import READBACK, Daemon, heard

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TEXT = "Hello from a clean install."
EXTRAS_MODULES = ("opentelemetry", "piper", "ray", "onnxruntime", "transformers")
SHOWN = ("torch", "aiohttp", "numpy", "av")


def lower_bounds() -> dict[str, str]:
    extras = PROJECT["project"]["optional-dependencies"].values()
    requirements = PROJECT["project"]["dependencies"] + [each for extra in extras for each in extra]
    return dict(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups() for requirement in requirements)


def install(folder: Path, pins: dict[str, str], *arguments: str) -> None:
    (constraints := folder / "constraints.txt").write_text("".join(f"{name}=={pin}\n" for name, pin in pins.items()))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "-c", constraints, *arguments], check=True, cwd=folder)


def install_beside_torch(folder: Path, pins: dict[str, str], source: str) -> None:
    """pip never sees the requirement of torch, so it cannot replace a CPU build with gigabytes of CUDA."""
    install(folder, pins, source, "--no-deps")
    others = (each for each in PROJECT["project"]["dependencies"] if not each.startswith("torch"))
    install(folder, pins, *others, "--no-warn-conflicts")


def build_wheel(folder: Path) -> str:
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl")).as_uri()


def check_files(folder: Path) -> None:
    [packages] = folder.glob("lib/python*/site-packages")
    listing = subprocess.check_output(["git", "ls-files", "workerpool", "voices"], cwd=ROOT, text=True)
    files = ["py.typed", *(name.removeprefix("workerpool/") for name in listing.splitlines())]
    assert not (missing := [name for name in files if not (packages / "workerpool" / name).is_file()]), missing
    assert not (extra := [name for name in EXTRAS_MODULES if (packages / name).exists()]), extra
    print("With", *sorted(path.stem for name in SHOWN for path in packages.glob(f"{name}-*")))


def check_speech(folder: Path, mode: str) -> None:
    """Its home is empty, so the kernel is built and the model compiled as on a first start."""
    model, program = shutil.copytree(READBACK, folder / "model"), folder / "bin" / "workerpool"
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {name: str(folder / "home") for name in ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "HF_HOME")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "no_proxy": "127.0.0.1", "PYTHONPATH": ""}
        with Daemon(model=model, compiled=mode == "compiled", env=env, program=[program]) as daemon:
            assert daemon.health()["worker_states"][0]["mode"] == mode, daemon.log
            assert "WARNING" not in daemon.log, daemon.log
            assert b"<textarea" in daemon.call("/").body
            for name in "wav", "mp3":
                assert [text for _, text in heard(daemon.tts(TEXT, voice="rowan", format=name).body)] == [TEXT]
        say = [program, "say", TEXT, "--voice", "ivy", "--model", model, "--no_compile", "-o", "-"]
        assert [text for _, text in heard(subprocess.check_output(say, env=os.environ | env))] == [TEXT]
        hub.setblocking(False)
        try:
            hub.accept()
        except BlockingIOError:
            print(f"It speaks in the bundled voices, {mode}, and asks the hub for nothing.")
        else:
            sys.exit("A complete model folder made it call the hub.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--git", action="store_true", help="install the last commit from its git URL")
    parser.add_argument("--lowest", action="store_true", help="hold each dependency at its lower bound")
    parser.add_argument("--constraints", type=Path, help="a file of NAME==VERSION, which overrides --lowest")
    parser.add_argument("--python", type=Path, help="use this Python with the torch that it has, without compiling")
    parser.add_argument("--tests", nargs="*", metavar="PATH", help="then run these tests there, or all with the extras")
    args = parser.parse_args()
    pins = lower_bounds() if args.lowest else {}
    pins |= re.findall(r"(?m)^([\w-]+)==(\S+)", args.constraints.read_text()) if args.constraints else []
    with tempfile.TemporaryDirectory() as scratch:
        folder, shared = Path(scratch), ["--system-site-packages"] if args.python else []
        subprocess.run([args.python or sys.executable, "-m", "venv", "--without-pip", *shared, folder], check=True)
        name, url = PROJECT["project"]["name"], f"git+{ROOT.as_uri()}" if args.git else build_wheel(folder)
        os.chdir(folder)
        (install_beside_torch if args.python else install)(folder, pins, f"{name} @ {url}")
        check_files(folder)
        check_speech(folder, "eager" if args.python else "compiled")
        if args.tests is not None:
            extras = [] if args.tests else itertools.chain(*PROJECT["project"]["optional-dependencies"].values())
            install(folder, pins, *PROJECT["dependency-groups"]["test"], *extras, "--no-warn-conflicts", "--no-compile")
            pytest = [folder / "bin" / "python", "-m", "pytest", "-q", "-n", "2", "--dist", "loadfile", *args.tests]
            sys.exit(subprocess.run(pytest, cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
