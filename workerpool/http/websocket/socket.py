"""What every WebSocket protocol shares: the handshake, JSON messages, and the close code."""

import abc
import contextlib
import json
from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from workerpool.errors import InvalidRequest, TTSError, Unavailable
from workerpool.http.connection import connection_of
from workerpool.http.errors import drop_tracebacks, explain
from workerpool.http.fields import MAX_BODY_BYTES, json_object
from workerpool.http.front import CALL, FRONT
from workerpool.http.websocket.inbox import Inbox
from workerpool.session import Conversation
from workerpool.session.surrogates import HALF

WRITE_BYTES = 2**14

_CLOSE_CODES = {
    413: WSCloseCode.MESSAGE_TOO_BIG,
    429: WSCloseCode.TRY_AGAIN_LATER,
    500: WSCloseCode.INTERNAL_ERROR,
    503: WSCloseCode.TRY_AGAIN_LATER,
}


class Socket(Conversation[str | bytes]):
    def __init__(self, request: web.Request) -> None:
        self.front = request.app[FRONT]
        super().__init__(self.front, request[CALL])
        self._request = request
        self._socket = web.WebSocketResponse(
            timeout=self.front.pool.settings.reader_timeout,  # The client's close comes after it has read the audio.
            autoping=False,  # The inbox answers them, so that it can take them out of its count.
            compress=False,
            max_msg_size=MAX_BODY_BYTES,
            writer_limit=WRITE_BYTES,
        )
        self._inbox = Inbox(self.front, self._socket, self.call)

    @abc.abstractmethod
    async def obey(self, message: dict[str, Any]) -> None:
        """An error that it raises is reported, and closes the socket."""

    @abc.abstractmethod
    async def report(self, error: TTSError) -> None:
        """Send an error in the protocol's own form."""

    async def finished(self) -> None:
        """Send what comes last, after a `finish`."""

    async def serve(self) -> web.WebSocketResponse:
        if not self._is_handshake():
            raise InvalidRequest(
                "This route is a WebSocket. Connect with a WebSocket client, or POST /v1/audio/speech."
            )
        self.front.check_open()
        connection_of(self._request).admit = self._inbox.admit
        try:
            await self._socket.prepare(self._request)
            with self.front.working():
                code = await self._converse()
            await self._socket.close(code=code)
            return self._socket
        finally:
            # Its sessions refer back to it, so half a large message would wait for the garbage collector.
            del self._request, self._socket, self._inbox

    async def send(self, message: Mapping[str, object]) -> None:
        """Bytes in it become base64."""
        await self._socket.send_frame(msgspec.json.encode(message), WSMsgType.TEXT)

    async def send_bytes(self, data: bytes) -> None:
        await self._socket.send_bytes(data)

    async def warn(self, error: TTSError) -> None:
        """Count and report an error, and stay open."""
        self.count(error)
        await self.report(error)

    @property
    def patience(self) -> float:
        return self.front.http.client_timeout

    async def receive(self) -> str | bytes | None:
        return await self._inbox.receive(self.patience)

    async def handle(self, message: str | bytes) -> None:
        try:
            fields = await self.front.parse(len(message), _fields_of, message)
        except InvalidRequest as error:
            await self.warn(error)
        else:
            await self.obey(fields)

    async def _converse(self) -> int:
        """Talk until either side is done, and return the close code."""
        try:
            if await self.run():
                await self.finished()
        except ConnectionError:
            raise
        except Exception as raised:
            error = explain(raised, self.call.id)
            drop_tracebacks(raised)
            await self.warn(error)
            if isinstance(error, Unavailable) and self.front.draining.done():
                return WSCloseCode.GOING_AWAY
            return _CLOSE_CODES.get(error.status, WSCloseCode.POLICY_VIOLATION)
        return WSCloseCode.OK

    def _is_handshake(self) -> bool:
        try:
            return bool(self._socket.can_prepare(self._request))
        except ValueError:  # A header is not ASCII.
            return False


def _fields_of(data: str | bytes) -> dict[str, Any]:
    """Only `text` may hold half a character, which a session joins to the other half."""
    try:
        return json_object(data)
    except InvalidRequest:
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(data):  # Unlike msgspec, it takes a lone surrogate.
                case {"text": str(text), **others} if HALF.search(text):
                    return json_object(json.dumps(others)) | {"text": text}
        raise
