"""A request's whole body: admitted before it is read, and inflated off the event loop."""

import asyncio
import functools
import gzip
import io
import zlib

from aiohttp import HttpVersion11, hdrs, web
from aiohttp.http import HttpProcessingError

from workerpool.errors import InvalidRequest, TooLarge
from workerpool.http.front import CALL, FRONT

_PLAIN = ("", "identity", "utf-8")  # Some clients put their character set in Content-Encoding.
_COMPRESSED = ("gzip", "x-gzip", "deflate")


async def continue_later(_: web.Request) -> None:
    """The `expect_handler` of a route with a body. aiohttp's own would invite the body before any check."""


async def read_body(request: web.Request, limit: int, too_large: str, *, upload: bool = False) -> bytes:
    """At most `limit` bytes, both as sent and as inflated. They count against the budget until the call is queued."""
    front, encoding = request.app[FRONT], ",".join(request.headers.getall(hdrs.CONTENT_ENCODING, ())).lower()
    if encoding not in _PLAIN + _COMPRESSED:
        raise InvalidRequest("The body's Content-Encoding is not supported. Use gzip, deflate or none.")
    hold = functools.partial(front.bodies.hold, request[CALL].id, upload=upload)

    def admit(size: int) -> None:
        if size > limit:
            raise TooLarge(too_large)
        hold(size)

    admit(request.content_length or 0)
    if request.headers.get(hdrs.EXPECT) and request.version >= HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # The reply itself has not begun.
    received, seconds = io.BytesIO(), front.http.client_timeout
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.content.iter_any():
                admit(received.tell() + len(chunk))  # A chunked body does not say its length first.
                received.write(chunk)
    except TimeoutError:
        raise InvalidRequest(f"The body did not arrive within {seconds:g} s. Check its Content-Length.") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidRequest("The body does not match its Content-Length or Transfer-Encoding. Check both.") from None
    body = received.getvalue()
    if body and encoding in _COMPRESSED:
        body = await front.compressed.run(_inflate, body, encoding, limit + 1)
        admit(len(body))
    return body


def _inflate(data: bytes, encoding: str, most: int) -> bytes:
    """Stop at `most` bytes. Short of that, the data must be whole, and its checksum right."""
    try:
        if encoding != "deflate":
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                return file.read(most)
        has_header = data[0] & 0xF == zlib.DEFLATED  # Some clients leave out zlib's wrapper.
        stream = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
        body = stream.decompress(data, most)
        if len(body) == most or (stream.eof and not stream.unused_data):
            return body
    except (EOFError, gzip.BadGzipFile, zlib.error):
        pass
    raise InvalidRequest(f"The body is cut short, damaged, or not in {encoding} encoding. Send all of it again.")
