"""Hardened systemd units, for `unit` and `plan`."""

import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from workerpool.errors import SetupError
from workerpool.http import HttpSettings
from workerpool.settings import Settings

STOP_SECONDS = 60  # A front extends this for as long as it drains.
EXIT_MARGIN = 30  # Seconds after the drain, for workers to let go of their devices.
GPU_GROUPS = ("video", "render")  # A unit that names a group which its host lacks does not start.
KEYS_GROUP = (
    "workerpool-keys"  # It can read --api_keys. A credential would not do: systemd copies that only at a start.
)
MOST_LINKS = 40  # In a chain, as the kernel allows.
HIDDEN_FOLDERS = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")  # By ProtectHome and PrivateTmp.

# The folders of every service. Caches that libraries keep in a home folder go with ours.
FOLDERS = """\
DynamicUser=yes
User=workerpool
StateDirectory=workerpool
CacheDirectory=workerpool
WorkingDirectory=%S/workerpool
Environment=XDG_DATA_HOME=%S XDG_CACHE_HOME=%C/workerpool HOME=%C/workerpool HF_HOME=%C/workerpool/huggingface
# Workers load the kernels that they compile.
ExecPaths=-%C/workerpool"""

GPUS = """\
DevicePolicy=closed
DeviceAllow=char-nvidia* rw
DeviceAllow=char-drm rw
DeviceAllow=char-kfd rw"""

SANDBOX = """\
# Left out: MemoryDenyWriteExecute (compiled kernels), PrivateDevices (GPUs), ProcSubset (/proc/meminfo).
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=tmpfs
PrivateTmp=yes
ProtectProc=invisible
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
LockPersonality=yes
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
UMask=0077"""


def this_python() -> tuple[list[str], dict[str, str], list[Path]]:
    """The words that run a module of this installation, the variables that they need, and the folders they read."""
    packages, base = Path(__file__).parents[2], Path(sys.base_prefix)
    # Another user's Python finds neither a checkout nor a `pip install --user`.
    environment = {} if packages.is_relative_to(sys.prefix) else {"PYTHONPATH": str(packages)}
    return [sys.executable, "-P", "-m"], environment, [Path(sys.prefix), base, base.resolve(), packages]


def render_server_unit(
    description: str,
    command: Sequence[str],
    settings: Settings,
    http: HttpSettings,
    *,
    environment: Mapping[str, str],
    api_key_file: str | Path | None,
    reads: Iterable[Path],
    groups: Sequence[str],
    after: Sequence[str] = (),
) -> str:
    """For a command that serves with these settings, which say what else its sandbox must let through."""
    weights = weight_folders(settings)
    keys_folder = [Path(http.api_keys).parent] if http.api_keys else []  # An editor replaces the file itself.
    return render_unit(
        description,
        command,
        environment=environment,
        api_key_file=api_key_file,
        reads=[*reads, *keys_folder, *weights, Path(settings.voice or ""), Path(settings.lexicon or "")],
        writes=[Path(settings.voices)] if settings.voices else [],
        links=[place for folder in (*weights, Path(settings.voices or "")) for place in linked_from(folder)],
        groups=groups,
        after=after,
        reloads=[["/bin/sh", "-c", "kill -HUP $MAINPID"]] if http.api_keys else [],
        drain_seconds=http.drain_timeout or STOP_SECONDS,
        low_port=any(0 < port < 1024 for port in (http.port, http.wyoming_port or 0)),
    )


def render_unit(
    description: str,
    command: Sequence[str],
    *,
    notify: bool = True,
    environment: Mapping[str, str] | None = None,
    api_key_file: str | Path | None = None,
    reads: Iterable[Path] = (),
    writes: Iterable[Path] = (),
    links: Iterable[Path] = (),
    groups: Sequence[str] = (),
    after: Sequence[str] = (),
    reloads: Sequence[Sequence[str]] = (),
    drain_signal: str = "SIGTERM",
    drain_seconds: float = STOP_SECONDS,
    low_port: bool = False,
) -> str:
    """A unit that runs `command` word for word. Without `notify`, it may be a program that knows nothing of systemd.

    The sandbox hides home and temporary folders, but for the paths in `reads`, and those in `links` that exist.
    It is read-only but for `writes`. The unit starts after those in `after`, and stops before them.
    """
    hidden = [*_hidden(reads), *(f"-{path}" for path in _hidden(links))]
    modprobe = shutil.which("nvidia-modprobe")  # It is setuid, so the sandbox keeps CUDA from calling it.
    lines = [
        "[Unit]",
        f"Description={_value(description)}",
        "Wants=network-online.target modprobe@nvidia_uvm.service" if modprobe else "Wants=network-online.target",
        "After=network-online.target modprobe@nvidia_uvm.service" if modprobe else "After=network-online.target",
        *(f"After={unit}" for unit in after),
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        *(["Type=notify", "WatchdogSec=60"] if notify else ["Type=exec"]),
        *([f"ExecStartPre=-+{_word(modprobe)} -c 0 -u"] if modprobe else []),
        f"ExecStart={_command(command)}",
        *(f"ExecReload={_command(step)}" for step in reloads),
        *([f"LoadCredential=api_key:{_value(str(api_key_file))}"] if api_key_file else []),
        "# The first start downloads and compiles the model.",
        "TimeoutStartSec=2h",
        "Restart=on-failure",
        "RestartSec=10",
        "# Only the main process gets the signal, and it drains. It also outlives a worker that runs out of memory.",
        "KillMode=mixed",
        f"KillSignal={drain_signal}",
        f"TimeoutStopSec={math.ceil(drain_seconds) + EXIT_MARGIN}",
        "OOMPolicy=continue",
        "",
        FOLDERS,
        *(f"Environment={_word(f'{name}={value}')}" for name, value in (environment or {}).items()),
        *(f"BindReadOnlyPaths={_word(path)}" for path in hidden),
        *(f"BindPaths={_word(str(path))}" for path in writes),
        "",
        *([f"SupplementaryGroups={' '.join(groups)}"] if groups else []),
        GPUS,
        "",
        SANDBOX,
        "CapabilityBoundingSet=CAP_NET_BIND_SERVICE" if low_port else "CapabilityBoundingSet=",
        *(["AmbientCapabilities=CAP_NET_BIND_SERVICE"] if low_port else []),
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(lines) + "\n"


def weight_folders(settings: Settings) -> list[Path]:
    """Where workers may read the model and its adapters. A hub name gives a relative path, which no unit binds."""
    adapters = [Path(path) for path in settings.adapters.values()]
    return [Path(settings.model), *adapters, *(path / "lora" for path in adapters if os.path.isdir(path / "lora"))]  # noqa: PTH112


def linked_from(folder: Path) -> Iterator[Path]:
    """Every place outside a folder through which its links lead, as a hub snapshot's do to the blobs."""
    if not folder.is_absolute():
        return
    # By the cache's layout, for a snapshot that is on another host. A blob may link on, to those of the whole cache.
    blobs = [folder.parent.parent / "blobs", folder.parent.parent.parent / "blobs"]
    yield from (known := blobs if folder.parent.name == "snapshots" else [])
    for path in folder.iterdir() if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():  # noqa: PTH112
        for _ in range(MOST_LINKS):
            if not os.path.islink(path):  # noqa: PTH114 (never raises)
                break
            path = Path(os.path.normpath(Path(os.path.realpath(path.parent), path.readlink())))
            for place in path, Path(os.path.realpath(path.parent), path.name):
                if not any(map(place.is_relative_to, [folder, *known])):
                    yield place


def _hidden(paths: Iterable[Path]) -> list[str]:
    return sorted({str(path) for path in paths if any(map(path.is_relative_to, HIDDEN_FOLDERS))})


def _command(command: Sequence[str]) -> str:
    program, *arguments = command
    if re.search(r"""["'\\]""", program):
        raise SetupError(f"systemd cannot run {program!r}; install in a folder without quotes or backslashes")
    # systemd expands variables in the arguments, but not in the program's path.
    return " ".join([_word(program), *(_word(argument).replace("$", "$$") for argument in arguments)])


def _value(text: str) -> str:
    """For a setting that takes the rest of its line, where nothing can be quoted."""
    if text.rstrip().endswith("\\"):
        raise SetupError(f"A unit cannot hold {text!r}; drop the backslash at its end")
    return _literal(text)


def _word(text: str) -> str:
    """For a setting that splits its line into words."""
    if re.fullmatch(r"[\w@+=,./-]+", text, re.ASCII):
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", _literal(text)) + '"'


def _literal(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", text):
        raise SetupError(f"A unit cannot hold {text!r}; use valid UTF-8, without control characters")
    return text.replace("%", "%%")
