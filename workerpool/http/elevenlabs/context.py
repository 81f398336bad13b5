"""One text on a socket. Its audio is one stream, and each sentence is followed by its times."""

import asyncio
import functools
import itertools
from collections.abc import Callable

from workerpool.audio import Encoding, StreamEncoder
from workerpool.errors import TTSError
from workerpool.http.errors import problem_of
from workerpool.http.websocket.socket import Socket
from workerpool.pool.buffers import SECOND
from workerpool.session import Config, Listener, Reply, Sentence

FLUSH_SILENCE = bytes(SECOND // 4)  # More than any encoder holds back.


def error_fields(error: TTSError) -> dict[str, object]:
    """LiveKit reads `error`, and ElevenLabs' SDK `message`."""
    problem = problem_of(error)
    return {"error": problem.message, "message": problem.message, "code": problem.code}


class Context(Listener):
    """Its session gives it plain PCM. A new mp3 or Ogg stream for each sentence would not join up."""

    def __init__(self, socket: Socket, config: Config, encoding: Encoding, *, timed_from_start: bool) -> None:
        self.config, self.session = config, socket.open(self)
        self.options: dict[str, object] = {}  # Those that its messages have set.
        self._socket, self._encoding, self._timed_from_start = socket, encoding, timed_from_start
        self._encoder: StreamEncoder | None = None
        self._encoding_step: asyncio.Future[bytes] | None = None
        self._pcm_bytes = self._flushed_bytes = self._origin_ms = 0

    async def send(self, **fields: object) -> None:
        await self._socket.send(dict.fromkeys(("audio", "isFinal", "alignment", "normalizedAlignment")) | fields)

    async def failed(self, error: TTSError) -> None:
        raise error

    async def audio(self, sentence: Sentence, chunk: bytes) -> None:
        await self._send_pcm(chunk)

    async def sentence_ended(self, sentence: Sentence) -> None:
        if sentence.error:
            await self.failed(sentence.error)
            return
        text = " ".join(sentence.text.split()) + " "  # Pipecat ends a word only at a space.
        start, end = (1000 * size // SECOND for size in (self._pcm_bytes - sentence.audio_bytes, self._pcm_bytes))
        edges = [start - self._origin_ms + (end - start) * at // len(text) for at in range(len(text) + 1)]
        durations = [later - earlier for earlier, later in itertools.pairwise(edges)]
        alignment = {"chars": list(text), "charStartTimesMs": edges[:-1], "charDurationsMs": durations}
        if not self._timed_from_start:
            self._origin_ms = end
        await self.send(alignment=alignment, normalizedAlignment=alignment)

    async def reply_ended(self, reply: Reply) -> None:
        """If no more audio follows a flush, silence pushes the last word out of the encoder."""
        is_held = self._pcm_bytes > self._flushed_bytes and not self._encoding.is_cheap
        if is_held and self.session.idle and not self.session.closing:
            await self._send_pcm(FLUSH_SILENCE)
            self._flushed_bytes = self._pcm_bytes

    async def closed(self) -> None:
        if self._pcm_bytes:
            await self._send_encoded(StreamEncoder.finish)
        await self.send(isFinal=True)

    async def _send_pcm(self, pcm: bytes) -> None:
        self._pcm_bytes += len(pcm)
        await self._send_encoded(functools.partial(StreamEncoder.feed, pcm=pcm))

    async def _send_encoded(self, step: Callable[[StreamEncoder], bytes]) -> None:
        def encode() -> bytes:
            self._encoder = self._encoder or StreamEncoder(self._encoding)
            return step(self._encoder)

        if self._encoding.is_cheap:
            audio = encode()
        else:
            # An interruption cannot stop a thread, and an encoder takes one at a time.
            if self._encoding_step and not self._encoding_step.done():
                await asyncio.wait([self._encoding_step])
            self._encoding_step = asyncio.ensure_future(self._socket.front.streams.run(encode))
            audio = await asyncio.shield(self._encoding_step)
        if audio:
            await self.send(audio=audio)
