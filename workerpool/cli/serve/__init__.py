"""The default command: read the flags, then serve or, with --test, measure a server."""

import argparse
import asyncio
import os
import signal
from pathlib import Path
from typing import Annotated

import msgspec

from workerpool import loadtest
from workerpool.cli.flags import add_flags, refuse_flags, settings_from, variable_of
from workerpool.cli.notify import Notifier
from workerpool.cli.serve.daemon import serve
from workerpool.cli.serve.load_mode import measure
from workerpool.cli.serve.logs import set_up_logging, unblock_stderr
from workerpool.cli.serve.tuning import tune_process
from workerpool.errors import SetupError
from workerpool.http import HttpSettings
from workerpool.pool import Pool
from workerpool.settings import Settings, doc


class Mode(msgspec.Struct):
    test: Annotated[bool, doc("Measure a server under load, and exit. Without --url it starts its own.")] = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Settings, "engine")
    add_flags(parser, HttpSettings, "HTTP")
    add_flags(parser, Mode, "mode")
    add_flags(parser, loadtest.LoadSettings, "with --test")


def run(args: argparse.Namespace) -> int:
    settings, http = settings_from(args, Settings), _with_credential(settings_from(args, HttpSettings))
    os.environ.pop(variable_of("api_key"), None)  # Workers would inherit the key.
    notifier = Notifier()
    set_up_logging()
    tune_process()
    if settings_from(args, Mode).test:
        load = settings_from(args, loadtest.LoadSettings)
        if load.url:
            refuse_flags(args, Settings, "cannot change a running server; drop it, or drop --url")
            if len(http.api_key) > 1:
                raise SetupError("--api_key: the test sends one key to the server at --url; give it once")
        return asyncio.run(measure(load, settings, http))
    refuse_flags(args, loadtest.LoadSettings, "is for the load test; add --test, or drop it")
    # A closed terminal or a log rotator sends it too, so it must never stop the server. `serve` reloads the keys on it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    unblock_stderr()
    asyncio.run(serve(Pool(settings), http, notifier))
    return 0


def _with_credential(http: HttpSettings) -> HttpSettings:
    """systemd's LoadCredential hands over the keys as a file, one to a line."""
    folder = os.environ.pop("CREDENTIALS_DIRECTORY", None)
    if http.api_key or not folder:
        return http
    file = Path(folder, "api_key")
    try:
        keys = tuple(line.strip() for line in file.read_text().splitlines() if line.strip())
    except FileNotFoundError:
        return http
    except (OSError, UnicodeDecodeError):
        keys = ()
    if not keys:
        raise SetupError(f"{file} is empty or unreadable; put the API key in it")
    return msgspec.structs.replace(http, api_key=keys)
