"""The two WebSockets: `stream-input` speaks one text, and `multi-stream-input` one for each context."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec
from aiohttp import web

from workerpool.audio import Encoding
from workerpool.errors import InvalidRequest, TooLarge, TTSError
from workerpool.http.elevenlabs.context import Context, error_fields
from workerpool.http.elevenlabs.options import SPEECH_PATH, encoding_of, options_of
from workerpool.http.elevenlabs.voices import voice_option
from workerpool.http.front import FRONT
from workerpool.http.websocket.socket import Socket
from workerpool.session import Config, Sentence, read_config

routes = web.RouteTableDef()

MAX_CONTEXTS = 32
MAX_ID_CHARACTERS = 256


@routes.get(f"{SPEECH_PATH}/stream-input", allow_head=False)
async def stream_input(request: web.Request) -> web.WebSocketResponse:
    return await _OneTextSocket(request, await _Handshake.of(request)).serve()


@routes.get(f"{SPEECH_PATH}/multi-stream-input", allow_head=False)
async def multi_stream_input(request: web.Request) -> web.WebSocketResponse:
    return await _ContextsSocket(request, await _Handshake.of(request)).serve()


@dataclass(frozen=True)
class _Handshake:
    """What the address asks for. It is checked before the socket opens, where both frameworks report a refusal."""

    options: dict[str, Any]
    config: Config
    encoding: Encoding
    auto_mode: bool
    sync_alignment: bool

    @classmethod
    async def of(cls, request: web.Request) -> Self:
        query = request.query
        switches = _switch(query, "auto_mode"), _switch(query, "sync_alignment")
        encoding, options = encoding_of(query), options_of(request, query) | {"voice": await voice_option(request)}
        return cls(options, await read_config(request.app[FRONT], options, fills_silence=True), encoding, *switches)


class _ElevenLabsSocket(Socket):
    def __init__(self, request: web.Request, handshake: _Handshake) -> None:
        super().__init__(request)
        self.handshake = handshake

    async def report(self, error: TTSError) -> None:
        await self.send(error_fields(error))

    async def write(self, context: Context, message: Mapping[str, Any]) -> None:
        """Take a message's settings, its text and its flush."""
        if options := options_of(self._request, message):
            context.options |= options
            context.config = await read_config(self.front, self.handshake.options | context.options, fills_silence=True)
        session, text = context.session, _text_of(message)
        if text.strip() or session.open_reply:  # Otherwise it only opens the context, or keeps it alive.
            session.add(text, context.config)
        if self.handshake.auto_mode and text.strip():
            session.end_sentence()
        if _switch(message, "flush") and session.open_reply:
            session.commit(context.config)


class _OneTextSocket(_ElevenLabsSocket):
    def __init__(self, request: web.Request, handshake: _Handshake) -> None:
        super().__init__(request, handshake)
        self._context = Context(self, handshake.config, handshake.encoding, timed_from_start=handshake.sync_alignment)

    async def obey(self, message: dict[str, Any]) -> None:
        if self.finishing:
            if _text_of(message).strip():
                await self.warn(InvalidRequest("Text came after the empty one that ends the stream.", param="text"))
            return
        await self.write(self._context, message)
        if message.get("text") == "":
            self._context.session.close()
            self.finish()


class _NamedContext(Context):
    def __init__(self, socket: "_ContextsSocket", name: str | None) -> None:
        handshake = socket.handshake
        super().__init__(socket, handshake.config, handshake.encoding, timed_from_start=handshake.sync_alignment)
        self.has_failed = False
        self.ended = asyncio.Event()
        self._name, self._contexts = name, socket.contexts
        self._earlier = self._contexts.get(name)  # It had this id, and must end before this one is heard.
        self._contexts[name] = self

    async def send(self, **fields: object) -> None:
        await super().send(contextId=self._name, **fields)

    async def failed(self, error: TTSError) -> None:
        """The other contexts go on. This one speaks no more, since the rest would sound like its whole text."""
        self.has_failed = True
        await self.send(**error_fields(error))
        self.session.cancel()

    async def sentence_started(self, sentence: Sentence) -> None:
        await self._wait_for_earlier()

    async def closed(self) -> None:
        await self._wait_for_earlier()
        await super().closed()
        if self._contexts.get(self._name) is self:
            del self._contexts[self._name]
        self.ended.set()

    def close(self) -> None:
        self.session.drop_uncommitted()
        self.session.close()

    async def _wait_for_earlier(self) -> None:
        if self._earlier and not self._earlier.session.cut_off:  # One that a drain has cut off never ends.
            await self._earlier.ended.wait()
            self._earlier = None


class _ContextsSocket(_ElevenLabsSocket):
    def __init__(self, request: web.Request, handshake: _Handshake) -> None:
        super().__init__(request, handshake)
        self.contexts: dict[str | None, _NamedContext] = {}

    async def obey(self, message: dict[str, Any]) -> None:
        context = self.contexts.get(name := _context_id(message))
        opens = _text_of(message) or (not context and options_of(self._request, message))
        if opens and (not context or context.session.closing):
            if self.finishing:
                await self.warn(InvalidRequest("Text came after close_socket. Connect again.", param="text"))
                return
            context = self._new_context(name)
        if context and not (context.session.closing or context.has_failed):
            await self.write(context, message)
        if context and _switch(message, "close_context"):
            if context.session.closing:  # Pipecat interrupts in this way once it has sent all its text.
                context.session.cancel()
            context.close()
        if _switch(message, "close_socket"):
            for context in self.contexts.values():
                context.close()
            self.finish()

    def _new_context(self, name: str | None) -> _NamedContext:
        if len(self.sessions) >= MAX_CONTEXTS:
            raise TooLarge(f"A socket has at most {MAX_CONTEXTS} contexts; wait for one to end.", param="context_id")
        unused = [each for each in self.contexts.values() if each.session.idle and not each.session.closing]
        if len(unused) >= MAX_CONTEXTS // 2:  # Some clients never close one.
            unused[0].close()
        return _NamedContext(self, name)


def _text_of(message: Mapping[str, Any]) -> str:
    if not isinstance(text := message.get("text"), str | None):
        raise InvalidRequest("Bad value for text: send a string.", param="text")
    return text or ""


def _context_id(message: Mapping[str, Any]) -> str | None:
    if (name := message.get("context_id")) is None or (isinstance(name, str) and len(name) <= MAX_ID_CHARACTERS):
        return name
    raise InvalidRequest(f"context_id is a string of at most {MAX_ID_CHARACTERS} characters.", param="context_id")


def _switch(fields: Mapping[str, Any], name: str) -> bool:
    try:
        return msgspec.convert(fields.get(name) or False, bool, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        raise InvalidRequest(f"Bad value for {name}: use true or false.", param=name) from None
