"""The processes that a topology needs, in the order in which to start them."""

import json
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from workerpool.cli.flags import changed_flags
from workerpool.cli.plan import shares
from workerpool.cli.plan.topology import Proxy, Ray, Topology, endpoint, naming
from workerpool.cli.systemd import KEYS_GROUP, linked_from, render_server_unit, render_unit, this_python, weight_folders
from workerpool.errors import SetupError
from workerpool.http.settings import HttpSettings, is_loopback
from workerpool.settings import Settings, convert_flags

# Flags that follow from other entries.
PLANNED = {"workers", "prefill_workers", "device", "policy", "ray", "ray_cpus", "ray_roles", "host", "port"}
GROUPS = ("video",)  # The hosts are not known here, and some have no `render`.
LONGEST_REQUEST_SECONDS = 12 * 3600
# Ray sends one report even with statistics off; an empty URL stops it.
RAY_VARIABLES = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
# A front finds its Ray node through sockets in RAY_TMPDIR. Each unit has a /tmp of its own, but they share the cache.
RAY_IN_UNITS = """
[Service]
LoadCredential=ray_token:{token_file}
Environment={variables}
Environment=RAY_AUTH_TOKEN_PATH=%d/ray_token RAY_TMPDIR=%C/workerpool
"""


@dataclass(frozen=True)
class Service:
    name: str
    host: str
    command: list[str]
    shell_environment: dict[str, str]
    unit: str


def plan_services(topology: Topology, proxy_file: Path) -> list[Service]:
    settings, http = common_settings(topology)
    shares.check_devices(topology, settings)
    services = []
    if ray := topology.ray:
        used = [ray.head, *(seat.host for seat in topology.seats()), *(f.host for f in topology.fronts.values())]
        services += [_ray_node(topology, ray, host, settings) for host in dict.fromkeys(used)]
    services += [_front(topology, name, settings, http) for name in topology.fronts]
    if ray:
        services = [_on_ray(service, ray) for service in services]
    if topology.proxy:
        services.append(_proxy(topology, topology.proxy, proxy_file))
    return services


def common_settings(topology: Topology) -> tuple[Settings, HttpSettings]:
    """The [settings] table, checked as a front will check it."""
    given = topology.settings
    with naming("settings"):
        if "api_key" in given:
            raise SetupError("every user can read commands and units; put the key in a file, and give api_key_file")
        if planned := sorted(PLANNED & given.keys()):
            raise SetupError(f"{planned[0]} follows from the other entries; drop it here")
        of_http = {name: value for name, value in given.items() if name in HttpSettings.__struct_fields__}
        settings = Settings.checked(policy=topology.policy, **{name: given[name] for name in given.keys() - of_http})
        http = convert_flags(of_http, HttpSettings)
        for name in "model", "voice", "voices", "lexicon":
            path = getattr(settings, name) or "/"
            if path.startswith((".", "~")) or (name in ("voices", "lexicon") and not path.startswith("/")):
                raise SetupError(f"{name} is read on other hosts, by another user; give an absolute path")
        if any(path.startswith((".", "~")) for path in settings.adapters.values()):
            raise SetupError("lora is read on other hosts, by another user; give an absolute path")
        if http.api_keys and not http.api_keys.startswith("/"):
            raise SetupError("api_keys is read on other hosts, by another user; give an absolute path")
        if http.wyoming_port and len({front.host for front in topology.fronts.values()}) < len(topology.fronts):
            raise SetupError("two fronts on one host cannot share wyoming_port; drop it")
    listeners = {f"fronts.{name}": topology.listens_on(front) for name, front in topology.fronts.items()}
    listeners |= {"proxy": topology.binds(topology.proxy)} if topology.proxy else {}
    for entry, address in listeners.items():
        if not (is_loopback(address) or topology.api_key_file or http.api_keys or http.allow_anonymous):
            raise SetupError(f"{entry}: {address} lets other machines in; give api_key_file, or set allow_anonymous")
    return settings, http


def _front(topology: Topology, name: str, settings: Settings, http: HttpSettings) -> Service:
    front = topology.fronts[name]
    seats = sorted(topology.seats(front=name), key=lambda seat: seat.role == "prefill")  # As a front deals them out.
    prefill = sum(seat.role == "prefill" for seat in seats)
    settings = shares.with_memory(topology, settings, name)
    settings = msgspec.structs.replace(settings, workers=len(seats) - prefill, prefill_workers=prefill)
    python, environment, reads = _python(topology)
    if topology.ray:
        device, address = shares.kind(seats[0]), _ray_address(topology, topology.ray)
        settings = msgspec.structs.replace(
            settings, device=device, ray=address, ray_cpus=_ray_cpus(topology), ray_roles=True
        )
    else:
        devices = [seat.device for seat in seats]
        settings = msgspec.structs.replace(settings, device=",".join(devices if len(set(devices)) > 1 else devices[:1]))
        if "cpu" in devices:
            environment["OMP_NUM_THREADS"] = str(shares.threads(topology, front.host))
    http = msgspec.structs.replace(http, host=topology.listens_on(front), port=front.port)
    with naming(f"fronts.{name}"):
        http.check_wyoming()
    if topology.proxy and not (topology.api_key_file or http.api_keys) and is_loopback(http.host):
        # A keyless front on loopback answers only to names that it knows, and callers use the proxy's.
        public = {topology.hosts[topology.proxy.host].address, topology.binds(topology.proxy)} - {"0.0.0.0", "::"}
        names = (endpoint(address, topology.proxy.port) for address in sorted(public) if not is_loopback(address))
        http = msgspec.structs.replace(http, allowed_host=(*http.allowed_host, *names))
    command = [*python, "workerpool", *changed_flags(settings), *changed_flags(http)]
    text = render_server_unit(
        f"workerpool front {name}",
        command,
        settings,
        http,
        environment=environment,
        api_key_file=topology.api_key_file,
        reads=reads,
        groups=[*GROUPS, KEYS_GROUP] if http.api_keys else GROUPS,
        after=[f"workerpool-ray-{front.host}.service"] if topology.ray else [],  # The drain needs its node.
    )
    if topology.api_key_file:
        environment["CREDENTIALS_DIRECTORY"] = str(Path(topology.api_key_file).parent)
    return Service(f"workerpool-front-{name}", front.host, command, environment, text)


def _ray_node(topology: Topology, ray: Ray, host: str, settings: Settings) -> Service:
    """It offers a resource for each role, as many as the host has seats. A front's own host may offer nothing."""
    seats = topology.seats(host=host)
    gpus = sorted({int(seat.device.removeprefix("cuda:")) for seat in seats if shares.kind(seat) == "cuda"})
    head = ["--head", f"--port={ray.port}", "--include-dashboard=false"]
    python, environment, reads = _python(topology)
    command = [
        *(*python, "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"),
        *(head if host == ray.head else [f"--address={_ray_address(topology, ray)}"]),
        f"--node-ip-address={topology.hosts[host].address}",
        f"--num-cpus={len(seats) * _ray_cpus(topology)}",
        f"--num-gpus={len(gpus)}",
        f"--resources={json.dumps(Counter(seat.role for seat in seats))}",
    ]
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
    text = render_unit(
        f"workerpool Ray node {host}",
        command,
        notify=False,
        environment=environment,
        reads=[*reads, *weight_folders(settings)],
        links=[place for folder in weight_folders(settings) for place in linked_from(folder)],
        groups=GROUPS,
        low_port=ray.port < 1024,
    )
    return Service(f"workerpool-ray-{host}", host, command, environment, text)


def _on_ray(service: Service, ray: Ray) -> Service:
    variables = " ".join(f"{name}={value}" for name, value in RAY_VARIABLES.items())
    unit = service.unit + RAY_IN_UNITS.format(token_file=ray.token_file, variables=variables)
    environment = service.shell_environment | RAY_VARIABLES | {"RAY_AUTH_TOKEN_PATH": ray.token_file}
    return replace(service, shell_environment=environment, unit=unit)


def _proxy(topology: Topology, proxy: Proxy, file: Path) -> Service:
    program = (topology.python is None and shutil.which("haproxy")) or "/usr/sbin/haproxy"
    command = [program, "-W", "-db", "-f", str(file)]  # With -W it can reload without closing the port.
    text = render_unit(
        "workerpool proxy",
        command,
        notify=False,
        reads=[file],
        reloads=[[program, "-c", "-f", str(file)], ["/bin/sh", "-c", "kill -USR2 $MAINPID"]],
        drain_signal="SIGUSR1",  # SIGTERM would cut every connection.
        drain_seconds=LONGEST_REQUEST_SECONDS,
        low_port=proxy.port < 1024,
    )
    return Service("workerpool-proxy", proxy.host, command, {}, text)


def _python(topology: Topology) -> tuple[list[str], dict[str, str], list[Path]]:
    if topology.python:
        return [topology.python, "-P", "-m"], {}, [Path(topology.python).parent.parent]
    return this_python()


def _ray_address(topology: Topology, ray: Ray) -> str:
    return endpoint(topology.hosts[ray.head].address, ray.port)


def _ray_cpus(topology: Topology) -> int:
    """One figure must fit every host, since a lost worker may come back on any."""
    return min(filter(None, (shares.threads(topology, host) for host in topology.hosts)), default=1)
