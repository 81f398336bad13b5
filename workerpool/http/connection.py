"""One client's socket: its buffers, its patience, and the errors that arise before any route."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

from aiohttp import HttpVersion11, StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from workerpool.errors import InvalidRequest, TooLarge, TTSError
from workerpool.http.errors import error_reply
from workerpool.http.front import Call, Front

MAX_URL_BYTES = 256 * 1024
MAX_HEADER_BYTES = 16 * 1024
# Left to itself the kernel buffers megabytes, and a reader at playback speed would look stalled for minutes.
SEND_BUFFER_BYTES = 64 * 1024
READ_BUFFER_BYTES = 64 * 1024
SURPLUS_SECONDS = 2  # How long a connection past the limit has to ask for its 503.


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, front: Front, others: set["Connection"]) -> None:
        self.surplus = len(others) >= front.http.max_connections
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=SURPLUS_SECONDS if self.surplus else front.http.client_timeout,
            access_log=None,  # type: ignore[arg-type]  # A URL can hold the user's text.
            max_line_size=MAX_URL_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            auto_decompress=False,  # It would inflate on the event loop, even a body that has been refused.
            read_bufsize=READ_BUFFER_BYTES,
        )
        self.admit: Callable[[int], bool] | None = None  # Asked about each read; what it refuses is dropped.
        self._front, self._others = front, others
        self._socket: asyncio.Transport | None = None  # aiohttp lets go of its own before the last bytes are out.
        self._stall: asyncio.TimerHandle | None = None
        self._body: StreamReader | None = None
        others.add(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)
        self._socket.set_write_buffer_limits(0)
        self._set_option(socket.SO_SNDBUF, SEND_BUFFER_BYTES)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._others.discard(self)
        self.admit = None  # It refers back to this connection.
        if self._stall:
            self._stall.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.admit and not self.admit(len(data)):
            return
        super().data_received(data)
        # aiohttp queues a fault inside a body as the next request, and leaves the body's reader waiting for more.
        # Nothing public shows that queue. Should it go, such a body waits for --client_timeout, and a test fails.
        queued = getattr(self, "_messages", None)
        if queued and (newest := queued[-1][1]) is not self._body:
            if self._body is not None and not self._body.is_eof():
                self._body.set_exception(web.RequestPayloadError())
            self._body = newest

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall = asyncio.get_running_loop().call_later(self._front.pool.settings.reader_timeout, self.reset)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._front.sends += 1
        if self._stall:
            self._stall.cancel()

    def reset(self) -> None:
        """Drop the connection and whatever it has not sent."""
        if self._socket:
            self._set_option(socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._socket.abort()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """The request is not HTTP that we can read. aiohttp's own answer would log the offending line."""
        error: TTSError = InvalidRequest("The request is not well-formed HTTP. Percent-encode the URL's text.")
        if isinstance(exc, LineTooLong):
            error = TooLarge("The URL is over 256 KiB, or a header over 16 KiB. Send a long text in the body.")
        call = Call(self._front.keys.anonymous)
        call.refuse(error)
        reply = error_reply(error)
        reply.headers.update(call.headers)
        reply.force_close()
        return reply

    def log_exception(self, *args: Any, **details: Any) -> None:
        """aiohttp meets a broken body a second time when it skips what we left unread. The caller has its 400."""
        if not isinstance(details.get("exc_info"), web.RequestPayloadError | HttpProcessingError):
            super().log_exception(*args, **details)

    def _set_option(self, option: int, value: int | bytes) -> None:
        if self._socket:
            with contextlib.suppress(OSError):  # The client is already gone.
                self._socket.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, option, value)


def connection_of(request: web.BaseRequest) -> Connection:
    return cast(Connection, request.protocol)


def break_off(request: web.BaseRequest) -> None:
    """End a reply that is under way, so that no client takes it for whole."""
    if request.version >= HttpVersion11:
        connection_of(request).force_close()  # What was written still arrives; the closing chunk never does.
    else:
        connection_of(request).reset()  # With no chunks, a clean close is how a whole reply ends.
