"""Whatever goes wrong, as the one JSON shape."""

import msgspec
from aiohttp import hdrs, web

from workerpool.errors import InvalidRequest, LimitReached, TTSError
from workerpool.session import service


class Forbidden(InvalidRequest):
    status = 403
    type = "permission_error"
    code = "forbidden"


class NotFound(InvalidRequest):
    status = 404
    code = "not_found"


class WrongMethod(InvalidRequest):
    status = 405
    code = "method_not_allowed"


class Problem(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class Failure(msgspec.Struct):
    """The body of every error."""

    error: Problem


def explain(error: Exception, request_id: str) -> TTSError:
    """The error as the caller is told it."""
    match error:
        case web.HTTPNotFound():
            return NotFound("There is no such route. /openapi.json lists them.")
        case web.HTTPMethodNotAllowed():
            return WrongMethod(f"This route takes {' or '.join(sorted(error.allowed_methods))}.")
    return service.explain(error, request_id)


def drop_tracebacks(error: BaseException | None) -> None:
    """A traceback's frames hold the body, in cycles that the garbage collector may not visit for hours."""
    while error:
        error.__traceback__, error = None, error.__context__


def problem_of(error: TTSError) -> Problem:
    return Problem(_unicode(error.message), error.type, error.param and _unicode(error.param), error.code)


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def error_reply(error: TTSError) -> web.Response:
    reply = json_reply(Failure(problem_of(error)), error.status)
    if not error.retryable:
        reply.headers["x-should-retry"] = "false"  # OpenAI's SDKs would send a 409 or a 5xx twice more.
    if isinstance(error, LimitReached):
        reply.headers[hdrs.RETRY_AFTER] = str(error.retry_after)
    elif error.status in (429, 503):
        reply.headers[hdrs.RETRY_AFTER] = "1" if error.status == 429 else "5"
    elif error.status == 401:
        reply.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
    return reply


def _unicode(text: str) -> str:
    """A message may quote bytes that were not UTF-8."""
    return text.encode(errors="replace").decode()
