"""Speaks one client's replies in order: text in pieces, commit, cancel, audio out."""

import asyncio
import collections
import contextlib
from collections.abc import Collection

from workerpool import pool
from workerpool.errors import TooLarge
from workerpool.options import MAX_TEXT_BYTES
from workerpool.session.by_sentence import SentenceSpeaker
from workerpool.session.config import Config
from workerpool.session.incremental import IncrementalSpeaker
from workerpool.session.reply import Reply
from workerpool.session.sentence import Listener, Player
from workerpool.session.service import Call, Service
from workerpool.session.surrogates import SurrogateJoiner

MAX_REPLIES = 1000


class Session:
    """Made by `Conversation.open`. No method waits: the listener hears the results."""

    def __init__(self, service: Service, call: Call, listener: Listener, peers: Collection["Session"]) -> None:
        """`peers` are all the sessions of its connection, which share the limits on what may wait."""
        self.replies = collections.deque[Reply]()  # The first is the one being spoken.
        self.speaking: asyncio.Task[None] | None = None
        self.closing = self.closed = False
        self.cut_off = False  # A drain has kept some of its text from being spoken, and it takes no more.
        self.player = Player(listener)
        self._service, self._call, self._listener, self._peers = service, call, listener, peers
        self._joiner = SurrogateJoiner()

    @property
    def open_reply(self) -> Reply | None:
        """The one that is still being written."""
        return self.replies[-1] if self.replies and not self.replies[-1].complete else None

    @property
    def idle(self) -> bool:
        """No text or audio is waiting."""
        return not self.replies

    def add(self, text: str, config: Config) -> None:
        """More text, cut anywhere. `config` counts if the text begins a reply."""
        text = self._joiner.feed(text)
        if self._takes_no_reply():
            self.cut_off = self.cut_off or bool(text.strip())
            return
        waiting = sum(reply.waiting_bytes for session in self._peers for reply in session.replies)
        if len(text.encode()) + waiting > MAX_TEXT_BYTES:
            raise TooLarge("Over 1 MiB of text is waiting; send more as the audio arrives.", param="text")
        if text:
            (self.open_reply or self._new_reply(config)).add(text)

    def end_sentence(self) -> None:
        """Speak the text so far without waiting for more. The reply stays open."""
        if reply := self.open_reply:
            reply.end_piece()

    def commit(self, config: Config) -> Reply | None:
        """End the reply, which may be empty. In a drain there may be none."""
        self._joiner = SurrogateJoiner()
        if self._takes_no_reply():
            return None
        reply = self.open_reply or self._new_reply(config)
        reply.end(committed=True)
        return reply

    def end_open_reply(self) -> None:
        """Speak the rest of it, with no `reply_ended`."""
        if reply := self.open_reply:
            reply.end(committed=False)

    def close(self) -> None:
        self.end_open_reply()
        self.closing = True
        self._start()

    def drop(self, reply: Reply) -> None:
        """Whether it waits or is being spoken."""
        if reply not in self.replies:
            return
        if reply.playback and self.speaking:  # Without playback, the task is still at an earlier reply.
            self.speaking.cancel()
            self.speaking = None
        self.replies.remove(reply)
        self._start()

    def drop_uncommitted(self) -> None:
        self._joiner = SurrogateJoiner()
        if reply := self.open_reply:
            self.drop(reply)

    def cancel(self) -> None:
        """Drop all text and audio. The session goes on."""
        self._joiner = SurrogateJoiner()
        while self.replies:
            self.drop(self.replies[-1])

    def _takes_no_reply(self) -> bool:
        """A client that kept beginning replies would hold up a drain for ever."""
        return self._service.draining.done() and not self.open_reply

    def _new_reply(self, config: Config) -> Reply:
        waiting = [reply.config for session in self._peers for reply in session.replies]
        if len(waiting) >= MAX_REPLIES:
            raise TooLarge(f"Over {MAX_REPLIES:,} replies are waiting; send more as the audio arrives.", param="text")
        if waiting and sum({id(each): each.size for each in (*waiting, config)}.values()) > MAX_TEXT_BYTES:
            raise TooLarge("Over 1 MiB of options is waiting; send a lexicon once, and not for each reply.")
        self.replies.append(reply := Reply(config))
        self._start()
        return reply

    def _start(self) -> None:
        if self.speaking and self.speaking.done():
            self.speaking.result()
            self.speaking = None
        if not (self.speaking or self.closed) and (self.replies or self.closing):
            self.speaking = asyncio.create_task(self._speak_all())

    async def _speak_all(self) -> None:
        while self.replies:
            # Some clients commit each sentence, so consecutive replies with the same options are one listener.
            options = self.replies[0].config.values
            with contextlib.closing(pool.Listener()) as playback:
                while self.replies and self.replies[0].config.values == options:
                    await self._speak(self.replies[0], playback)
        if self.closing and not self.cut_off:
            self.closed = True
            await self._listener.closed()

    async def _speak(self, reply: Reply, playback: pool.Listener) -> None:
        reply.playback = playback
        speaker = IncrementalSpeaker if reply.config.incremental else SentenceSpeaker
        await speaker(self._service, self._call, self.player, reply).speak()
        reply.abandoned = True
        while not reply.all_taken:  # A reply that failed or met `max_seconds` still ends at its commit.
            await reply.take(slices=64)
        await asyncio.sleep(0)  # The listener itself may have dropped the reply, which cancels this task.
        self.replies.popleft()
        if reply.committed:
            await self._listener.reply_ended(reply)
