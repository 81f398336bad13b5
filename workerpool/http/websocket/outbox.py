"""What the server sends on one socket."""

from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import WSMsgType, web

from workerpool.audio import Encoding
from workerpool.errors import TTSError
from workerpool.http.errors import problem_of
from workerpool.http.front import Call, Front


class Outbox:
    def __init__(self, front: Front, socket: web.WebSocketResponse) -> None:
        self.sentences = self.commits = self.audio_bytes = 0  # The counts go on after a cancel.
        self.playing = False  # Between an `audio.start` and its `audio.done`.
        self._endings = set[str]()
        self._front, self._socket = front, socket

    async def play(self, call: Call, text: str, encoding: Encoding, send_audio: Callable[[], Awaitable[str]]) -> bool:
        """Send `audio.start`, the audio and `audio.done`. False if `send_audio`, which says how it ended, fails."""
        index, bytes_before = self.sentences, self.audio_bytes
        self.sentences, self.playing = index + 1, True
        await self._event(
            "audio.start",
            sentence_index=index,
            sentence_text=text,
            request_id=call.id,
            format=encoding.format,
            sample_rate=encoding.rate,
        )
        try:
            ending = await send_audio()
        except TTSError as error:
            ending = "error"
            await self.error(error, call, sentence_index=index)
        self._endings.add(ending)
        sent = self.audio_bytes - bytes_before
        await self._event(
            "audio.done", sentence_index=index, total_bytes=sent, error=ending == "error", finish_reason=ending
        )
        self.playing = False
        return ending != "error"

    async def audio(self, chunk: bytes) -> None:
        if chunk:
            await self._socket.send_bytes(chunk)
            self.audio_bytes += len(chunk)

    async def committed(self, session_id: str, sentences: int) -> None:
        self.commits += 1
        await self._event(
            "input.committed",
            session_id=session_id,
            segment_index=self.commits - 1,
            segment_sentences=sentences,
            total_sentences=self.sentences,
        )

    async def cancelled(self) -> None:
        self.playing = False
        self._endings.clear()
        await self._event("audio.cancelled")

    async def session_done(self) -> None:
        worst = next((ending for ending in ("error", "length") if ending in self._endings), "stop")
        await self._event("session.done", total_sentences=self.sentences, finish_reason=worst)

    async def error(self, error: TTSError, call: Call, **fields: object) -> None:
        self._front.refuse(call, error)
        problem = problem_of(error)
        await self._event("error", message=problem.message, error=problem, **fields)

    async def _event(self, kind: str, **fields: object) -> None:
        await self._socket.send_frame(msgspec.json.encode({"type": kind, **fields}), WSMsgType.TEXT)
