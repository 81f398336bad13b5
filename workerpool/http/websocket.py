"""GET /v1/audio/speech/stream: text in as it is written, audio out sentence by sentence."""

import asyncio
import collections
import contextlib
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from workerpool.errors import InvalidRequest, RanAway, TooLarge, TTSError, Unavailable
from workerpool.http.dialogue import Dialogue
from workerpool.http.errors import explain, problem_of
from workerpool.http.fields import MAX_BODY_BYTES, json_object
from workerpool.http.front import CALL, FRONT, Call, Front
from workerpool.http.openai import in_their_names, options_of
from workerpool.options import MAX_TEXT_BYTES
from workerpool.pool import Order, Request
from workerpool.text import SentenceStream, is_speakable

routes = web.RouteTableDef()

SLICE_CHARS = 256  # Text is split into sentences on the event loop, this much at a time.
WRITE_BYTES = 2**14
_CLOSE_CODES = {413: WSCloseCode.MESSAGE_TOO_BIG, 500: WSCloseCode.INTERNAL_ERROR, 503: WSCloseCode.TRY_AGAIN_LATER}


@routes.get("/v1/audio/speech/stream", allow_head=False)
async def speech_stream(request: web.Request) -> web.WebSocketResponse:
    front = request.app[FRONT]
    socket = web.WebSocketResponse(
        timeout=front.pool.settings.reader_timeout,  # The client's close comes after it has read the last audio.
        compress=False,
        max_msg_size=MAX_BODY_BYTES,
        writer_limit=WRITE_BYTES,
    )
    if not _is_handshake(socket, request):
        raise InvalidRequest("This route is a WebSocket. Connect with a WebSocket client, or POST /v1/audio/speech.")
    front.check_open()
    await socket.prepare(request)
    with front.working():
        code = await Session(front, socket, request[CALL]).run()
    await socket.close(code=code)
    return socket


def _is_handshake(socket: web.WebSocketResponse, request: web.Request) -> bool:
    try:
        return bool(socket.can_prepare(request))
    except ValueError:  # A header is not ASCII.
        return False


class Text:
    """What the client has written and the server has not yet begun to say."""

    def __init__(self, splitter: SentenceStream) -> None:
        self.begun = self.complete = False
        self._unsplit = collections.deque[str]()
        self._unsplit_bytes = 0
        self._splitter = splitter
        self._sentences = collections.deque[str]()
        self._arrived = asyncio.Event()

    def add(self, piece: str) -> None:
        self._unsplit_bytes += len(piece.encode())
        if self._unsplit_bytes > MAX_TEXT_BYTES:
            raise TooLarge("Over 1 MiB of text is waiting; send more as the audio arrives.", param="text")
        self._unsplit.extend(piece[at : at + SLICE_CHARS] for at in range(0, len(piece), SLICE_CHARS))
        self.begun |= bool(piece)
        self._arrived.set()

    def finish(self) -> None:
        self.complete = True
        self._arrived.set()

    async def sentence(self) -> str | None:
        """The next one that has something to say, or None at the end."""
        while True:
            if self._sentences:
                if is_speakable(sentence := self._sentences.popleft(), self._splitter.voices):
                    return sentence
            elif self._unsplit:
                piece = self._unsplit.popleft()
                self._unsplit_bytes -= len(piece.encode())
                self._sentences += self._splitter.feed(piece)
                await asyncio.sleep(0)
            elif not self.complete:
                self._arrived.clear()
                await self._arrived.wait()
            elif rest := self._splitter.flush():
                self._sentences += rest
            else:
                return None


@dataclass
class Sentence:
    text: str
    call: Call
    order: Order | TTSError
    take: Request | None = None


class Speaker:
    """Says one `Text` in order. While a sentence is sent, the next one is being made."""

    def __init__(self, session: "Session", values: dict[str, Any], sample: Order) -> None:
        self.text = Text(SentenceStream(sample.options.voice))
        self.playing = False
        self._session, self._front = session, session.front
        self._values = values | {"seed": sample.seed}  # A drawn seed holds for the whole session.
        self._dialogue = Dialogue(sample.options, self._front.pool.library)
        self._takes: set[Request] = set()
        self._ahead = asyncio.create_task(self._upcoming())
        self.task = asyncio.create_task(self._speak())

    def stop(self) -> None:
        self.task.cancel()
        self._ahead.cancel()
        for take in self._takes:
            take.cancel()

    async def _speak(self) -> None:
        endings = set[str]()
        while sentence := await self._ahead:
            self.playing = True
            endings.add(await self._play(sentence))
            self.playing = False
        worst = next((ending for ending in ("error", "length") if ending in endings), "stop")
        await self._session.send("session.done", total_sentences=self._session.sentences, finish_reason=worst)

    async def _upcoming(self) -> Sentence | None:
        if (text := await self.text.sentence()) is None:
            return None
        call = Call(self._session.call.traceparent)
        try:
            values = await self._front.quick.run(self._dialogue.options_for, text)
            sentence = Sentence(text, call, await self._front.prepare(self._values | values))
        except TTSError as error:
            return Sentence(text, call, error)
        with contextlib.suppress(TTSError):  # It asks again when its turn comes, and the queue may have room by then.
            self._submit(sentence)
        return sentence

    def _submit(self, sentence: Sentence) -> Request:
        if isinstance(sentence.order, TTSError):
            raise sentence.order
        [sentence.take] = self._front.submit(sentence.order, sentence.call, continues=True)
        self._takes.add(sentence.take)
        return sentence.take

    async def _play(self, sentence: Sentence) -> str:
        session, before = self._session, self._ahead
        index, sent, ending = session.sentences, 0, "length"
        session.sentences += 1
        await session.send(
            "audio.start",
            sentence_index=index,
            sentence_text=sentence.text,
            request_id=sentence.call.id,
            **session.audio,
        )
        try:
            take = sentence.take or self._submit(sentence)
            async for chunk in self._front.encoded(take):
                if self._ahead is before:  # Not sooner, or its prefill would hold up this sentence's first audio.
                    self._ahead = asyncio.create_task(self._upcoming())
                if chunk:
                    await session.socket.send_bytes(chunk)
                    sent += len(chunk)
            ending = take.finish_reason
        except RanAway:
            pass
        except TTSError as error:
            ending = "error"
            await session.report(error, sentence.call, sentence_index=index)
        if sentence.take:
            self._takes.remove(sentence.take)
        if self._ahead is before:
            self._ahead = asyncio.create_task(self._upcoming())
        await session.send(
            "audio.done", sentence_index=index, total_bytes=sent, error=ending == "error", finish_reason=ending
        )
        return ending


class Session:
    def __init__(self, front: Front, socket: web.WebSocketResponse, call: Call) -> None:
        self.front, self.socket, self.call = front, socket, call
        self.sentences = 0
        self.audio: dict[str, object] = {}  # What `audio.start` says of the format.
        self._config: tuple[dict[str, Any], Order] | None = None
        self._speaker: Speaker | None = None

    async def run(self) -> int:
        """Talk until either side is done, and return the close code."""
        try:
            await self._converse()
        except ConnectionError:
            raise
        except Exception as raised:
            error = explain(raised, self.call.id)
            await self.report(error, self.call)
            return _CLOSE_CODES.get(error.status, WSCloseCode.POLICY_VIOLATION)
        return WSCloseCode.OK

    async def send(self, kind: str, **fields: object) -> None:
        await self.socket.send_frame(msgspec.json.encode({"type": kind, **fields}), WSMsgType.TEXT)

    async def report(self, error: TTSError, call: Call, **fields: object) -> None:
        self.front.refuse(call, error)
        problem = problem_of(error)
        await self.send("error", message=problem.message, error=problem, **fields)

    async def _converse(self) -> None:
        receiving = asyncio.create_task(self._receive())
        try:
            while True:
                speaker = self._speaker
                events: list[asyncio.Future[Any]] = [receiving, *([speaker.task] if speaker else [])]
                if not (speaker and speaker.text.begun):  # Only text that has begun holds up a drain.
                    if self.front.draining.done():
                        raise Unavailable("The server is shutting down. Connect again shortly.")
                    events.append(self.front.draining)
                await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
                if speaker and speaker.task.done():
                    return speaker.task.result()
                if receiving.done():
                    if (data := receiving.result()) is None:
                        return None
                    await self._obey(data)
                    receiving = asyncio.create_task(self._receive())
        finally:
            if self._speaker:
                self._speaker.stop()
            receiving.cancel()
            await asyncio.gather(receiving, return_exceptions=True)

    async def _receive(self) -> str | bytes | None:
        """The next message, or None once the client has gone."""
        patience = self.front.http.client_timeout
        while True:
            try:
                message = await self.socket.receive(patience)
            except TimeoutError:
                if self._speaker and (self._speaker.playing or self._speaker.text.complete):
                    continue
                raise InvalidRequest(f"No message came for {patience:g} s. Send pings, or connect again.") from None
            return message.data if message.type in (WSMsgType.TEXT, WSMsgType.BINARY) else None

    async def _obey(self, data: str | bytes) -> None:
        """A bad message is reported and skipped, unless what follows would be said wrongly without it."""
        try:
            message = await self.front.parse(len(data), json_object, data)
            kind = self._check(message)
        except InvalidRequest as error:
            await self.report(error, self.call)
            return
        if kind == "session.config":
            await self._configure(message)
        elif not (self._speaker and self._config):
            raise InvalidRequest("Send session.config first.", param="type")
        elif kind == "input.text":
            self._speaker.text.add(message["text"])
        elif kind == "input.done":
            self._speaker.text.finish()
        else:
            self._speaker.stop()
            self._speaker = Speaker(self, *self._config)
            await self.send("audio.cancelled")

    def _check(self, message: dict[str, Any]) -> str:
        kind, text = message.get("type"), self._speaker and self._speaker.text
        if kind not in ("session.config", "input.text", "input.done", "input.cancel"):
            raise InvalidRequest("type is session.config, input.text, input.done or input.cancel.", param="type")
        if kind == "input.text" and not isinstance(message.get("text"), str):
            raise InvalidRequest("input.text needs a string in `text`.", param="text")
        if kind == "input.text" and text and text.complete:
            raise InvalidRequest("input.text came after input.done. Connect again for more.", param="type")
        if kind == "session.config" and text and (text.begun or text.complete):
            raise InvalidRequest("session.config comes before any text, or after input.cancel.", param="type")
        return str(kind)

    async def _configure(self, message: dict[str, Any]) -> None:
        if not isinstance(nested := message.get("session") or {}, dict):
            raise InvalidRequest("session must be an object of options.", param="session")
        values = options_of(message | nested, "pcm") | {"stream": True}
        with in_their_names():
            # Trying the options on a word finds a mistake now, and has the voices loaded before the first sentence.
            sample = await self.front.prepare(values | {"text": "Ready."})
        if self._speaker:
            self._speaker.stop()
        self.audio = {"format": sample.encoding.format, "sample_rate": sample.encoding.rate}
        self._config = values, sample
        self._speaker = Speaker(self, values, sample)
