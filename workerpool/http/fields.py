"""A request's options, out of its query string and its body."""

import asyncio
import codecs
import contextlib
import re
from collections.abc import AsyncIterator, Iterable
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from aiohttp import BodyPartReader, hdrs, web
from aiohttp.http import HttpProcessingError

from workerpool.errors import InvalidRequest, TooLarge
from workerpool.http.front import FRONT
from workerpool.options import MAX_TEXT_BYTES
from workerpool.text import decode_text

MAX_BODY_BYTES = 8 * MAX_TEXT_BYTES  # JSON can take six bytes to write one.
MAX_FIELDS = 64
TEXT_TOO_LARGE = "The body is over 8 MiB; split the text into parts of at most 1 MiB."

_FORM = "application/x-www-form-urlencoded"
# Python's other codecs are not character sets, and some take quadratic time.
_CHARSET = re.compile(r"utf|iso|cp|gb|big5|shift|euc|koi|mac|tis|ascii")

Pairs = Iterable[tuple[str, Any]]


async def read_options(request: web.Request) -> dict[str, Any]:
    """From the query string, and from JSON, a form or plain text."""
    front, query = request.app[FRONT], request.rel_url.raw_query_string
    pairs = await front.parse(len(query), _form, query.encode(errors="surrogateescape"))
    if request.content_type == "multipart/form-data":
        for name, part in await read_parts(request, MAX_BODY_BYTES, TEXT_TOO_LARGE):
            pairs.append((name, await front.parse(len(part), _text, part, None)))
    elif body := await _read_body(request):
        kind = request.content_type if hdrs.CONTENT_TYPE in request.headers else None
        pairs += await front.parse(len(body), _body, body, kind, request.charset)
    return merge(pairs)


async def read_json(request: web.Request) -> dict[str, Any]:
    body = await _read_body(request)
    return await request.app[FRONT].parse(len(body), json_object, body)


async def read_parts(request: web.Request, limit: int, too_large: str) -> list[tuple[str, bytes]]:
    """The fields of a multipart form."""
    parts: list[tuple[str, bytes]] = []
    async with _reading(request, limit, too_large):
        reader = await request.multipart()
        while (part := await reader.next()) is not None:
            if not isinstance(part, BodyPartReader) or not part.name or len(parts) == MAX_FIELDS:
                raise InvalidRequest(f"Send a form of at most {MAX_FIELDS} fields, each with a name and none nested.")
            data = bytearray()
            while not part.at_eof():
                data += await part.read_chunk(2**16)
                if request.content.total_bytes > limit:
                    raise TooLarge(too_large)
            parts.append((part.name, bytes(data)))
    return parts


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


async def _read_body(request: web.Request) -> bytes:
    body = bytearray()
    async with _reading(request, MAX_BODY_BYTES, TEXT_TOO_LARGE):
        async for chunk in request.content.iter_any():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise TooLarge(TEXT_TOO_LARGE)
    return bytes(body)


@contextlib.asynccontextmanager
async def _reading(request: web.Request, limit: int, too_large: str) -> AsyncIterator[None]:
    if (request.content_length or 0) > limit:
        raise TooLarge(too_large)
    seconds = request.app[FRONT].http.client_timeout
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise InvalidRequest(f"The body did not arrive within {seconds:g} s. Check its Content-Length.") from None
    # aiohttp's multipart reader has no one error for bad input.
    except (web.RequestPayloadError, HttpProcessingError, ValueError, LookupError, RuntimeError, AssertionError):
        raise InvalidRequest("The body does not match its Content-Type or its encoding. Check both.") from None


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
