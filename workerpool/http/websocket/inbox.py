"""What the client sends on one socket."""

import asyncio

from aiohttp import WSMsgType, web

from workerpool.errors import QueueFull
from workerpool.http.front import Call, Front

CONTROL_HEADER_BYTES = 6  # Of a client's ping or pong, with its mask.


class Inbox:
    """A message counts against the budget of bodies while it arrives and is parsed."""

    def __init__(self, front: Front, socket: web.WebSocketResponse, call: Call) -> None:
        self._bodies, self._socket, self._id = front.bodies, socket, call.id
        self._bytes = 0  # Since the last whole message.
        self._refusal: str | None = None
        self._waiting: asyncio.Timeout | None = None

    def admit(self, size: int) -> bool:
        """Whether the connection may pass on this many more bytes. After one refusal, no message can be whole."""
        if not self._refusal:
            self._bytes += size
            try:
                self._bodies.hold(self._id, self._bytes)
            except QueueFull as error:
                self._refusal = error.message
                if self._waiting:
                    self._waiting.reschedule(0)
        return not self._refusal

    async def receive(self, patience: float) -> str | bytes | None:
        """The next message, or None once the client has gone."""
        try:
            async with asyncio.timeout(0 if self._refusal else None) as self._waiting:
                return await self._receive(patience)
        except TimeoutError:
            if self._refusal:
                raise QueueFull(self._refusal) from None
            raise
        finally:
            self._waiting = None

    async def _receive(self, patience: float) -> str | bytes | None:
        while True:
            self._bodies.release(self._id)
            self._bodies.hold(self._id, self._bytes)
            message = await self._socket.receive(patience)
            if message.type not in (WSMsgType.PING, WSMsgType.PONG):
                break
            # Only its own bytes, since it may come between the fragments of a message.
            self._bytes = max(0, self._bytes - CONTROL_HEADER_BYTES - len(message.data))
            if message.type == WSMsgType.PING:
                await self._socket.pong(message.data)
        self._bytes = 0
        return message.data if message.type in (WSMsgType.TEXT, WSMsgType.BINARY) else None
