"""Speaks a reply as a request for each sentence. While one is sent, the next is being made."""

import asyncio
import collections
import contextlib
import functools

from workerpool.errors import TTSError
from workerpool.pool import Prepared
from workerpool.session.compatible import silence
from workerpool.session.downloads import run_with_voices
from workerpool.session.reply import SLICE_CHARS, Reply
from workerpool.session.sentence import Player, Sentence
from workerpool.session.service import Call, Service
from workerpool.text import SentenceStream, is_speakable, silence_of
from workerpool.text.pauses import PAUSE_TAG
from workerpool.text.script import Passage

QUIET_SECONDS = 0.5  # A sentence that looks complete is spoken if no more text comes for this long.
NAME_SECONDS = 2  # The same, for text that waits for a second name.

_Next = tuple[Sentence, Prepared | TTSError]


class SentenceSpeaker:
    def __init__(self, service: Service, call: Call, player: Player, reply: Reply) -> None:
        self._service, self._call, self._player = service, call, player
        self._reply, self._config = reply, reply.config
        options = self._config.template.options
        self._splitter = SentenceStream(options.voice, normalize=options.normalize)
        self._has_spoken = self._all_split = False
        self._dialogue = self._config.new_dialogue(service)
        self._texts = collections.deque[str]()
        self._piece = ""  # The start of the text since the last `Reply.end_piece`.
        self._piece_has_audio = False
        self._unplayed = collections.deque[Sentence]()
        self._ahead: asyncio.Task[_Next | None] | None = None

    async def speak(self) -> None:
        try:
            while following := await self._look_ahead():
                sentence, prepared = following
                self._ahead = None
                with self._reply.owing_audio():
                    await self._player.play(sentence, functools.partial(self._send_audio, sentence, prepared))
                if sentence.error:
                    return  # The rest would sound like the whole reply.
                self._unplayed.popleft()
        finally:
            if self._ahead:
                self._ahead.cancel()
            for sentence in self._unplayed:
                if sentence.request:
                    sentence.request.cancel()

    async def _send_audio(self, sentence: Sentence, prepared: Prepared | TTSError) -> None:
        if isinstance(prepared, TTSError):
            raise prepared
        request = sentence.request or await sentence.submit_when_room(prepared)
        async for chunk in self._service.encoded(request):
            self._look_ahead()  # Not sooner, or its prefill would hold up this sentence's first audio.
            await self._player.audio(sentence, chunk)

    def _look_ahead(self) -> asyncio.Task[_Next | None]:
        self._ahead = self._ahead or asyncio.create_task(self._next_sentence())
        return self._ahead

    async def _next_sentence(self) -> _Next | None:
        if (text := await self._next_text()) is None:
            return None
        self._unplayed.append(sentence := Sentence(self._reply, text, self._call.another()))
        try:
            prepared = await self._prepare(text)
        except TTSError as error:
            return sentence, error
        with contextlib.suppress(TTSError):  # It waits for room when its turn comes.
            sentence.submit(prepared)
        return sentence, prepared

    async def _prepare(self, text: str) -> Prepared:
        template = self._config.template
        if self._is_speakable(text):
            values = await run_with_voices(self._service.quick, lambda: self._dialogue.options_for(text))
            return await self._service.prepare(self._config.values | values, template.lexicon)
        if self._config.fills_silence:
            return silence(template, text)
        return template.with_script([Passage([], silence_of(text))], [])

    async def _next_text(self) -> str | None:
        """The next sentence that has something to say, or a silence, or None at the end."""
        while self._texts or await self._split_more():
            if self._texts:
                await self._await_second_name()
                return self._texts.popleft()
        return None

    async def _await_second_name(self) -> None:
        while self._dialogue.awaits_second_name(self._texts) and not self._all_split:
            if not self._splitter.looks_complete and await self._reply.stays_quiet(NAME_SECONDS):
                return
            await self._split_more()

    async def _split_more(self) -> bool:
        """False once the reply has no more to give."""
        splitter, parse = self._splitter, self._service.parse
        if splitter.looks_complete and await self._reply.stays_quiet(QUIET_SECONDS):
            self._keep(splitter.end_sentence())
        elif text := await self._reply.take(slices=1):  # Little at a time, as it is split on the event loop.
            self._piece = (self._piece + text).lstrip()[:SLICE_CHARS]
            self._keep(await parse(splitter.held, splitter.feed, text))
        else:
            is_last = self._reply.all_taken
            self._keep(await parse(splitter.held, splitter.flush))
            if self._config.fills_silence and self._piece and not self._piece_has_audio:
                # Markup such as `<br>` has letters, which must not be spoken now that it has been taken out.
                self._texts.append("" if self._is_speakable(self._piece) else self._piece.rstrip())
            self._piece, self._piece_has_audio = "", False
            if is_last:
                self._all_split = True
                return bool(self._texts)
        await asyncio.sleep(0)
        return True

    def _keep(self, texts: list[str]) -> None:
        """Those with something to say, and a pause after one of them."""
        for text in texts:
            is_pause = self._config.template.options.normalize and PAUSE_TAG.search(text)
            if self._is_speakable(text) or (is_pause and (self._has_spoken or self._config.fills_silence)):
                self._has_spoken = self._piece_has_audio = True
                self._texts.append(text)

    def _is_speakable(self, text: str) -> bool:
        return is_speakable(text, self._splitter.voices)
