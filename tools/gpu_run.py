"""All the GPU tests, `workerpool check` and the benchmark beside upstream, in ten minutes and with no network.

    python -m tools.gpu_run gather    # Beforehand, with a network: packs what the host may lack into .offline/.
    python -m tools.gpu_run           # On the host, which needs only Python, torch, NumPy and Pillow.

It installs nothing. It exits 1 unless every stage passes in its time.
"""

import argparse
import contextlib
import lzma
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
ARCHIVE = ROOT / ".offline" / "packages.tar.xz"
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 35))]
# Upstream's own list has torch and a web demo. These are the others that its generate() imports.
UPSTREAM_NEEDS = ["transformers==4.51.3", "requests", "importlib_metadata", "psutil"]
UPSTREAM_ALONE = ["accelerate==1.6.0"]  # It would bring torch.
UNWANTED = ["numpy", "numpy.libs", "numpy-*", "hf_xet", "hf_xet-*", "bin"]
FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 7}]  # Far smaller than the wheels.


def gather(python: str) -> None:
    from huggingface_hub import hf_hub_download

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    ours = [name for name in project["project"]["dependencies"] if not name.startswith("torch")]
    ours += [name for name in project["dependency-groups"]["test"] if name.startswith(("pytest", "hypothesis"))]
    with tempfile.TemporaryDirectory() as scratch:

        def install(folder: str, *what: str | Path) -> None:
            flags = "--quiet", "--no-compile", "--no-warn-conflicts", "--only-binary=:all:", "--python-version", python
            platforms = (f"--platform={platform}" for platform in PLATFORMS)
            target = "--target", Path(scratch, folder)
            subprocess.run([sys.executable, "-m", "pip", "install", *flags, *platforms, *target, *what], check=True)
            for path in [path for pattern in UNWANTED for path in target[1].glob(pattern)]:
                shutil.rmtree(path)

        install("ours", *ours)
        install("upstream", *UPSTREAM_NEEDS)
        install("upstream", "--no-deps", *UPSTREAM_ALONE, "-r", ROOT / "tools" / "upstream-requirements.txt")
        for path in list(Path(scratch, "upstream").iterdir()):  # Upstream also sees our packages, after its own.
            if Path(scratch, "ours", path.name).exists() and not path.name.startswith(
                ("huggingface_hub", "tokenizers")
            ):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        hf_hub_download("openai-community/gpt2", "tokenizer.json", cache_dir=Path(scratch, "hub"))
        Path(scratch, "python").write_text(python)
        ARCHIVE.parent.mkdir(exist_ok=True)
        partial = ARCHIVE.with_suffix(".partial")
        with lzma.open(partial, "w", filters=FILTERS) as file, tarfile.open(fileobj=file, mode="w|") as archive:
            archive.add(scratch, ".")
        partial.replace(ARCHIVE)
    print(f"Wrote {ARCHIVE}, {ARCHIVE.stat().st_size / 2**20:.1f} MiB, for Python {python}")


class Stages:
    """Each has until its share of the whole time has passed, so what one does not use goes to the next."""

    def __init__(self, seconds: float, output: Path, environment: dict[str, str]) -> None:
        self._began, self._seconds, self._output, self._environment = time.monotonic(), seconds, output, environment
        self.outcomes: dict[str, str] = {}

    def start(self, name: str, *words: object) -> subprocess.Popen:
        with (self._output / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", *map(str, words)]
            options = {"cwd": ROOT, "env": self._environment, "start_new_session": True}
            return subprocess.Popen(command, stdout=log, stderr=log, **options)

    def finish(self, name: str, process: subprocess.Popen, share: float) -> None:
        try:
            status = process.wait(max(0, self._began + share * self._seconds - time.monotonic()))
            outcome = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "RAN OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With any daemon that it started.
            process.wait()
        self.outcomes[name] = outcome
        print(f"\n== {name}: {outcome}, at {time.monotonic() - self._began:.0f} s")
        print(*(self._output / f"{name}.log").read_text(errors="replace").splitlines()[-40:], sep="\n", flush=True)

    def run(self, name: str, share: float, *words: object) -> None:
        self.finish(name, self.start(name, *words), share)


def run(args: argparse.Namespace, scratch: Path) -> int:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(scratch / "ours")]),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_CACHE": str(scratch / "hub"),
        "HF_HUB_OFFLINE": "1",
        "USE_TORCH": "1",  # Or upstream's transformers would import the host's JAX and TensorFlow.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The host's own may not suit this pytest.
    }
    (output := args.output.resolve()).mkdir(parents=True, exist_ok=True)
    stages, weights = Stages(60 * args.minutes - 15, output, environment), scratch / "weights"
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(scratch, filter="data")
    if (scratch / "python").read_text() != (python := f"{sys.version_info.major}.{sys.version_info.minor}"):
        sys.exit(f"{ARCHIVE} is for another Python. Gather it again, with --python {python}")

    # Only these two run side by side. The others are timed.
    writing = stages.start("weights", "tools.random_model", weights, *["--small"] * args.small)
    files = [path for path in sorted((ROOT / "tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    plugins = "-p", "pytest_timeout", "-p", "xdist.plugin", "-n", min(8, os.cpu_count() // 2)
    stages.run("tests", 0.35, "pytest", "-q", "--tb=short", "-m", "gpu", *plugins, *files)
    stages.finish("weights", writing, 0.4)
    engine = "--device", args.device, "--model", weights, "--batch_per_worker", 8 if args.small else 256
    stages.run("check", 0.75, "workerpool", "check", *engine, "--json", output / "check.json")
    bench = "--device", args.device, "--weights", weights, "--upstream_packages", scratch / "upstream", "--no_profile"
    requests = "--requests", 1, 2 if args.small else 32, "--contenders", "vibevoice:bfloat16", "workerpool"
    stages.run("benchmark", 1, "tools.bench", *bench, *requests)
    print("", *(f"{name:10}{outcome}" for name, outcome in stages.outcomes.items()), f"Logs are in {output}", sep="\n")
    return int(set(stages.outcomes.values()) != {"passed"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", nargs="?", choices=["gather"])
    parser.add_argument("--python", default="3.12", help="the host's version, for gather (default: 3.12)")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu", help="for logs (default: build/gpu)")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--device", default="cuda", help="cpu tries this command out, and skips the tests")
    parser.add_argument("--small", action="store_true", help="a scaled-down model and small batches")
    args = parser.parse_args()
    if args.step == "gather":
        gather(args.python)
        return 0
    if not ARCHIVE.exists():
        sys.exit(f"{ARCHIVE} is missing. Where there is a network, run: python -m tools.gpu_run gather")
    with tempfile.TemporaryDirectory() as scratch:
        return run(args, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
