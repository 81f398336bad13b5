"""Speaks a reply as one request, which gets each word as it settles."""

import asyncio
import functools

from workerpool.errors import Cancelled, TTSError
from workerpool.messages import Voice
from workerpool.pool import Prepared, Request
from workerpool.session.downloads import run_with_voices
from workerpool.session.reply import Reply
from workerpool.session.respelling import Respeller
from workerpool.session.sentence import Player, Sentence
from workerpool.session.service import LONG_TEXT, Call, Service
from workerpool.text import ScriptStream, Settled

SLICES = 16  # How much of the waiting text is parsed at a time.


class IncrementalSpeaker:
    def __init__(self, service: Service, call: Call, player: Player, reply: Reply) -> None:
        self._service, self._call, self._player, self._reply = service, call, player, reply
        self._template = reply.config.template
        options = self._template.options
        self._script = ScriptStream(options.voice, normalize=options.normalize, names=reply.config.names)
        self._respeller = Respeller(self._template.lexicon)
        self._dialogue = reply.config.new_dialogue(service)
        self._final = False  # All the text has been parsed.
        self._fault: Exception | None = None

    async def speak(self) -> None:
        start: Prepared | TTSError | None = None
        try:
            settled, voices = await self._next_words()
            if settled.passages:
                start = await self._service.quick.run(self._template.with_script, settled.passages, voices)
        except TTSError as error:
            start = error
        if start:
            sentence = Sentence(self._reply, "", self._call.another())
            await self._player.play(sentence, functools.partial(self._send_audio, sentence, start))

    async def _send_audio(self, sentence: Sentence, start: Prepared | TTSError) -> None:
        if isinstance(start, TTSError):
            raise start
        with self._reply.owing_audio():
            request = await sentence.submit_when_room(start, final=self._final)
        feeding = asyncio.create_task(self._feed(request))
        try:
            async for chunk in self._service.encoded(request):
                await self._player.audio(sentence, chunk)
        except Cancelled as cancelled:
            raise self._fault or cancelled from None
        finally:
            feeding.cancel()
            request.cancel()

    async def _feed(self, request: Request) -> None:
        try:
            while not self._final:
                settled, voices = await self._next_words()
                with self._reply.owing_audio():
                    await self._call.account.spend(sum(len(t.text) for p in settled.passages for t in p.turns))
                append = functools.partial(request.append, continues=settled.continues, final=self._final)
                await self._service.quick.run(append, settled.passages, voices)
        except Exception as error:
            self._fault = error
            request.cancel()

    async def _next_words(self) -> tuple[Settled, list[Voice]]:
        """Wait until more has settled, or the text has ended."""
        while True:
            piece = await self._reply.take(SLICES)
            self._final = not piece
            feed = functools.partial(self._settle, piece)
            held = self._script.held
            settled = await (self._service.parse(held, feed) if held > LONG_TEXT else self._service.quick.run(feed))
            voices = await run_with_voices(self._service.quick, functools.partial(self._voices_of, settled))
            if settled.passages or self._final:
                return settled, voices

    def _settle(self, piece: str) -> Settled:
        return self._respeller.feed(self._script.feed(piece, final=self._final), final=self._final)

    def _voices_of(self, settled: Settled) -> list[Voice]:
        return [self._service.pool.library.cast([self._dialogue.voice_of(who)])[0] for who in settled.speakers]
