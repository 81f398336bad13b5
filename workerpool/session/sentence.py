"""One request's worth of a reply, and how a protocol is given its audio."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from workerpool.audio import Encoding
from workerpool.errors import TTSError
from workerpool.pool import Prepared, Request
from workerpool.session.reply import Reply
from workerpool.session.service import Call


@dataclass
class Sentence:
    """An incremental reply is one sentence, with no `text`."""

    reply: Reply
    text: str  # As it was written.
    call: Call
    request: Request | None = None  # None until it is queued.
    error: TTSError | None = None
    audio_bytes: int = 0

    @property
    def encoding(self) -> Encoding:
        return self.reply.config.template.encoding

    @property
    def finish_reason(self) -> Literal["stop", "length", "error"]:
        return self.request.finish_reason if self.request and not self.error else "error"

    def submit(self, prepared: Prepared) -> None:
        """Queue it now, or raise."""
        [self.request] = self.call.submit(prepared, in_session=True, listener=self.reply.playback)

    async def submit_when_room(self, prepared: Prepared, *, final: bool = True) -> Request:
        call = self.call
        request = await call.account.submit_when_room(
            prepared, call.id, call.arrived, call.traceparent, final=final, listener=self.reply.playback
        )
        self.request, call.accepted = request, True
        return request


class Listener:
    """What a session tells its protocol, in order. It hears no more of what has been dropped."""

    async def sentence_started(self, sentence: Sentence) -> None:
        """It may still have to wait for room in the queue."""

    async def audio(self, sentence: Sentence, chunk: bytes) -> None:
        """Never empty. In a format with a container, each sentence is a stream of its own."""

    async def sentence_ended(self, sentence: Sentence) -> None:
        """If it has an `error`, the rest of its reply is not spoken. Raising that error ends the conversation."""

    async def reply_ended(self, reply: Reply) -> None:
        """A committed reply has had its last sentence."""

    async def closed(self) -> None:
        """The session was asked to close, and has spoken all its text."""


class Player:
    """Takes a session's sentences to its listener."""

    def __init__(self, listener: Listener) -> None:
        self.audio_bytes = 0
        self.last_error: TTSError | None = None
        self._listener = listener

    async def play(self, sentence: Sentence, send_audio: Callable[[], Awaitable[None]]) -> None:
        await self._listener.sentence_started(sentence)
        try:
            await send_audio()
        except TTSError as error:
            sentence.error = self.last_error = error
            sentence.call.refuse(error)
        await self._listener.sentence_ended(sentence)

    async def audio(self, sentence: Sentence, chunk: bytes) -> None:
        if chunk:
            sentence.audio_bytes += len(chunk)
            await self._listener.audio(sentence, chunk)
            self.audio_bytes += len(chunk)
