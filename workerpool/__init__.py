"""A text-to-speech daemon for VibeVoice. The names here are the whole public Python surface."""

from typing import TYPE_CHECKING

from workerpool.errors import Cancelled, EngineError, InvalidRequest, QueueFull, SetupError, TTSError, Unavailable

if TYPE_CHECKING:
    from workerpool.server import TTSRequest, TTSServer

__all__ = [
    "Cancelled",
    "EngineError",
    "InvalidRequest",
    "QueueFull",
    "SetupError",
    "TTSError",
    "TTSRequest",
    "TTSServer",
    "Unavailable",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        # Loaded on first use, so that workers and `--help` do not import the front's libraries.
        if name in __all__:
            from workerpool import server

            return getattr(server, name)
        raise AttributeError(f"module 'workerpool' has no attribute {name!r}")
