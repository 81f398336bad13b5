"""The `workerpool` command. With no subcommand it serves."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from workerpool.cli.flags import Parser
from workerpool.errors import InvalidRequest, SetupError, TTSError
from workerpool.version import __version__

# Each is a module here with `add_arguments(parser)` and `run(args)`, imported only when it is asked for.
COMMANDS = {
    "serve": "Serve text-to-speech over HTTP (the default).",
    "say": "Speak a text or a script into an audio file.",
    "book": "Make an audiobook from an EPUB, a text or a script.",
    "check": "Prove that the fast paths are right on this device, and time them.",
    "voices": "List, add and remove voices.",
    "plan": "Print the commands that start a topology.",
    "unit": "Print a systemd unit for this installation.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _run(words)
    except TTSError as error:
        print("workerpool:", *error.message.splitlines(), file=sys.stderr)
        return 2 if isinstance(error, SetupError | InvalidRequest) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(words: list[str]) -> int:
    if words and not words[0].startswith("-"):
        name = words.pop(0)
        if name not in COMMANDS:
            raise SetupError(f"{name!r} is not a command; use {', '.join(COMMANDS)}")
        parser = Parser(f"workerpool {name}", description=COMMANDS[name], allow_abbrev=False)
    else:
        name = "serve"
        parser = Parser(
            "workerpool",
            usage="workerpool [COMMAND] [FLAGS]",
            description="A text-to-speech daemon for VibeVoice.\n\ncommands:\n"
            + "\n".join(f"  {command:8}{summary}" for command, summary in COMMANDS.items()),
            epilog="Flags take underscores or dashes, and each has a variable: --port is WORKERPOOL_PORT.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
    parser.add_argument("--version", action="version", version=f"workerpool {__version__}")
    command = importlib.import_module(f"workerpool.cli.{name}")
    command.add_arguments(parser)
    status: int = command.run(parser.parse_args(words))
    return status
