"""How the workers of a topology divide each device's memory and each host's cores."""

import math
from collections import defaultdict

import msgspec

from workerpool.cli.plan.topology import Seat, Topology
from workerpool.errors import SetupError
from workerpool.settings import Settings, parse_size

USABLE = 0.9  # Of a device: what a lone front's workers would divide among themselves.


def check_devices(topology: Topology, settings: Settings) -> None:
    for (host, device), seats in _by_device(topology).items():
        entries = " and ".join(dict.fromkeys(f"workers.{seat.entry}" for seat in seats))
        problem, size = f"{entries}: {device} of {host} is oversubscribed", _memory(topology, seats[0])
        if len(seats) * (settings.memory_budget(size) or 0) > size:
            raise SetupError(
                f"{problem}: {len(seats)} x {settings.memory_per_worker} is more than its "
                f"{topology.hosts[host].devices[device]}; use fewer workers, or lower memory_per_worker"
            )
        if device == "cpu" and len(seats) > _cores(topology, host):
            raise SetupError(f"{problem}: {len(seats)} workers on {_cores(topology, host)} cores; use fewer workers")
    if topology.ray:
        first, *others = topology.seats()
        if odd := next((seat for seat in others if kind(seat) != kind(first)), None):
            raise SetupError(f"workers.{odd.entry}: on Ray, all workers use one kind of device; here, {kind(first)}")


def kind(seat: Seat) -> str:
    return seat.device.partition(":")[0]


def threads(topology: Topology, host: str) -> int | None:
    """For each of the host's CPU workers, if it has any."""
    workers = sum(seat.device == "cpu" for seat in topology.seats(host=host))
    return _cores(topology, host) // workers if workers else None


def with_memory(topology: Topology, settings: Settings, front: str) -> Settings:
    """A front divides a device among its own workers. Only the plan knows of other fronts', and must tell Ray."""
    shared = _by_device(topology).values()
    asked = settings.memory_per_worker
    if topology.ray and kind(topology.seats()[0]) == "cuda":
        most = max(map(len, shared))
        if asked is None:
            asked = _fraction(USABLE / most) if most > 1 else None
        elif settings.memory_fraction is None:  # Ray counts a GPU in fractions, and these must fit on every one.
            largest = max(_memory(topology, seats[0]) for seats in shared)
            asked = _fraction((settings.memory_budget(largest) or 0) / largest)
    elif not topology.ray and asked is None:
        own = [seats for seats in shared if any(seat.front == front for seat in seats)]
        if any(seat.front != front for seats in own for seat in seats):
            asked = _fraction(USABLE / max(map(len, own)))
    return msgspec.structs.replace(settings, memory_per_worker=asked)


def _fraction(share: float) -> str:
    return f"{max(math.floor(round(share * 10_000, 6)), 1) / 10_000:g}"


def _by_device(topology: Topology) -> dict[tuple[str, str], list[Seat]]:
    devices = defaultdict(list)
    for seat in topology.seats():
        devices[seat.host, seat.device].append(seat)
    return devices


def _memory(topology: Topology, seat: Seat) -> int:
    text = topology.hosts[seat.host].devices[seat.device]
    if not (size := parse_size(text)):
        raise SetupError(f"hosts.{seat.host}: the memory of {seat.device}, {text!r}, is not a size such as 80GiB")
    return size


def _cores(topology: Topology, host: str) -> int:
    if (cores := topology.hosts[host].cores) is None:
        raise SetupError(f"hosts.{host}: it has CPU workers, so give its physical cores, as in cores = 16")
    return cores
