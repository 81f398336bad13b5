"""GET /v1/realtime: OpenAI's Realtime API, as far as a speech service uses it. Each response reads its input aloud."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct, field

from workerpool.errors import InvalidRequest, TooLarge, TTSError
from workerpool.http.errors import problem_of
from workerpool.http.openai import refuse_voice_in_query
from workerpool.http.websocket.socket import Socket
from workerpool.pool import new_request_id
from workerpool.session import Config, Listener, Reply, Sentence, read_config, refuse_other_voice
from workerpool.session.compatible import adapter_option

routes = web.RouteTableDef()

T = TypeVar("T")
MAX_METADATA_BYTES = 2**14  # More than OpenAI allows. It is kept until its response is done.

_FORMATS = {"audio/pcm": "pcm", "audio/pcmu": "mulaw", "audio/pcma": "alaw"}


class NotActive(InvalidRequest):
    code = "response_cancel_not_active"


class _Format(Struct):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None


class _CustomVoice(Struct):
    id: str


class _Output(Struct):
    format: _Format | None = None
    voice: str | _CustomVoice | None = None
    speed: float | None = None


class _Audio(Struct):
    output: dict[str, Any] = field(default_factory=dict)


class _Settings(Struct):
    """Of a session or of one response."""

    audio: _Audio = field(default_factory=_Audio)
    voice: str | _CustomVoice | None = None  # Where the API's beta had it.


class _Part(Struct):
    text: str


class _Item(Struct):
    content: list[_Part]


class _Input(Struct):
    input: list[_Item] = field(default_factory=list)


@dataclass
class _Response:
    id: str
    metadata: object
    error: TTSError | None = None


@routes.get("/v1/realtime", allow_head=False)
async def realtime(request: web.Request) -> web.WebSocketResponse:
    refuse_voice_in_query(request)
    return await RealtimeSocket(request).serve()


class RealtimeSocket(Socket, Listener):
    def __init__(self, request: web.Request) -> None:
        super().__init__(request)
        self._session = self.open(self)
        self._options = adapter_option(request.query.get("model"), self.front.pool.model)
        self._responses: dict[Reply, _Response] = {}

    async def run(self) -> bool:
        await self._session_event("session.created")
        return await super().run()

    async def obey(self, message: dict[str, Any]) -> None:
        match message.get("type"):
            case "session.update":
                # A refusal closes the socket, or later responses would be in the wrong voice or format.
                options = self._options | _options_of(message.get("session"), "session")
                options |= adapter_option(message["session"].get("model"), self.front.pool.model)
                await read_config(self.front, options)
                self._options = options
                await self._session_event("session.updated")
            case "response.create":
                await self._create(message.get("response") or {})
            case "response.cancel":
                await self._cancel(message.get("response_id"))
            case _:
                known = "This server only reads text aloud: type is session.update, response.create or response.cancel."
                await self.warn(InvalidRequest(known, param="type"))

    async def _create(self, fields: object) -> None:
        """A bad one fails as a response, since a client goes on waiting for audio after a bare `error`."""
        response = _Response(f"resp_{new_request_id()}", metadata={})
        try:
            try:
                response.metadata = _metadata_of(fields)
            finally:
                await self._response_event("response.created", response, "in_progress")
            text, config = _text_of(fields), await self._config_of(fields)
            self.front.check_open()
            self._session.add(text, config)
        except TTSError as error:
            self.count(error)
            response.error = error
            await self._end(response)
        else:
            if reply := self._session.commit(config):
                self._responses[reply] = response

    async def _config_of(self, fields: object) -> Config:
        return await read_config(self.front, self._options | _options_of(fields, "response"), fills_silence=True)

    async def _cancel(self, response_id: object) -> None:
        """With no id, all of them."""
        cancelled = [reply for reply, response in self._responses.items() if response_id in (None, response.id)]
        if not cancelled:  # It crossed a `response.done`, which is nobody's mistake, so it is not counted.
            await self.report(NotActive("There is no such response in progress.", param="response_id"))
        for reply in reversed(cancelled):
            self._session.drop(reply)
        for response in [self._responses.pop(reply) for reply in cancelled]:
            await self._response_event("response.done", response, "cancelled", reason="client_cancelled")

    async def audio(self, sentence: Sentence, chunk: bytes) -> None:
        await self._audio_event("response.output_audio.delta", self._responses[sentence.reply], delta=chunk)

    async def sentence_ended(self, sentence: Sentence) -> None:
        self._responses[sentence.reply].error = sentence.error

    async def reply_ended(self, reply: Reply) -> None:
        await self._end(self._responses.pop(reply))

    async def report(self, error: TTSError) -> None:
        await self._event("error", error=problem_of(error))

    async def _end(self, response: _Response) -> None:
        if response.error:
            await self._response_event("response.done", response, "failed", error=problem_of(response.error))
        else:
            await self._audio_event("response.output_audio.done", response)
            await self._response_event("response.done", response, "completed")

    async def _session_event(self, kind: str) -> None:
        session = {"id": f"sess_{self.call.id}", "object": "realtime.session", "type": "realtime"}
        await self._event(kind, session=session | {"output_modalities": ["audio"]})

    async def _response_event(self, kind: str, response: _Response, status: str, **details: object) -> None:
        known = {"id": response.id, "object": "realtime.response", "metadata": response.metadata, "output": []}
        state = {"status": status, "status_details": {"type": status, **details} if details else None}
        await self._event(kind, response=known | state)

    async def _audio_event(self, kind: str, response: _Response, **fields: object) -> None:
        item_id = response.id.replace("resp", "item")
        await self._event(kind, response_id=response.id, item_id=item_id, output_index=0, content_index=0, **fields)

    async def _event(self, kind: str, **fields: object) -> None:
        await self.send({"type": kind, "event_id": f"event_{new_request_id()}", **fields})


def _options_of(fields: object, param: str) -> dict[str, Any]:
    """Those of our options that a session or a response sets."""
    settings = _read(fields, _Settings, param)
    output = _read(settings.audio.output, _Output, f"{param}.audio.output")
    for level in _read(fields, dict[str, Any], param), settings.audio.output:
        refuse_other_voice(level)
    options: dict[str, Any] = {}
    if voice := output.voice or settings.voice:
        options["voice"] = voice.id if isinstance(voice, _CustomVoice) else voice
    if output.speed is not None:
        options["speed"] = output.speed
    if output.format:
        options |= {"format": _FORMATS[output.format.type], "sample_rate": output.format.rate}
    return options


def _metadata_of(fields: object) -> object:
    sent = fields.get("metadata") if isinstance(fields, dict) else None
    metadata = _read(sent or {}, dict[str, str | int | float | bool | None], "response.metadata")
    if len(msgspec.json.encode(metadata)) > MAX_METADATA_BYTES:
        raise TooLarge("The metadata is over 16 KiB; send less.", param="response.metadata")
    return metadata


def _text_of(fields: object) -> str:
    text = "\n".join(part.text for item in _read(fields, _Input, "response").input for part in item.content)
    if not text.strip():
        raise InvalidRequest("Give the text to speak in response.input[0].content[0].text.", param="response.input")
    return text


def _read(fields: object, kind: type[T], param: str) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Bad value for {param}: {str(error)[:200]}.", param=param) from None
