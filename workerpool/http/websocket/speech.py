"""GET /v1/audio/speech/stream: our own protocol, which is SGLang-Omni's with a cancel."""

from typing import Any

from aiohttp import web

from workerpool.errors import InvalidRequest, TTSError
from workerpool.http.errors import problem_of
from workerpool.http.openai import in_their_names, options_of, refuse_voice_in_query
from workerpool.http.websocket.socket import Socket
from workerpool.session import Config, Listener, Reply, Sentence, read_config

routes = web.RouteTableDef()

_ENDINGS = ("input.done", "input.cancel", "session.close")
_TYPES = ("session.config", "input.text", "input.commit", *_ENDINGS)


@routes.get("/v1/audio/speech/stream", allow_head=False)
async def speech_stream(request: web.Request) -> web.WebSocketResponse:
    refuse_voice_in_query(request)
    return await SpeechSocket(request).serve()


class SpeechSocket(Socket, Listener):
    def __init__(self, request: web.Request) -> None:
        super().__init__(request)
        self._session = self.open(self)
        self._config: Config | None = None
        self._sentences = self._commits = 0  # These go on after a cancel.
        self._sentences_before_reply = 0
        self._uses_commits = False
        self._finish_reasons = set[str]()

    async def obey(self, message: dict[str, Any]) -> None:
        """A bad message is reported and skipped, unless what follows would be said wrongly without it."""
        try:
            kind = self._check(message)
        except InvalidRequest as error:
            await self.warn(error)
            return
        if kind == "session.close":
            self._session.drop_uncommitted()
            self.finish()
        elif kind == "session.config":
            self._config = await self._read_config(message)
        elif not self._config:
            raise InvalidRequest("Send session.config first.", param="type")
        elif kind == "input.text":
            self._add(message["text"], self._config)
        elif kind == "input.commit":
            self._uses_commits = True
            self._session.commit(self._config)
        elif kind == "input.done":
            self.finish()
        else:
            self._session.cancel()
            self.finishing, self._sentences_before_reply = False, self._sentences
            self._finish_reasons.clear()
            await self._event("audio.cancelled")

    def _add(self, text: str, config: Config) -> None:
        """A client that never commits would stay silent after a failure, so a line end ends its failed reply."""
        reply = self._session.open_reply
        if reply and reply.abandoned and not (self._uses_commits or config.incremental):
            if not reply.at_line_start:
                lost, line_end, text = text.partition("\n")
                self._session.add(lost + line_end, config)
            if reply.at_line_start:
                self._session.end_open_reply()
        self._session.add(text, config)

    def _check(self, message: dict[str, Any]) -> str:
        if (kind := message.get("type")) not in _TYPES:
            raise InvalidRequest(f"type is {', '.join(_TYPES[:-1])} or {_TYPES[-1]}.", param="type")
        if kind == "input.text" and not isinstance(message.get("text"), str):
            raise InvalidRequest("input.text needs a string in `text`.", param="text")
        if kind not in _ENDINGS and self.finishing:
            raise InvalidRequest(
                f"{kind} came after input.done or session.close. Connect again for more.", param="type"
            )
        if kind == "session.config" and self._session.open_reply:
            raise InvalidRequest(
                "session.config comes before any text, or after input.commit or input.cancel.", param="type"
            )
        return str(kind)

    async def _read_config(self, message: dict[str, Any]) -> Config:
        if not isinstance(nested := message.get("session") or {}, dict):
            raise InvalidRequest("session must be an object of options.", param="session")
        fields = message | nested
        if not isinstance(incremental := fields.get("incremental"), bool | None):
            raise InvalidRequest("Bad value for incremental: use true or false.", param="incremental")
        with in_their_names():
            options = options_of(fields, "pcm", self.front.pool.model)
            return await read_config(self.front, options, incremental=bool(incremental), last=self._config)

    async def sentence_started(self, sentence: Sentence) -> None:
        self._sentences += 1
        await self._event(
            "audio.start",
            sentence_index=self._sentences - 1,
            sentence_text=sentence.text,
            request_id=sentence.call.id,
            format=sentence.encoding.format,
            sample_rate=sentence.encoding.rate,
        )

    async def audio(self, sentence: Sentence, chunk: bytes) -> None:
        await self.send_bytes(chunk)

    async def sentence_ended(self, sentence: Sentence) -> None:
        index = self._sentences - 1
        self._finish_reasons.add(sentence.finish_reason)
        if sentence.error:
            await self.report(sentence.error, sentence_index=index)
        await self._event(
            "audio.done",
            sentence_index=index,
            total_bytes=sentence.audio_bytes,
            error=bool(sentence.error),
            finish_reason=sentence.finish_reason,
        )

    async def reply_ended(self, reply: Reply) -> None:
        sentences, self._sentences_before_reply = self._sentences - self._sentences_before_reply, self._sentences
        self._commits += 1
        await self._event(
            "input.committed",
            session_id=self.call.id,
            segment_index=self._commits - 1,
            segment_sentences=sentences,
            total_sentences=self._sentences,
        )

    async def finished(self) -> None:
        worst = next((reason for reason in ("error", "length") if reason in self._finish_reasons), "stop")
        await self._event("session.done", total_sentences=self._sentences, finish_reason=worst)

    async def report(self, error: TTSError, **fields: object) -> None:
        problem = problem_of(error)
        await self._event("error", message=problem.message, error=problem, **fields)

    async def _event(self, kind: str, **fields: object) -> None:
        await self.send({"type": kind, **fields})
