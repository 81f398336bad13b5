"""Every error that a caller can meet, named for whose fault it is and carrying its HTTP status."""

STILL_LOADING = "The model is still loading. Try again shortly."
NO_WORKER_FREE = "No worker was free"  # How a queue timeout begins. `say --url` knows it by this.


class TTSError(Exception):
    """The base of all errors. The message names the cause and the fix."""

    status = 500
    type = "server_error"
    code = "internal_error"
    retryable = True  # Whether the same request may succeed if it is sent again.

    def __init__(self, message: str, *, param: str | None = None, retryable: bool | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        if retryable is not None:
            self.retryable = retryable


class InvalidRequest(TTSError):
    """The caller's mistake: sending it again will not help."""

    status = 400
    type = "invalid_request_error"
    code = "invalid_request"
    retryable = False


class Unauthorized(InvalidRequest):
    status = 401
    type = "authentication_error"
    code = "invalid_api_key"


class TooLarge(InvalidRequest):
    status = 413
    code = "too_large"


class NameTaken(InvalidRequest):
    """A voice has that name already, and the caller asked not to replace it."""

    status = 409
    code = "name_taken"


class Cancelled(TTSError):
    """The caller cancelled the request, hung up, or stopped reading. Nothing was wrong with the request."""

    status = 400
    type = "invalid_request_error"
    code = "cancelled"
    retryable = False


class QueueFull(TTSError):
    status = 429
    type = "rate_limit_error"
    code = "queue_full"


class AtCapacity(QueueFull):
    """No worker can hold one more `priority=live` listener. The caller wants to know at once, so nothing waits."""

    code = "at_capacity"


class LimitReached(QueueFull):
    """The caller's key is at one of its limits."""

    code = "rate_limit_exceeded"

    def __init__(self, message: str, *, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EngineError(TTSError):
    """This request failed in the engine; others go on."""

    code = "engine_error"
    retryable = False  # The same text and seed meet the same fault.


class CutSpeech(EngineError):
    """A passage was not spoken whole. The message quotes its first words, and `summary` does not."""

    code = "cut_speech"
    summary = "A passage was not spoken whole."


class Unavailable(TTSError):
    """The server is loading or draining, or the request lost its worker."""

    status = 503
    code = "unavailable"


class SetupError(TTSError):
    """The server cannot start with these settings on this machine."""

    code = "setup_error"
    retryable = False


def loggable(error: TTSError) -> str:
    """The error of an accepted request, with none of the user's text."""
    return error.summary if isinstance(error, CutSpeech) else error.message


def one_line(error: Exception) -> str:
    """A library's message, which may be empty or run to pages."""
    return " ".join(str(error).split()) or type(error).__name__
