"""A request's options, out of its query string and its body."""

import codecs
import functools
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from aiohttp import hdrs, web

from workerpool.errors import InvalidRequest
from workerpool.http.bodies import read_body
from workerpool.http.front import CALL, FRONT
from workerpool.http.multipart import MAX_FIELDS, parts_of
from workerpool.options import MAX_TEXT_BYTES
from workerpool.text import decode_text

MAX_BODY_BYTES = 8 * MAX_TEXT_BYTES  # JSON can take six bytes to write one.
TEXT_TOO_LARGE = "The body is over 8 MiB; split the text into parts of at most 1 MiB."

_FORM = "application/x-www-form-urlencoded"

Pairs = Iterable[tuple[str, Any]]


async def read_options(request: web.Request) -> dict[str, Any]:
    """From the query string, and from JSON, a form or plain text."""
    front, query = request.app[FRONT], request.rel_url.raw_query_string
    pairs = await front.parse(len(query), _form, query.encode(errors="surrogateescape"))
    if body := await read_body(request, MAX_BODY_BYTES, TEXT_TOO_LARGE):
        if request.content_type == "multipart/form-data":
            read = functools.partial(_multipart, body, request.headers[hdrs.CONTENT_TYPE])
        else:
            read = functools.partial(
                _body, body, request.content_type if hdrs.CONTENT_TYPE in request.headers else None
            )
        fields, request[CALL].warnings = await front.parse(len(body), read, request.charset)
        pairs += fields
    return merge(pairs)


async def read_json(request: web.Request) -> dict[str, Any]:
    body = await read_body(request, MAX_BODY_BYTES, TEXT_TOO_LARGE)
    return await request.app[FRONT].parse(len(body), _json, body, request.charset)


def json_object(data: bytes | str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8) if isinstance(data, bytes) else data, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"Send one JSON object, in UTF-8. This is not one: {str(error)[:200]}.") from None


def merge(pairs: Pairs) -> dict[str, Any]:
    """A repeated `voice` is a list. Any other repeat is refused, as one of the two would be lost."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name not in values:
            values[name] = value
        elif name == "voice" and isinstance(value, str) and isinstance(values[name], str):
            values[name] += f",\n{value}"  # The line end keeps two names from matching one that has a comma.
        elif value != values[name]:
            raise InvalidRequest(f"{name[:50]!r} is given twice; keep one.", param=name[:50])
    return values


def _multipart(body: bytes, content_type: str, charset: str | None) -> tuple[Pairs, list[str]]:
    pairs: list[tuple[str, str]] = []
    warnings: list[str] = []
    for part in parts_of(body, content_type):
        try:
            text, guessed = _text(part.data, part.charset or charset)
        except InvalidRequest as error:
            error.param = part.name[:50]
            raise
        pairs.append((part.name, text))
        warnings += guessed
    return pairs, list(dict.fromkeys(warnings))


def _body(body: bytes, kind: str | None, charset: str | None) -> tuple[Pairs, list[str]]:
    # `curl -d '{...}'` calls its JSON a form.
    if (kind or "").endswith(("/json", "+json")) or (kind in (None, _FORM) and body.lstrip().startswith(b"{")):
        return _json(body, charset).items(), []
    if kind == _FORM:
        return _form(body, charset), []
    if kind is None or kind.startswith("text/"):
        text, warnings = _text(body, charset)
        return [("text", text)], warnings
    raise InvalidRequest("Send the body as application/json, a form or text/plain, and say which in Content-Type.")


def _text(data: bytes, charset: str | None) -> tuple[str, list[str]]:
    """chardet takes a short text with a terminal's colour code for binary, and a program may well send one."""
    return decode_text(data, charset, default="utf-8")


def _json(body: bytes, charset: str | None) -> dict[str, Any]:
    """JSON is UTF-8 unless it says otherwise, so nothing is guessed."""
    return json_object(decode_text(body, charset)[0] if charset else body)


def _form(data: bytes, charset: str | None = None) -> list[tuple[str, Any]]:
    def text(field: str) -> str:
        sent = field.encode("latin-1")
        return decode_text(sent, charset)[0] if charset else sent.decode()

    try:
        # Latin-1 has a character for each byte, so it carries them through unchanged.
        fields = parse_qsl(
            data.decode("latin-1"), keep_blank_values=True, encoding="latin-1", max_num_fields=MAX_FIELDS
        )
        return [(text(name), text(value)) for name, value in fields]
    except UnicodeDecodeError:
        raise InvalidRequest("The query or form is not UTF-8; percent-encode the text's UTF-8 bytes.") from None
    except ValueError:
        raise InvalidRequest(f"The query or form has over {MAX_FIELDS} fields; write & in a text as %26.") from None
