"""What the server sends on one socket."""

import msgspec
from aiohttp import WSMsgType, web

from workerpool.errors import TTSError
from workerpool.http.errors import problem_of
from workerpool.http.front import Call, Front


class Outbox:
    def __init__(self, front: Front, socket: web.WebSocketResponse) -> None:
        self.sentences = 0  # The count goes on after a cancel.
        self._front, self._socket = front, socket

    async def audio(self, chunk: bytes) -> None:
        await self._socket.send_bytes(chunk)

    async def event(self, kind: str, **fields: object) -> None:
        await self._socket.send_frame(msgspec.json.encode({"type": kind, **fields}), WSMsgType.TEXT)

    async def error(self, error: TTSError, call: Call, **fields: object) -> None:
        self._front.refuse(call, error)
        problem = problem_of(error)
        await self.event("error", message=problem.message, error=problem, **fields)
