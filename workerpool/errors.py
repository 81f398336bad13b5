"""Every error that a caller can meet, named for whose fault it is and carrying its HTTP status."""

STILL_LOADING = "The model is still loading. Try again shortly."


class TTSError(Exception):
    """The base of all errors. The message names the cause and the fix."""

    status = 500
    type = "server_error"
    code = "internal_error"

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class InvalidRequest(TTSError):
    """The caller's mistake: sending it again will not help."""

    status = 400
    type = "invalid_request_error"
    code = "invalid_request"


class TooLarge(InvalidRequest):
    status = 413
    code = "too_large"


class Cancelled(TTSError):
    """The caller cancelled the request, hung up, or stopped reading. Nothing was wrong with the request."""

    status = 400
    type = "invalid_request_error"
    code = "cancelled"


class QueueFull(TTSError):
    status = 429
    type = "rate_limit_error"
    code = "queue_full"


class EngineError(TTSError):
    """This request failed in the engine; others go on."""

    code = "engine_error"


class RanAway(EngineError):
    """A stream met the run-away guard, so what was heard may not be the whole text."""

    code = "length"


class Unavailable(TTSError):
    """The server is loading or draining, or the request lost its worker."""

    status = 503
    code = "unavailable"


class SetupError(TTSError):
    """The server cannot start with these settings on this machine."""

    code = "setup_error"


def one_line(error: Exception) -> str:
    """A library's message, which may be empty or run to pages."""
    return " ".join(str(error).split()) or type(error).__name__
