"""Reads one client's messages, and has its replies spoken in order."""

import asyncio
from typing import Any

from aiohttp import WSCloseCode

from workerpool.errors import InvalidRequest, QueueFull, Unavailable
from workerpool.http.errors import drop_tracebacks, explain
from workerpool.http.front import Call, Front
from workerpool.http.websocket.backlog import Backlog, Reply
from workerpool.http.websocket.by_sentence import SentenceSpeaker
from workerpool.http.websocket.config import Config, read_config
from workerpool.http.websocket.inbox import Inbox
from workerpool.http.websocket.incremental import IncrementalSpeaker
from workerpool.http.websocket.outbox import Outbox
from workerpool.http.websocket.surrogates import message_of

IDLE_SECONDS = 2  # In a drain, a reply that waits this long for its next sentence is ended.
POLL_SECONDS = 0.05

_TYPES = ("session.config", "input.text", "input.commit", "input.done", "input.cancel")
_CLOSE_CODES = {
    413: WSCloseCode.MESSAGE_TOO_BIG,
    429: WSCloseCode.TRY_AGAIN_LATER,
    500: WSCloseCode.INTERNAL_ERROR,
    503: WSCloseCode.TRY_AGAIN_LATER,
}


class Session:
    def __init__(self, front: Front, inbox: Inbox, outbox: Outbox, call: Call) -> None:
        self._front, self._inbox, self._outbox, self._call = front, inbox, outbox, call
        self._backlog = Backlog()
        self._config: Config | None = None
        self._speaking: asyncio.Task[None] | None = None  # The backlog's first reply.
        self._closing = False  # Because of a drain, no more text is taken.

    async def run(self) -> int:
        """Talk until either side is done, and return the close code."""
        try:
            await self._converse()
        except ConnectionError:
            raise
        except Exception as raised:
            error = explain(raised, self._call.id)
            drop_tracebacks(raised)
            await self._outbox.error(error, self._call)
            if isinstance(error, Unavailable) and self._front.draining.done():
                return WSCloseCode.GOING_AWAY
            return _CLOSE_CODES.get(error.status, WSCloseCode.POLICY_VIOLATION)
        return WSCloseCode.OK

    async def _converse(self) -> None:
        receiving, stopped = asyncio.create_task(self._receive()), asyncio.create_task(self._until_stopped())
        try:
            while True:
                if self._backlog.replies:
                    self._speaking = self._speaking or asyncio.create_task(self._speak(self._backlog.replies[0]))
                elif self._backlog.complete:
                    return await self._outbox.session_done()
                elif self._front.draining.done():  # Only a reply that has begun holds up a drain.
                    raise Unavailable("The server is shutting down. Connect again, and send what was not spoken.")
                await self._wait(receiving, stopped)
                if self._speaking and self._speaking.done():
                    self._speaking.result()
                    self._speaking = None
                    self._backlog.replies.popleft()
                elif receiving.done():
                    if (data := receiving.result()) is None:
                        return None
                    await self._obey(data)
                    receiving = asyncio.create_task(self._receive())
                elif self._inbox.refusal.done():
                    raise QueueFull(self._inbox.refusal.result())
                elif stopped.done() and self._backlog.open_reply:
                    raise Unavailable("The server stopped, and the reply was cut. Send what was not spoken again.")
        finally:
            self._drop_replies()
            receiving.cancel()
            stopped.cancel()
            await asyncio.gather(receiving, stopped, return_exceptions=True)

    async def _until_stopped(self) -> None:
        """Until a drain gives up. A reply that waits for text may have no request to learn that from."""
        await asyncio.wait([self._front.draining])
        while self._front.pool.status != "stopped":  # noqa: ASYNC110 - only at shutdown
            await asyncio.sleep(POLL_SECONDS)

    async def _wait(self, receiving: asyncio.Task[Any], stopped: asyncio.Task[None]) -> None:
        """Until something happens. In a drain, end a reply that is idle, unless that would speak half a sentence."""
        draining, audio_bytes = self._front.draining.done(), self._outbox.audio_bytes
        events: list[asyncio.Future[Any]] = [receiving, self._inbox.refusal]
        events += filter(None, [self._speaking, None if draining else self._front.draining])
        if self._backlog.open_reply:
            events.append(stopped)
        done, _ = await asyncio.wait(
            events, timeout=IDLE_SECONDS if draining else None, return_when=asyncio.FIRST_COMPLETED
        )
        idle = not (done or self._is_busy(audio_bytes))
        if idle and (reply := self._backlog.open_reply) and (reply.between_sentences or reply.abandoned):
            reply.end(committed=False)
            self._closing = True

    async def _speak(self, reply: Reply) -> None:
        before = self._outbox.sentences
        speaker = IncrementalSpeaker if reply.config.incremental else SentenceSpeaker
        await speaker(self._front, self._outbox, reply).speak()
        reply.abandoned = True
        while await reply.take(slices=64):  # A reply that failed or met `max_seconds` still ends at its commit.
            pass
        if reply.committed:
            await self._outbox.committed(self._call.id, self._outbox.sentences - before)

    def _drop_replies(self) -> None:
        if self._speaking:
            self._speaking.cancel()
        self._speaking, self._backlog = None, Backlog()

    async def _receive(self) -> str | bytes | None:
        patience = self._front.http.client_timeout
        while True:
            audio_bytes = self._outbox.audio_bytes
            try:
                return await self._inbox.receive(patience)
            except TimeoutError:
                # A drain has its own limit, and counts what that cuts.
                if not (self._is_busy(audio_bytes) or self._front.draining.done()):
                    raise InvalidRequest(f"No message came for {patience:g} s. Send pings, or connect again.") from None

    def _is_busy(self, audio_bytes_before: int) -> bool:
        """Whether the server has sent more audio, or owes some. An open incremental reply may be waiting for text."""
        if self._outbox.audio_bytes > audio_bytes_before:
            return True
        if not self._backlog.replies:
            return False
        reply = self._backlog.replies[0]
        return reply.complete or reply.needs_room or (self._outbox.playing and not reply.config.incremental)

    async def _obey(self, data: str | bytes) -> None:
        """A bad message is reported and skipped, unless what follows would be said wrongly without it."""
        try:
            message = await self._front.parse(len(data), message_of, data)
            kind = self._check(message)
        except InvalidRequest as error:
            await self._outbox.error(error, self._call)
            return
        if kind in ("input.text", "input.commit") and self._front.draining.done() and not self._backlog.open_reply:
            self._closing = True  # A client that kept beginning replies would hold up the drain for ever.
        if self._closing and kind != "input.cancel":
            return
        if kind == "session.config":
            self._config = await read_config(self._front, message, self._call.traceparent, self._config)
        elif not self._config:
            raise InvalidRequest("Send session.config first.", param="type")
        elif kind == "input.text":
            self._backlog.add(message["text"], self._config)
        elif kind == "input.commit":
            self._backlog.commit(self._config)
        elif kind == "input.done":
            self._backlog.finish()
        else:
            self._drop_replies()
            await self._outbox.cancelled()

    def _check(self, message: dict[str, Any]) -> str:
        if (kind := message.get("type")) not in _TYPES:
            raise InvalidRequest(f"type is {', '.join(_TYPES[:-1])} or {_TYPES[-1]}.", param="type")
        if kind == "input.text" and not isinstance(message.get("text"), str):
            raise InvalidRequest("input.text needs a string in `text`.", param="text")
        if kind not in ("input.done", "input.cancel") and self._backlog.complete:
            raise InvalidRequest(f"{kind} came after input.done. Connect again for more.", param="type")
        if kind == "session.config" and self._backlog.open_reply:
            raise InvalidRequest(
                "session.config comes before any text, or after input.commit or input.cancel.", param="type"
            )
        return str(kind)
