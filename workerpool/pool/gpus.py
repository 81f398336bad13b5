"""Which GPUs `--device auto` takes. The front imports no torch, so a short-lived process asks for it."""

import logging
import subprocess
import sys

import msgspec

from workerpool.errors import one_line
from workerpool.messages import Card
from workerpool.pool.process import worker_environment
from workerpool.settings import Settings

log = logging.getLogger("workerpool")

PROBE_COMMAND = (sys.executable, "-P", "-m", "workerpool.engine.runtime.device")
PROBE_SECONDS = 120


def installed_gpus() -> list[str]:
    """The names of this machine's NVIDIA cards, whether or not torch can see them."""
    command = ("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def gpus_for_auto(settings: Settings) -> list[str]:
    """Most free memory first. If empty, each worker chooses, and says why if it takes the CPU."""
    is_lone_worker = settings.workers == 1 and not settings.prefill_workers
    if settings.device != "auto" or settings.ray or settings.model == "piper" or is_lone_worker:
        return []
    if len(installed_gpus()) < 2:  # Asking torch takes seconds.
        return []
    try:
        probe = subprocess.run(
            PROBE_COMMAND,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_SECONDS,
            check=True,
            env=worker_environment(),
        )
        last_line = probe.stdout.strip().rpartition(b"\n")[2]  # A library may have printed too.
        cards = msgspec.json.decode(last_line, type=list[Card])
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
        log.warning("--device auto takes one GPU, since they could not be listed (%s); name them", one_line(error))
        return []
    usable = [card for card in cards if not card.problem]
    for card in cards:
        if card.problem and usable:
            log.warning("--device auto cannot use %s: %s", card.device, card.problem)
    # With --workers each worker must start, so skip full cards now. Without it, one that fails is left out later.
    return [card.device for card in (_with_room(usable) if settings.workers else usable)]


def _with_room(cards: list[Card]) -> list[Card]:
    """A card is nearly full if over half of it is taken, and half of another would give a worker more."""
    most_free = max((card.free for card in cards), default=0)
    full = [card for card in cards if card.free < min(card.total, most_free) / 2]
    for card in full:
        log.warning("--device auto passes over %s: only %.1f GiB of it is free", card.device, card.free / 1024)
    return [card for card in cards if card not in full]
