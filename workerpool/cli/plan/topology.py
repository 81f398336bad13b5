"""What a topology file holds, and the mistakes that it can make. Each error names its entry."""

import contextlib
import ipaddress
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from workerpool.errors import SetupError
from workerpool.http.settings import is_loopback
from workerpool.messages import Role
from workerpool.settings import Count

T = TypeVar("T")

Port = Annotated[int, Meta(ge=1, le=65535)]

RAY_WORKER_PORTS = range(10_001, 20_000)

_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,62}", re.ASCII)  # It goes into unit names and haproxy.cfg as it is.
_DNS_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]*")
_DEVICE = re.compile(r"cpu|mps|cuda:(0|[1-9][0-9]*)")


class Entry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Host(Entry, frozen=True, kw_only=True):
    address: str
    cores: Count | None = None
    devices: dict[str, str] = {}  # Each with its memory.


class Front(Entry, frozen=True, kw_only=True):
    host: str
    port: Port


class Workers(Entry, frozen=True, kw_only=True):
    host: str
    devices: Annotated[list[str], Meta(min_length=1)]
    role: Role = "direct"
    per_device: Annotated[int, Meta(ge=1, le=1024)] = 1
    front: str | None = None
    spare: bool = False  # Room on Ray for the workers of a lost node.


class Proxy(Entry, frozen=True, kw_only=True):
    host: str
    port: Port = 8000
    bind: str | None = None


class Ray(Entry, frozen=True, kw_only=True):
    head: str
    port: Port = 6379
    token_file: str = "/etc/workerpool/ray_token"


class Topology(Entry, frozen=True, kw_only=True):
    hosts: dict[str, Host]
    fronts: Annotated[dict[str, Front], Meta(min_length=1)]
    workers: dict[str, Workers]
    proxy: Proxy | None = None
    ray: Ray | None = None
    policy: Literal["least_loaded", "round_robin"] = "least_loaded"
    python: str | None = None
    api_key_file: str | None = None
    settings: dict[str, Any] = {}

    def front_of(self, workers: Workers) -> str | None:
        """An entry need not name its front when only one can reach it."""
        near = [name for name, front in self.fronts.items() if self.ray or front.host == workers.host]
        return None if workers.spare else workers.front or (near[0] if len(near) == 1 else None)

    def seats(self, *, front: str | None = None, host: str | None = None) -> list["Seat"]:
        return [
            Seat(name, workers.host, device, workers.role, self.front_of(workers))
            for name, workers in self.workers.items()
            if front in (None, self.front_of(workers)) and host in (None, workers.host)
            for _ in range(workers.per_device)
            for device in workers.devices
        ]

    def listens_on(self, front: Front) -> str:
        """Behind a proxy on its own host, a front need not be seen from outside."""
        return "127.0.0.1" if self.proxy and self.proxy.host == front.host else self.hosts[front.host].address

    def binds(self, proxy: Proxy) -> str:
        return proxy.bind or self.hosts[proxy.host].address


class Seat(msgspec.Struct, frozen=True):
    """The place of one worker."""

    entry: str
    host: str
    device: str
    role: Role
    front: str | None


def read_topology(path: Path) -> Topology:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise SetupError(f"cannot read it: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"it is not TOML: {error}") from None
    # One by one, since msgspec does not say under which key of a table it met a fault.
    for section, kind in ("hosts", Host), ("fronts", Front), ("workers", Workers):
        for name, entry in table[section].items() if isinstance(table.get(section), dict) else ():
            if not _NAME.fullmatch(name):
                raise SetupError(f"{section}: {name!r} cannot be a name; use letters, digits, dashes and underscores")
            _convert(entry, kind, f"{section}.{name}")
    topology = _convert(table, Topology)
    for check in _check_paths, _check_hosts, _check_workers, _check_roles, _check_ports:
        check(topology)
    return topology


@contextlib.contextmanager
def naming(entry: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{entry}: {error.message.removeprefix('--')}") from None


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _convert(value: object, kind: type[T], entry: str = "") -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        where = (entry + path.rstrip("`")).lstrip(".")
        raise SetupError(f"{where}: {problem}" if where else problem) from None


def _check_known(entry: str, kind: str, name: str, known: Mapping[str, object]) -> None:
    if name not in known:
        raise SetupError(f"{entry}: there is no {kind} {name!r}; the choices are {', '.join(known) or 'none'}")


def _check_address(entry: str, address: str) -> None:
    with contextlib.suppress(ValueError):
        if "%" not in str(ipaddress.ip_address(address)):
            return
    if not _DNS_NAME.fullmatch(address):
        raise SetupError(f"{entry}: {address!r} is neither an IP address nor a host name")


def _check_paths(topology: Topology) -> None:
    if topology.python is not None and not topology.python.startswith("/"):
        raise SetupError("python: give the absolute path that it has on every host")
    # Outside systemd, a front is given the folder, and looks for this name in it.
    if topology.api_key_file is not None and not re.fullmatch(r"(/.*)?/api_key", topology.api_key_file):
        raise SetupError("api_key_file: give an absolute path that ends in /api_key")
    if topology.ray and not re.fullmatch(r"/[\w./-]+", topology.ray.token_file, re.ASCII):
        raise SetupError("ray.token_file: give an absolute path of letters, digits, dots, dashes and underscores")


def _check_hosts(topology: Topology) -> None:
    owners: dict[str, str] = {}
    for name, host in topology.hosts.items():
        _check_address(f"hosts.{name}", host.address)
        if (owner := owners.setdefault(host.address.lower(), name)) != name:
            raise SetupError(f"hosts.{name}: hosts.{owner} has the address {host.address} too; list a machine once")
        if is_loopback(host.address) and len(topology.hosts) > 1:
            raise SetupError(f"hosts.{name}: other hosts cannot reach {host.address}; give its network address")
        for device in host.devices:
            if not _DEVICE.fullmatch(device):
                raise SetupError(f"hosts.{name}: the device {device!r} is not cpu, mps or cuda:N")
    for name, front in topology.fronts.items():
        _check_known(f"fronts.{name}", "host", front.host, topology.hosts)
    if topology.ray:
        _check_known("ray", "host", topology.ray.head, topology.hosts)
    if topology.proxy:
        _check_known("proxy", "host", topology.proxy.host, topology.hosts)
        _check_address("proxy", topology.binds(topology.proxy))


def _check_workers(topology: Topology) -> None:
    for name, workers in topology.workers.items():
        entry = f"workers.{name}"
        _check_known(entry, "host", workers.host, topology.hosts)
        for device in workers.devices:
            _check_known(entry, "device", device, topology.hosts[workers.host].devices)
        if workers.spare:
            if workers.front or not topology.ray:
                raise SetupError(f"{entry}: a spare needs [ray], and belongs to no front")
        elif (front := topology.front_of(workers)) is None:
            raise SetupError(f'{entry}: say which front they work for, as in front = "{next(iter(topology.fronts))}"')
        else:
            _check_known(entry, "front", front, topology.fronts)
            if not topology.ray and topology.fronts[front].host != workers.host:
                raise SetupError(f"{entry}: fronts.{front} is on another host; move one of them, or add [ray]")


def _check_roles(topology: Topology) -> None:
    for front in topology.fronts:
        entries = {seat.role: f"workers.{seat.entry}" for seat in topology.seats(front=front)}
        if not entries:
            raise SetupError(f"fronts.{front}: it has no workers; give it an entry under [workers]")
        if "prefill" in entries and "decode" not in entries:
            raise SetupError(f"{entries['prefill']}: fronts.{front} has no decode workers to take their KV; add some")
        if "decode" in entries and "prefill" not in entries:
            raise SetupError(f"{entries['decode']}: fronts.{front} has no prefill workers; add some, or use direct")
        if "direct" in entries and len(entries) > 1:
            raise SetupError(f"{entries['direct']}: fronts.{front} has prefill workers, so make these decode")


def _check_ports(topology: Topology) -> None:
    users = [(f"fronts.{name}", front.host, front.port) for name, front in topology.fronts.items()]
    users += [("proxy", topology.proxy.host, topology.proxy.port)] if topology.proxy else []
    users += [("ray", topology.ray.head, topology.ray.port)] if topology.ray else []
    owners: dict[tuple[str, int], str] = {}
    for entry, host, port in users:
        if (owner := owners.setdefault((host, port), entry)) != entry:
            raise SetupError(f"{entry}: {owner} has port {port} of {host} too; choose another")
        if topology.ray and port in RAY_WORKER_PORTS:
            raise SetupError(f"{entry}: Ray keeps ports 10001 to 19999 for itself; choose another")
