"""Wyoming's text-to-speech events, whole and streamed."""

from typing import Any

from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.event import Event
from wyoming.ping import Pong
from wyoming.tts import SynthesizeStopped

from workerpool.errors import InvalidRequest
from workerpool.session import Config, Conversation, Listener, Reply, Sentence, read_config, refuse_other_voice
from workerpool.session.service import Call, Service
from workerpool.units import SAMPLE_BYTES, SAMPLE_RATE
from workerpool.wyoming.events import EventStream
from workerpool.wyoming.info import info_of

_PCM = SAMPLE_RATE, SAMPLE_BYTES, 1


class Speech(Conversation[Event], Listener):
    def __init__(self, service: Service, call: Call, events: EventStream, patience: float) -> None:
        super().__init__(service, call)
        self._events, self._patience = events, patience
        self._session = self.open(self)
        self._stream: Config | None = None  # Between `synthesize-start` and `synthesize-stop`.
        self._streamed = set[Reply]()
        self._is_blank = True  # The text of the request that is being read.
        self._audio_started = False

    @property
    def patience(self) -> float:
        return self._patience

    async def receive(self) -> Event | None:
        return await self._events.receive(self._patience)

    async def handle(self, message: Event) -> None:
        """The protocol has a server drop the events that it does not know."""
        match message.type, self._stream:
            case "describe", _:
                await self._events.send(await self.service.quick.run(info_of, self.service.pool))
            case "ping", _:
                await self._events.send(Pong(_echo_of(message.data)))
            case "synthesize", None:  # Inside a stream it repeats the whole text, for servers that cannot stream.
                config = await self._config_of(message.data)
                self._add(message.data, config)
                self._commit(config)
            case "synthesize-start", None:
                self._stream = await self._config_of(message.data)
            case "synthesize-chunk", Config() as config:
                self._add(message.data, config)
            case "synthesize-stop", Config() as config:
                self._stream = None
                if reply := self._commit(config):
                    self._streamed.add(reply)
            case "synthesize-start" | "synthesize-chunk" | "synthesize-stop", _:
                order = "synthesize-start, each synthesize-chunk, then synthesize-stop"
                raise InvalidRequest(f"{message.type} is out of order. Send {order}.")

    async def _config_of(self, data: dict[str, Any]) -> Config:
        voice = data.get("voice") or {}
        if not (isinstance(voice, dict) and isinstance(voice.get("name"), str | None)):
            raise InvalidRequest('voice is an object, such as {"name": "ivy"}.', param="voice")
        if data.get("text_format") not in (None, "text"):  # SSML can name other voices.
            raise InvalidRequest("The only text_format is text.", param="text_format")
        refuse_other_voice(data)
        refuse_other_voice(voice)
        return await read_config(self.service, {"voice": voice.get("name")}, fills_silence=True)

    def _add(self, data: dict[str, Any], config: Config) -> None:
        if not isinstance(text := data.get("text"), str):
            raise InvalidRequest("The event needs a string in `text`.", param="text")
        self._is_blank = self._is_blank and not text.strip()
        self._session.add(text, config)

    def _commit(self, config: Config) -> Reply | None:
        if self._is_blank:
            raise InvalidRequest("The text is blank. Give something to speak.", param="text")
        self._is_blank = True
        return self._session.commit(config)

    async def audio(self, sentence: Sentence, chunk: bytes) -> None:
        await self._start_audio()
        await self._events.send(AudioChunk(*_PCM, chunk))

    async def sentence_ended(self, sentence: Sentence) -> None:
        if sentence.error:  # With an `audio-stop`, the part before it would pass for the whole.
            raise sentence.error

    async def reply_ended(self, reply: Reply) -> None:
        await self._start_audio()
        self._audio_started = False
        await self._events.send(AudioStop())
        if reply in self._streamed:
            self._streamed.remove(reply)
            await self._events.send(SynthesizeStopped())

    async def _start_audio(self) -> None:
        if not self._audio_started:
            self._audio_started = True
            await self._events.send(AudioStart(*_PCM))


def _echo_of(ping: dict[str, Any]) -> str | None:
    text = ping.get("text")
    return text.encode(errors="replace").decode() if isinstance(text, str) else None
