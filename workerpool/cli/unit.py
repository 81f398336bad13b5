"""`workerpool unit`: a hardened systemd unit that serves from this installation."""

import argparse
import math
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from workerpool.cli.flags import add_flags, settings_from
from workerpool.errors import SetupError
from workerpool.http.settings import HttpSettings, is_loopback
from workerpool.settings import Settings

EXIT_MARGIN = 30  # Seconds after the drain, for workers to let go of their devices.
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
SupplementaryGroups=video render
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api_key_file", "--api-key-file", metavar="FILE", help="A file with the API key; only root needs to read it."
    )
    add_flags(parser, Settings, "engine")
    add_flags(parser, HttpSettings, "HTTP")


def run(args: argparse.Namespace) -> int:
    settings, http = _with_absolute_paths(settings_from(args, Settings)), settings_from(args, HttpSettings)
    if hasattr(args, "api_key") or (http.api_key and not args.api_key_file):
        raise SetupError("Every user can read a unit. Put the API key in a file, and pass --api_key_file")
    if not (args.api_key_file or http.allow_anonymous or is_loopback(http.host)):
        raise SetupError(f"--host {http.host} serves other machines; add --api_key_file, or --allow_anonymous")
    flags = [*changed_flags(settings), *changed_flags(msgspec.structs.replace(http, api_key=None))]
    python, environment, reads = this_python()
    unit = render_unit(
        "workerpool text-to-speech",
        [*python, "workerpool", *flags],
        environment=environment,
        api_key_file=args.api_key_file and Path(args.api_key_file).expanduser().absolute(),
        reads=[*reads, Path(settings.model), Path(settings.voice or "")],
        writes=[Path(settings.voices)] if settings.voices else [],
        drain_seconds=http.drain_timeout,
        low_port=0 < http.port < 1024,
    )
    print(unit, end="")
    return 0


def this_python() -> tuple[list[str], dict[str, str], list[Path]]:
    """The words that run a module of this installation, the variables that they need, and the folders they read."""
    packages, base = Path(__file__).parents[2], Path(sys.base_prefix)
    # Another user's Python finds neither a checkout nor a `pip install --user`.
    environment = {} if packages.is_relative_to(sys.prefix) else {"PYTHONPATH": str(packages)}
    return [sys.executable, "-P", "-m"], environment, [Path(sys.prefix), base, base.resolve(), packages]


def render_unit(
    description: str,
    command: Sequence[str],
    *,
    notify: bool = True,
    environment: Mapping[str, str] | None = None,
    api_key_file: str | Path | None = None,
    reads: Iterable[Path] = (),
    writes: Iterable[Path] = (),
    drain_seconds: float = HttpSettings().drain_timeout,
    low_port: bool = False,
) -> str:
    """A unit that runs `command` word for word. Without `notify`, it may be a program that knows nothing of systemd.

    The sandbox hides home and temporary folders, but for the paths in `reads`, and is read-only but for `writes`.
    """
    program, *arguments = command
    if re.search(r"""["'\\]""", program):
        raise SetupError(f"systemd cannot run {program!r}; install in a folder without quotes or backslashes")
    # systemd expands variables in the arguments, but not in the program's path.
    words = [_word(program), *(_word(argument).replace("$", "$$") for argument in arguments)]
    hidden = sorted({str(path) for path in reads if any(map(path.is_relative_to, HIDDEN_FOLDERS))})
    modprobe = shutil.which("nvidia-modprobe")  # It is setuid, so the sandbox keeps CUDA from calling it.
    lines = [
        "[Unit]",
        f"Description={_value(description)}",
        "Wants=network-online.target modprobe@nvidia_uvm.service" if modprobe else "Wants=network-online.target",
        "After=network-online.target modprobe@nvidia_uvm.service" if modprobe else "After=network-online.target",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        *(["Type=notify", "WatchdogSec=60"] if notify else ["Type=exec"]),
        *([f"ExecStartPre=-+{_word(modprobe)} -c 0 -u"] if modprobe else []),
        f"ExecStart={' '.join(words)}",
        *([f"LoadCredential=api_key:{_value(str(api_key_file))}"] if api_key_file else []),
        "# The first start downloads and compiles the model.",
        "TimeoutStartSec=2h",
        "Restart=on-failure",
        "RestartSec=10",
        "# Only the front gets SIGTERM, and it drains. It also replaces a worker that runs out of memory.",
        "KillMode=mixed",
        f"TimeoutStopSec={math.ceil(drain_seconds) + EXIT_MARGIN}",
        "OOMPolicy=continue",
        "",
        FOLDERS,
        *(f"Environment={_word(f'{name}={value}')}" for name, value in (environment or {}).items()),
        *(f"BindReadOnlyPaths={_word(path)}" for path in hidden),
        *(f"BindPaths={_word(str(path))}" for path in writes),
        "",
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


def _with_absolute_paths(settings: Settings) -> Settings:
    """The service starts in a folder of its own. `model` and `voice` are paths only if they exist."""
    paths = {"voices": settings.voices_folder} if settings.voices else {}
    if (model := Path(settings.model).expanduser()).is_dir():
        paths["model"] = model
    if (voice := Path(settings.voice or "").expanduser()).is_file():
        paths["voice"] = voice
    return msgspec.structs.replace(settings, **{name: str(path.resolve()) for name, path in paths.items()})


def changed_flags(settings: msgspec.Struct) -> Iterator[str]:
    """Those that differ from their defaults."""
    for field in msgspec.structs.fields(settings):
        value = getattr(settings, field.name)
        if value is True:
            yield f"--{field.name}"
        elif value != field.default:
            yield f"--{field.name}={','.join(value) if isinstance(value, tuple) else value}"
