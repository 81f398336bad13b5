"""The device that a worker runs on. Run as a program, it tells the front which cards can be used."""

import logging
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from workerpool.engine.runtime.host import usable_memory
from workerpool.errors import SetupError, one_line
from workerpool.messages import Card

log = logging.getLogger("workerpool")

OLDEST_FOR_MPS = "2.13"  # torch compares its version with a string by number.
OTHER_BUILD = "install another build of torch (see pytorch.org/get-started)"


def choose_device(name: str) -> torch.device:
    if name == "auto":
        device = _best_device()
    elif problem := problem_with(device := torch.device("cuda:0" if name == "cuda" else name)):
        raise SetupError(f"--device {name}: {problem}, or try --device cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new shape, and every prompt is one.
    return device


def problem_with(device: torch.device) -> str | None:
    """Why torch cannot use it, and what to do about that."""
    if device.type == "cuda":
        return _cuda_problem(device)
    if device.type == "mps" and not torch.backends.mps.is_available():
        return "torch sees no such device; use a Mac with Apple silicon"
    if device.type == "mps" and torch.__version__ < OLDEST_FOR_MPS:
        return f"MPS needs torch {OLDEST_FOR_MPS}, and this is {torch.__version__}; upgrade torch"
    return None


def wait_for(device: torch.device) -> float:
    """The time at which the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.monotonic()


def mean_seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The time of one run, until the device has finished it. The repeats are queued with no wait between."""
    began = wait_for(device)
    for _ in range(repeats):
        work()
    return (wait_for(device) - began) / repeats


def total_and_free_memory(device: torch.device) -> tuple[int, int]:
    """Only a card says what is free. A host's memory counts as all free, since the system can drop its caches."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total, free
    total = torch.mps.recommended_max_memory() if device.type == "mps" else usable_memory()
    return total, total


def _best_device() -> torch.device:
    for name in ["mps"] if torch.backends.mps.is_available() else [card.device for card in _cards()]:
        if not (problem := problem_with(device := torch.device(name))):
            return device
        log.warning("--device auto cannot use %s: %s", device, problem)
    return torch.device("cpu")


def _cards() -> list[Card]:
    """Most free memory first. If there is a driver but torch sees no card, cuda:0 is listed, to be diagnosed."""
    has_driver = bool(shutil.which("nvidia-smi") or any(Path("/dev").glob("nvidia[0-9]*")))
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    count = torch.cuda.device_count() or int(has_driver and not is_hidden)
    memory = _free_and_total_mib(count) if count > 1 else {}
    cards = [Card(f"cuda:{index}", *memory.get(index, (0, 0))) for index in range(count)]
    return sorted(cards, key=lambda card: -card.free)


def _free_and_total_mib(count: int) -> dict[int, tuple[int, int]]:
    """From nvidia-smi, since torch would take memory on each card that it asked. The two number cards differently."""
    command = ("nvidia-smi", "--query-gpu=uuid,memory.free,memory.total", "--format=csv,noheader,nounits")
    try:
        table = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        indices = {str(torch.cuda.get_device_properties(index).uuid): index for index in range(count)}
    except (OSError, subprocess.SubprocessError, RuntimeError):
        return {}
    rows = re.findall(r"GPU-(\S+), (\d+), (\d+)", table)
    return {indices[uuid]: (int(free), int(total)) for uuid, free, total in rows if uuid in indices}


def _cuda_problem(device: torch.device) -> str | None:
    version = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        return f"{version} is built without CUDA; {OTHER_BUILD}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = one_line(error).partition(" Please ")[0]  # Several lines of advice follow.
        if "too old" in cause:
            return f"{version} needs a driver for CUDA {torch.version.cuda} ({cause}); update it, or {OTHER_BUILD}"
        return f"CUDA does not start ({cause}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if device.index >= (count := torch.cuda.device_count()):
        return f"{version} sees {count} CUDA devices; check the number and CUDA_VISIBLE_DEVICES"
    try:
        torch.ones(1, device=device).item()  # Only running a kernel shows that this build has code for the card.
    except RuntimeError as error:
        name, cause = torch.cuda.get_device_name(device), str(error).partition("\n")[0]
        if "no kernel image" not in cause:
            return f"the {name} runs nothing ({cause}); see in nvidia-smi what else is using it"
        major, minor = torch.cuda.get_device_capability(device)
        built = ", ".join(torch.cuda.get_arch_list())
        return f"the {name} is sm_{major}{minor}, and {version} is built for {built}; {OTHER_BUILD}"
    return None


if __name__ == "__main__":
    probed = [msgspec.structs.replace(card, problem=problem_with(torch.device(card.device))) for card in _cards()]
    print(msgspec.json.encode(probed).decode())
