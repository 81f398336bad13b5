"""Reads one client's messages and obeys them."""

import asyncio
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from workerpool.errors import InvalidRequest, Unavailable
from workerpool.http.errors import explain
from workerpool.http.fields import json_object
from workerpool.http.front import Call, Front
from workerpool.http.openai import in_their_names, options_of
from workerpool.http.websocket.narrator import Config, Narrator
from workerpool.http.websocket.outbox import Outbox

_CLOSE_CODES = {413: WSCloseCode.MESSAGE_TOO_BIG, 500: WSCloseCode.INTERNAL_ERROR, 503: WSCloseCode.TRY_AGAIN_LATER}


class Session:
    def __init__(self, front: Front, socket: web.WebSocketResponse, call: Call) -> None:
        self._front, self._socket, self._call = front, socket, call
        self._outbox = Outbox(front, socket)
        self._narrator: Narrator | None = None

    async def run(self) -> int:
        """Talk until either side is done, and return the close code."""
        try:
            await self._converse()
        except ConnectionError:
            raise
        except Exception as raised:
            error = explain(raised, self._call.id)
            await self._outbox.error(error, self._call)
            return _CLOSE_CODES.get(error.status, WSCloseCode.POLICY_VIOLATION)
        return WSCloseCode.OK

    async def _converse(self) -> None:
        receiving = asyncio.create_task(self._receive())
        try:
            while True:
                narrator = self._narrator
                events: list[asyncio.Future[Any]] = [receiving, *([narrator.task] if narrator else [])]
                if not (narrator and narrator.backlog.begun):  # Only text that has begun holds up a drain.
                    if self._front.draining.done():
                        raise Unavailable("The server is shutting down. Connect again shortly.")
                    events.append(self._front.draining)
                await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
                if narrator and narrator.task.done():
                    return narrator.task.result()
                if receiving.done():
                    if (data := receiving.result()) is None:
                        return None
                    await self._obey(data)
                    receiving = asyncio.create_task(self._receive())
        finally:
            if self._narrator:
                self._narrator.stop()
            receiving.cancel()
            await asyncio.gather(receiving, return_exceptions=True)

    async def _receive(self) -> str | bytes | None:
        """The next message, or None once the client has gone."""
        patience = self._front.http.client_timeout
        while True:
            try:
                message = await self._socket.receive(patience)
            except TimeoutError:
                if self._narrator and (self._narrator.playing or self._narrator.backlog.complete):
                    continue
                raise InvalidRequest(f"No message came for {patience:g} s. Send pings, or connect again.") from None
            return message.data if message.type in (WSMsgType.TEXT, WSMsgType.BINARY) else None

    async def _obey(self, data: str | bytes) -> None:
        """A bad message is reported and skipped, unless what follows would be said wrongly without it."""
        try:
            message = await self._front.parse(len(data), json_object, data)
            kind = self._check(message)
        except InvalidRequest as error:
            await self._outbox.error(error, self._call)
            return
        if kind == "session.config":
            await self._configure(message)
        elif not self._narrator:
            raise InvalidRequest("Send session.config first.", param="type")
        elif kind == "input.text":
            self._narrator.backlog.add(message["text"])
        elif kind == "input.done":
            self._narrator.backlog.finish()
        else:
            self._start_afresh(self._narrator.config)
            await self._outbox.event("audio.cancelled")

    def _check(self, message: dict[str, Any]) -> str:
        kind, backlog = message.get("type"), self._narrator and self._narrator.backlog
        if kind not in ("session.config", "input.text", "input.done", "input.cancel"):
            raise InvalidRequest("type is session.config, input.text, input.done or input.cancel.", param="type")
        if kind == "input.text" and not isinstance(message.get("text"), str):
            raise InvalidRequest("input.text needs a string in `text`.", param="text")
        if kind == "input.text" and backlog and backlog.complete:
            raise InvalidRequest("input.text came after input.done. Connect again for more.", param="type")
        if kind == "session.config" and backlog and (backlog.begun or backlog.complete):
            raise InvalidRequest("session.config comes before any text, or after input.cancel.", param="type")
        return str(kind)

    async def _configure(self, message: dict[str, Any]) -> None:
        if not isinstance(nested := message.get("session") or {}, dict):
            raise InvalidRequest("session must be an object of options.", param="session")
        values = options_of(message | nested, "pcm") | {"stream": True}
        with in_their_names():
            # Trying the options on a word finds a mistake now, and has the voices loaded before the first sentence.
            trial = await self._front.prepare(values | {"text": "Ready."})
        # A drawn seed holds for the whole session.
        self._start_afresh(Config(values | {"seed": trial.seed}, trial, self._call.traceparent))

    def _start_afresh(self, config: Config) -> None:
        if self._narrator:
            self._narrator.stop()
        self._narrator = Narrator(self._front, self._outbox, config)
