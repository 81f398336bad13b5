"""`workerpool plan`: from a topology to the commands, units and proxy configuration that start it."""

import argparse
import shlex
from pathlib import Path
from typing import Annotated

import msgspec

from workerpool.cli.flags import add_flags, settings_from
from workerpool.cli.plan.haproxy import render_haproxy
from workerpool.cli.plan.services import Service, plan_services
from workerpool.cli.plan.topology import read_topology
from workerpool.errors import SetupError
from workerpool.settings import doc


class Plan(msgspec.Struct, frozen=True):
    out: Annotated[str | None, doc("Also write systemd units and haproxy.cfg in this folder.")] = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topology", metavar="TOPOLOGY.toml", type=Path, help="The hosts, fronts and workers.")
    add_flags(parser, Plan)


def run(args: argparse.Namespace) -> int:
    out = settings_from(args, Plan).out
    proxy_file = Path(out, "haproxy.cfg").absolute() if out else Path("haproxy.cfg")
    try:
        topology = read_topology(args.topology)
        services = plan_services(topology, proxy_file)
        files = {f"{service.name}.service": service.unit for service in services}
    except SetupError as error:
        raise SetupError(f"{args.topology}: {error}") from None
    notes = []
    if topology.ray:
        notes.append("Ray runs code for its callers, and does not encrypt. Keep it on a private network.")
        notes.append(
            f"First put one secret, as from `openssl rand -hex 32`, in {topology.ray.token_file} on each host."
        )
    if len({front.host for front in topology.fronts.values()}) > 1:
        notes.append("The fronts share voices only if their voice folder is one network mount.")
    if topology.proxy:
        files[proxy_file.name] = render_haproxy(topology, topology.proxy)
        notes.append("Reload the proxy with SIGUSR2, and stop it with SIGUSR1. Both let its requests finish.")
    if out:
        _write(Path(out), files)
    elif topology.proxy:
        notes.append("Add --out DIR to write haproxy.cfg.")
    print(*(f"# {note}" for note in notes), *map(_paragraph, services), sep="\n")
    return 0


def _paragraph(service: Service) -> str:
    variables = [f"{name}={value}" for name, value in service.shell_environment.items()]
    words = ["env", *variables, *service.command] if variables else service.command
    return f"\n# {service.name} on {service.host}\n{shlex.join(words)}"


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(f"--out: cannot write {error.filename or folder}: {error.strerror}") from None
