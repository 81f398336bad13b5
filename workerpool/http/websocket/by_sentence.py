"""Speaks a reply as a request for each sentence. While one is sent, the next is being made."""

import asyncio
import collections
import functools
from dataclasses import dataclass

from workerpool.errors import TTSError
from workerpool.http.front import Call, Front
from workerpool.http.websocket.backlog import Reply
from workerpool.http.websocket.outbox import Outbox
from workerpool.pool import Prepared, Request
from workerpool.session.downloads import run_with_voices
from workerpool.text import SentenceStream, is_speakable, silence_of
from workerpool.text.pauses import PAUSE_TAG
from workerpool.text.script import Passage


@dataclass
class _Sentence:
    text: str
    call: Call
    prepared: Prepared | TTSError
    request: Request | None = None


class SentenceSpeaker:
    def __init__(self, front: Front, outbox: Outbox, reply: Reply) -> None:
        self._front, self._outbox, self._reply, self._config = front, outbox, reply, reply.config
        options = self._config.template.options
        self._splitter = SentenceStream(options.voice, normalize=options.normalize)
        self._has_spoken = False
        self._dialogue = self._config.new_dialogue(front)
        self._texts = collections.deque[str]()
        self._requests = set[Request]()
        self._ahead: asyncio.Task[_Sentence | None] | None = None

    async def speak(self) -> None:
        try:
            while sentence := await self._look_ahead():
                self._ahead = None
                send_audio = functools.partial(self._send_audio, sentence)
                encoding = self._config.template.encoding
                if not await self._outbox.play(sentence.call, sentence.text, encoding, send_audio):
                    return  # The rest would sound like the whole reply.
        finally:
            if self._ahead:
                self._ahead.cancel()
            for request in self._requests:
                request.cancel()

    async def _send_audio(self, sentence: _Sentence) -> str:
        if isinstance(sentence.prepared, TTSError):
            raise sentence.prepared
        request = sentence.request or await self._front.submit_when_room(sentence.prepared, sentence.call)
        self._requests.add(request)
        async for chunk in self._front.encoded(request):
            self._look_ahead()  # Not sooner, or its prefill would hold up this sentence's first audio.
            await self._outbox.audio(chunk)
        self._requests.remove(request)
        return request.finish_reason

    def _look_ahead(self) -> asyncio.Task[_Sentence | None]:
        self._ahead = self._ahead or asyncio.create_task(self._next_sentence())
        return self._ahead

    async def _next_sentence(self) -> _Sentence | None:
        if (text := await self._next_text()) is None:
            return None
        call = Call(self._config.traceparent)
        try:
            prepared = await self._prepare(text)
        except TTSError as error:
            return _Sentence(text, call, error)
        try:
            [request] = self._front.submit(prepared, call, in_session=True)
        except TTSError:  # It waits for room when its turn comes.
            return _Sentence(text, call, prepared)
        self._requests.add(request)
        return _Sentence(text, call, prepared, request)

    async def _prepare(self, text: str) -> Prepared:
        template = self._config.template
        if not is_speakable(text, self._splitter.voices):
            return template.with_script([Passage([], silence_of(text))], [])
        self._has_spoken = True
        values = await run_with_voices(self._front.quick, lambda: self._dialogue.options_for(text))
        return await self._front.prepare(self._config.values | values, template.lexicon)

    async def _next_text(self) -> str | None:
        """The next sentence that has something to say, or the pause after the last one, or None at the end."""
        while True:
            if self._texts:
                if is_speakable(text := self._texts.popleft(), self._splitter.voices):
                    return text
                if self._has_spoken and self._config.template.options.normalize and PAUSE_TAG.search(text):
                    return text
            elif piece := await self._reply.take(slices=1):  # Little at a time, as it is split on the event loop.
                self._texts += await self._front.parse(self._splitter.held, self._splitter.feed, piece)
                await asyncio.sleep(0)
            elif rest := await self._front.parse(self._splitter.held, self._splitter.flush):
                self._texts += rest
            else:
                return None
