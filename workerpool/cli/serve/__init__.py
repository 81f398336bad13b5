"""The default command: read the flags, then serve or, with --test, measure a server."""

import argparse
import asyncio
import logging
import os
from pathlib import Path
from typing import Annotated

import msgspec

from workerpool import loadtest
from workerpool.cli.flags import add_flags, refuse_flags, settings_from, variable_of
from workerpool.cli.notify import Notifier
from workerpool.cli.serve.daemon import serve
from workerpool.cli.serve.load_mode import measure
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
    _set_up_logging()
    tune_process()
    if settings_from(args, Mode).test:
        load = settings_from(args, loadtest.LoadSettings)
        if load.url:
            refuse_flags(args, Settings, "cannot change a running server; drop it, or drop --url")
        return asyncio.run(measure(load, settings, http))
    refuse_flags(args, loadtest.LoadSettings, "is for the load test; add --test, or drop it")
    asyncio.run(serve(Pool(settings), http, notifier))
    return 0


def _with_credential(http: HttpSettings) -> HttpSettings:
    """systemd's LoadCredential hands over the key as a file."""
    folder = os.environ.pop("CREDENTIALS_DIRECTORY", None)
    if http.api_key or not folder:
        return http
    file = Path(folder, "api_key")
    try:
        key = file.read_text().strip()
    except FileNotFoundError:
        return http
    except (OSError, UnicodeDecodeError):
        key = ""
    if not key:
        raise SetupError(f"{file} is empty or unreadable; put the API key in it")
    return msgspec.structs.replace(http, api_key=key)


def _set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("workerpool").setLevel(logging.INFO)
    # Its warnings quote WebSocket subprotocols, in which some clients send their API key.
    logging.getLogger("aiohttp.websocket").setLevel(logging.ERROR)
