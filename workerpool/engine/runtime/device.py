"""The device that a worker runs on."""

import time

import torch

from workerpool.engine.runtime.host import usable_memory
from workerpool.errors import SetupError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device("cuda:0" if name == "cuda" else name)
    if device.type == "cuda":
        if device.index >= (count := torch.cuda.device_count()):
            raise SetupError(f"--device {name}: torch {torch.__version__} sees {count} CUDA devices; try --device cpu")
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new shape, and every prompt is one.
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise SetupError("--device mps: torch sees no such device; try --device cpu")
    return device


def wait_for(device: torch.device) -> float:
    """The time at which the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.monotonic()


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return torch.mps.recommended_max_memory() if device.type == "mps" else usable_memory()
