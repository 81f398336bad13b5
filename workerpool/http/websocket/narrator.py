"""Says a backlog in order. While a sentence is sent, the next one is being made."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from workerpool.errors import RanAway, TTSError
from workerpool.http.front import Call, Front
from workerpool.http.websocket.backlog import Backlog
from workerpool.http.websocket.outbox import Outbox
from workerpool.pool import Prepared, Request
from workerpool.text import Dialogue, SentenceStream


@dataclass(frozen=True)
class Config:
    """A `session.config` that is known to be good."""

    values: dict[str, Any]
    trial: Prepared  # Of one word, with these options.
    traceparent: str | None


@dataclass
class _Sentence:
    text: str
    call: Call
    order: Prepared | TTSError
    take: Request | None = None


class Narrator:
    def __init__(self, front: Front, outbox: Outbox, config: Config) -> None:
        voice = config.trial.options.voice
        self.config = config
        self.backlog = Backlog(SentenceStream(voice))
        self.playing = False
        self._front, self._outbox = front, outbox
        self._dialogue = Dialogue(voice, lambda taken: front.pool.library.cast([*taken, None])[-1].name)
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
        await self._outbox.event("session.done", total_sentences=self._outbox.sentences, finish_reason=worst)

    async def _upcoming(self) -> _Sentence | None:
        if (text := await self.backlog.sentence()) is None:
            return None
        call = Call(self.config.traceparent)
        try:
            values = await self._front.quick.run(self._dialogue.options_for, text)
            sentence = _Sentence(text, call, await self._front.prepare(self.config.values | values))
        except TTSError as error:
            return _Sentence(text, call, error)
        with contextlib.suppress(TTSError):  # It asks again when its turn comes, and the queue may have room by then.
            self._submit(sentence)
        return sentence

    def _submit(self, sentence: _Sentence) -> Request:
        if isinstance(sentence.order, TTSError):
            raise sentence.order
        [sentence.take] = self._front.submit(sentence.order, sentence.call, continues=True)
        self._takes.add(sentence.take)
        return sentence.take

    async def _play(self, sentence: _Sentence) -> str:
        outbox, encoding, before = self._outbox, self.config.trial.encoding, self._ahead
        index, sent, ending = outbox.sentences, 0, "length"
        outbox.sentences += 1
        await outbox.event(
            "audio.start",
            sentence_index=index,
            sentence_text=sentence.text,
            request_id=sentence.call.id,
            format=encoding.format,
            sample_rate=encoding.rate,
        )
        try:
            take = sentence.take or self._submit(sentence)
            async for chunk in self._front.encoded(take):
                if self._ahead is before:  # Not sooner, or its prefill would hold up this sentence's first audio.
                    self._ahead = asyncio.create_task(self._upcoming())
                if chunk:
                    await outbox.audio(chunk)
                    sent += len(chunk)
            ending = take.finish_reason
        except RanAway:
            pass
        except TTSError as error:
            ending = "error"
            await outbox.error(error, sentence.call, sentence_index=index)
        if sentence.take:
            self._takes.remove(sentence.take)
        if self._ahead is before:
            self._ahead = asyncio.create_task(self._upcoming())
        await outbox.event(
            "audio.done", sentence_index=index, total_bytes=sent, error=ending == "error", finish_reason=ending
        )
        return ending
