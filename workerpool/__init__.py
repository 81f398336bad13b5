"""A text-to-speech daemon for VibeVoice. The names here are the whole public Python surface; submodules may change."""

import typing as _typing

from workerpool.errors import Cancelled, EngineError, InvalidRequest, QueueFull, SetupError, TTSError, Unavailable
from workerpool.version import __version__ as __version__

if _typing.TYPE_CHECKING:
    from workerpool.server import TTSRequest, TTSServer, TTSStream

__all__ = [
    "Cancelled",
    "EngineError",
    "InvalidRequest",
    "QueueFull",
    "SetupError",
    "TTSError",
    "TTSRequest",
    "TTSServer",
    "TTSStream",
    "Unavailable",
]

if not _typing.TYPE_CHECKING:

    def __dir__():
        return [*__all__, "__version__"]

    def __getattr__(name):
        # Loaded on first use, so that workers and `--help` do not import the front's libraries.
        if name in __all__:
            from workerpool import server

            return getattr(server, name)
        raise AttributeError(f"module 'workerpool' has no attribute {name!r}")
