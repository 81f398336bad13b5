"""`workerpool unit`: a systemd unit that serves from this installation."""

import argparse
import grp
import os
from typing import Annotated

import msgspec

from workerpool.cli.flags import add_flags, changed_flags, settings_from
from workerpool.cli.systemd import GPU_GROUPS, KEYS_GROUP, render_server_unit, this_python
from workerpool.errors import SetupError
from workerpool.http.settings import HttpSettings, is_loopback
from workerpool.settings import Settings, doc, expand_home


class Unit(msgspec.Struct, frozen=True):
    api_key_file: Annotated[str | None, doc("A file of API keys, one to a line; only root needs to read it.")] = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Unit)
    add_flags(parser, Settings, "engine")
    add_flags(parser, HttpSettings, "HTTP")


def run(args: argparse.Namespace) -> int:
    settings, http = _with_absolute_paths(settings_from(args, Settings)), settings_from(args, HttpSettings)
    key_file = settings_from(args, Unit).api_key_file
    if hasattr(args, "api_key") or (http.api_key and not key_file):
        raise SetupError("Every user can read a unit. Put the API key in a file, and pass --api_key_file")
    if not (key_file or http.api_keys or http.allow_anonymous or is_loopback(http.host)):
        raise SetupError(f"--host {http.host} serves other machines; add --api_key_file, or --allow_anonymous")
    http.check_wyoming()
    if http.api_keys:
        http = msgspec.structs.replace(http, api_keys=str(expand_home(http.api_keys).absolute()))
    groups = [*GPU_GROUPS, KEYS_GROUP] if http.api_keys else GPU_GROUPS
    flags = [*changed_flags(settings), *changed_flags(msgspec.structs.replace(http, api_key=()))]
    python, environment, reads = this_python()
    unit = render_server_unit(
        "workerpool text-to-speech",
        [*python, "workerpool", *flags],
        settings,
        http,
        environment=environment,
        api_key_file=key_file and expand_home(key_file).absolute(),
        reads=reads,
        groups=[name for name in groups if _is_group(name)],
    )
    print(unit, end="")
    return 0


def _is_group(name: str) -> bool:
    try:
        return bool(grp.getgrnam(name))
    except KeyError:
        return False


def _with_absolute_paths(settings: Settings) -> Settings:
    """The service starts in a folder of its own. `model`, `lora` and `voice` are paths only if they exist."""
    paths = {"voices": settings.voices_folder} if settings.voices else {}
    if settings.lexicon:
        paths["lexicon"] = expand_home(settings.lexicon)
    if os.path.isdir(model := expand_home(settings.model)):  # noqa: PTH112 (never raises)
        paths["model"] = model
    if os.path.isfile(voice := expand_home(settings.voice or "")):  # noqa: PTH113
        paths["voice"] = voice
    lora = tuple(
        f"{name}={os.path.realpath(folder) if os.path.isdir(folder := expand_home(path)) else path}"  # noqa: PTH112
        for name, path in settings.adapters.items()
    )
    return msgspec.structs.replace(
        settings, lora=lora, **{name: os.path.realpath(path) for name, path in paths.items()}
    )
