"""A request's options, out of its query string and its body."""

import codecs
import contextlib
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from aiohttp import hdrs, web

from workerpool.errors import InvalidRequest
from workerpool.http.bodies import read_body
from workerpool.http.front import FRONT
from workerpool.http.multipart import MAX_FIELDS, parts_of
from workerpool.options import MAX_TEXT_BYTES
from workerpool.text import decode_text

MAX_BODY_BYTES = 8 * MAX_TEXT_BYTES  # JSON can take six bytes to write one.
TEXT_TOO_LARGE = "The body is over 8 MiB; split the text into parts of at most 1 MiB."

_FORM = "application/x-www-form-urlencoded"
# Python's other codecs are not character sets, and some take quadratic time.
_CHARSET = re.compile(r"utf|iso|cp|gb|big5|shift|euc|koi|mac|tis|ascii")

Pairs = Iterable[tuple[str, Any]]


async def read_options(request: web.Request) -> dict[str, Any]:
    """From the query string, and from JSON, a form or plain text."""
    front, query = request.app[FRONT], request.rel_url.raw_query_string
    pairs = await front.parse(len(query), _form, query.encode(errors="surrogateescape"))
    if body := await read_body(request, MAX_BODY_BYTES, TEXT_TOO_LARGE):
        if request.content_type == "multipart/form-data":
            pairs += await front.parse(len(body), _multipart, body, request.headers[hdrs.CONTENT_TYPE])
        else:
            kind = request.content_type if hdrs.CONTENT_TYPE in request.headers else None
            pairs += await front.parse(len(body), _body, body, kind, request.charset)
    return merge(pairs)


async def read_json(request: web.Request) -> dict[str, Any]:
    body = await read_body(request, MAX_BODY_BYTES, TEXT_TOO_LARGE)
    return await request.app[FRONT].parse(len(body), json_object, body)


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
            values[name] += f",{value}"
        elif value != values[name]:
            raise InvalidRequest(f"{name[:50]!r} is given twice; keep one.", param=name[:50])
    return values


def _multipart(body: bytes, content_type: str) -> Pairs:
    return [(name, _text(part, None)) for name, part in parts_of(body, content_type)]


def _body(body: bytes, kind: str | None, charset: str | None) -> Pairs:
    # `curl -d '{...}'` calls its JSON a form.
    if (kind or "").endswith(("/json", "+json")) or (kind in (None, _FORM) and body.lstrip().startswith(b"{")):
        return json_object(body).items()
    if kind == _FORM:
        return _form(body)
    if kind is None or kind.startswith("text/"):
        return [("text", _text(body, charset))]
    raise InvalidRequest("Send the body as application/json, a form or text/plain, and say which in Content-Type.")


def _form(data: bytes) -> list[tuple[str, Any]]:
    try:
        return list(parse_qsl(data.decode(), keep_blank_values=True, errors="strict", max_num_fields=MAX_FIELDS))
    except UnicodeDecodeError:
        raise InvalidRequest("The query or form is not UTF-8; percent-encode the text's UTF-8 bytes.") from None
    except ValueError:
        raise InvalidRequest(f"The query or form has over {MAX_FIELDS} fields; write & in a text as %26.") from None


def _text(data: bytes, charset: str | None) -> str:
    """In the stated character set, else in UTF-8, else as a file saved by any editor."""
    with contextlib.suppress(LookupError, ValueError):
        if _CHARSET.match(codec := codecs.lookup(charset or "utf-8").name):
            return data.decode(codec).removeprefix("\ufeff")
    return decode_text(data)
