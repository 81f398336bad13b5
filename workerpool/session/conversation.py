"""One client's connection: its messages, its sessions, the idle limit, and its part in a drain."""

import abc
import asyncio
from typing import Any, Generic, TypeVar

from workerpool.errors import InvalidRequest, TTSError, Unavailable
from workerpool.session.sentence import Listener
from workerpool.session.service import Call, Service
from workerpool.session.session import Session

IDLE_SECONDS = 2  # In a drain, a reply that waits this long for its next sentence is ended.
POLL_SECONDS = 0.05

Message = TypeVar("Message")


class Conversation(abc.ABC, Generic[Message]):
    def __init__(self, service: Service, call: Call) -> None:
        self.service, self.call = service, call
        self.sessions: list[Session] = []
        self.finishing = False

    @abc.abstractmethod
    async def receive(self) -> Message | None:
        """The next message, or None once the client has gone. It raises TimeoutError after `patience` of silence."""

    @property
    @abc.abstractmethod
    def patience(self) -> float:
        """Seconds that the client may be silent while the server owes it nothing."""

    @abc.abstractmethod
    async def handle(self, message: Message) -> None:
        """An error that it raises ends the conversation."""

    def open(self, listener: Listener) -> Session:
        """Sessions speak side by side."""
        self.sessions.append(session := Session(self.service, self.call, listener, self.sessions))
        return session

    def finish(self) -> None:
        """End the conversation once all its text is spoken."""
        self.finishing = True
        for session in self.sessions:
            session.end_open_reply()

    def count(self, error: TTSError) -> None:
        """Log and count an error. That of a sentence has been counted already."""
        if all(error is not session.player.last_error for session in self.sessions):
            self.call.refuse(error)

    async def run(self) -> bool:
        """True after a `finish`, and False if the client left. Any other ending is raised."""
        receiving, stopped = asyncio.create_task(self._next_message()), asyncio.create_task(self._until_stopped())
        try:
            while not self._has_finished():
                await self._wait(receiving, stopped)
                self._collect()
                if receiving.done():
                    if (message := receiving.result()) is None:
                        return False
                    await self.handle(message)
                    receiving = asyncio.create_task(self._next_message())
                elif stopped.done() and self._is_being_written():
                    raise Unavailable("The server stopped, and the reply was cut. Send what was not spoken again.")
            return True
        finally:
            speaking = [session.speaking for session in self.sessions if session.speaking]
            for task in receiving, stopped, *speaking:
                task.cancel()
            for session in self.sessions:
                session.replies.clear()  # Their text would wait for the garbage collector.
            await asyncio.gather(receiving, stopped, *speaking, return_exceptions=True)

    def _has_finished(self) -> bool:
        if any(session.speaking for session in self.sessions):
            return False
        if self.finishing and not any(session.cut_off for session in self.sessions):
            return True
        if self.service.draining.done():  # Only a reply that has begun holds up a drain.
            raise Unavailable("The server is shutting down. Connect again, and send what was not spoken.")
        return False

    def _collect(self) -> None:
        """Raise what a session raised, and forget those that have closed."""
        for session in list(self.sessions):
            if session.speaking and session.speaking.done():
                session.speaking.result()
                session.speaking = None
            if session.closed and not session.speaking:
                self.sessions.remove(session)

    async def _wait(self, receiving: asyncio.Task[Any], stopped: asyncio.Task[None]) -> None:
        """Until something happens. In a drain, end a reply that is idle, unless that would speak half a sentence."""
        draining, audio_bytes = self.service.draining.done(), self._audio_bytes()
        events: list[asyncio.Future[Any]] = [receiving, *filter(None, (each.speaking for each in self.sessions))]
        if not draining:
            events.append(self.service.draining)
        if self._is_being_written():
            events.append(stopped)
        done, _ = await asyncio.wait(
            events, timeout=IDLE_SECONDS if draining else None, return_when=asyncio.FIRST_COMPLETED
        )
        if done or self._is_busy(audio_bytes) or self.service.pool.status == "stopped":
            return
        for session in self.sessions:
            if (reply := session.open_reply) and (reply.between_sentences or reply.abandoned):
                session.end_open_reply()
                session.cut_off = True

    async def _next_message(self) -> Message | None:
        while True:
            audio_bytes, patience = self._audio_bytes(), self.patience
            try:
                return await self.receive()
            except TimeoutError:
                # A drain has its own limit, and counts what that cuts.
                if not (self._is_busy(audio_bytes) or self.service.draining.done()):
                    raise InvalidRequest(f"No message came for {patience:g} s. Send pings, or connect again.") from None

    async def _until_stopped(self) -> None:
        """Until a drain gives up. A reply that waits for text may have no request to learn that from."""
        await asyncio.wait([self.service.draining])
        while self.service.pool.status != "stopped":  # noqa: ASYNC110 - only at shutdown
            await asyncio.sleep(POLL_SECONDS)

    def _is_being_written(self) -> bool:
        return any(session.open_reply for session in self.sessions)

    def _audio_bytes(self) -> int:
        return sum(session.player.audio_bytes for session in self.sessions)

    def _is_busy(self, audio_bytes_before: int) -> bool:
        """Whether the server has sent more audio, or owes some."""
        first_replies = (session.replies[0] for session in self.sessions if session.replies)
        owes_audio = any(reply.complete or reply.owes_audio for reply in first_replies)
        return owes_audio or self._audio_bytes() != audio_bytes_before
