"""`workerpool voices`: the voice library, in a folder here or on a server."""

import argparse
import os
from pathlib import Path
from typing import Annotated

import msgspec

from workerpool.audio import MAX_SAMPLE_BYTES, VoiceLibrary
from workerpool.audio.folder import KINDS
from workerpool.cli.flags import add_flags, settings_from, variable_of
from workerpool.cli.remote import Remote
from workerpool.cli.remote_library import ServersLibrary
from workerpool.errors import SetupError
from workerpool.settings import Settings, doc

_ENGINE_FLAGS = set(Settings.__struct_fields__) - {"voices"}


class Adding(msgspec.Struct, frozen=True):
    no_replace: Annotated[bool, doc("Refuse a name that is taken.")] = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="list|add|remove")
    listing = actions.add_parser("list", help="Print the names, one a line (the default).", allow_abbrev=False)
    adding = actions.add_parser("add", help="Add a voice, or replace the one of that name.", allow_abbrev=False)
    adding.add_argument("name")
    adding.add_argument("sample", type=Path, help="An audio file with about 10 seconds of one person, or a .pt.")
    consent = os.environ.get(variable_of("consent"))
    adding.add_argument(
        "--consent", default=consent, required=not consent, metavar="STATEMENT", help="Who agreed to this use."
    )
    add_flags(adding, Adding)
    removing = actions.add_parser(
        "remove", help="Delete a voice, its consent and its old versions.", allow_abbrev=False
    )
    removing.add_argument("name")
    parser.set_defaults(kind=None)
    listing.add_argument("--kind", choices=KINDS, help="List only the recordings, or only the .pt prompts.")
    removing.add_argument("--kind", choices=KINDS, help="Which file to delete, if the name has both.")
    for each in parser, listing, adding, removing:
        add_flags(each, Settings, skip=_ENGINE_FLAGS)
        add_flags(each, Remote)


def run(args: argparse.Namespace) -> int:
    remote = settings_from(args, Remote)
    if remote.url and hasattr(args, "voices"):
        raise SetupError("--voices names a folder here and --url a server; keep one")
    if remote.url and args.kind:
        raise SetupError("--kind is for a folder here; a server uses the kind that its model takes")
    folder = settings_from(args, Settings, skip=_ENGINE_FLAGS).voices_folder
    library = ServersLibrary(remote) if remote.url else VoiceLibrary(folder)
    match args.action:
        case "add":
            replace = not settings_from(args, Adding).no_replace
            kept = library.add(args.name, _read_sample(args.sample), args.consent, replace)
            print(f"Added {args.name} to {remote.url or folder}")
            if kept:
                where = f"{kept} in the server's voice folder" if remote.url else folder / kept
                print(f"The files that it replaced were moved to {where}")
        case "remove":
            library.remove(args.name, args.kind)
            print(f"Removed {args.name} and any old versions from {remote.url or folder}")
        case _:
            print(*sorted(library.names(args.kind)), sep="\n")
    return 0


def _read_sample(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_SAMPLE_BYTES + 1)  # Enough for the library to see that it is too large.
    except OSError as error:
        raise SetupError(f"Cannot read the sample {str(path)!r}: {error.strerror}.") from None
