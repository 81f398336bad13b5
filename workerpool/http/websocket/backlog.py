"""The replies that the client has written, or is writing, and that are not yet spoken."""

import asyncio
import collections

from workerpool.errors import TooLarge
from workerpool.http.websocket.config import Config
from workerpool.http.websocket.surrogates import SurrogateJoiner
from workerpool.options import MAX_TEXT_BYTES
from workerpool.text.breaks import sentence_ends

MAX_REPLIES = 1000
SLICE_CHARS = 256


class Reply:
    """The text up to an `input.commit` or `input.done`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.complete = self.committed = False
        self.needs_room = False  # Its one request waits for room in the queue.
        self.abandoned = False  # No more of its text will be spoken.
        self.waiting_bytes = 0  # An incremental reply is one request, so all its text counts until it ends.
        self._slices = collections.deque[str]()
        self._arrived = asyncio.Event()
        self._tail = "\n"  # The end of its text, which starts a line.

    @property
    def between_sentences(self) -> bool:
        """Whether a new sentence could start here. `1.` may yet become `1.50`."""
        if self._tail[-1] == "." and self._tail[-2].isdigit():
            return False
        return any(end >= len(self._tail.rstrip()) for end in sentence_ends(self._tail + " A"))

    def add(self, text: str) -> None:
        self.waiting_bytes += len(text.encode())
        self._tail = (self._tail + text)[-SLICE_CHARS:]
        self._slices.extend(text[at : at + SLICE_CHARS] for at in range(0, len(text), SLICE_CHARS))
        self._arrived.set()

    def end(self, *, committed: bool) -> None:
        self.complete, self.committed = True, committed
        self._arrived.set()

    async def take(self, slices: int) -> str:
        """Wait for more text, and take up to this many slices of it. It is empty after the end."""
        while not (self._slices or self.complete):
            self._arrived.clear()
            await self._arrived.wait()
        text = "".join(self._slices.popleft() for _ in range(min(slices, len(self._slices))))
        if not self.config.incremental:
            self.waiting_bytes -= len(text.encode())
        return text


class Backlog:
    def __init__(self) -> None:
        self.replies = collections.deque[Reply]()  # The first is the one being spoken.
        self.complete = False  # `input.done` has come.
        self._joiner = SurrogateJoiner()

    @property
    def open_reply(self) -> Reply | None:
        """The one that is still being written."""
        return self.replies[-1] if self.replies and not self.replies[-1].complete else None

    def add(self, text: str, config: Config) -> None:
        text = self._joiner.feed(text)
        if len(text.encode()) + sum(reply.waiting_bytes for reply in self.replies) > MAX_TEXT_BYTES:
            raise TooLarge("Over 1 MiB of text is waiting; send more as the audio arrives.", param="text")
        if text:
            (self.open_reply or self._new_reply(config)).add(text)

    def commit(self, config: Config) -> None:
        self._joiner = SurrogateJoiner()
        (self.open_reply or self._new_reply(config)).end(committed=True)

    def finish(self) -> None:
        self.complete = True
        if reply := self.open_reply:
            reply.end(committed=False)

    def _new_reply(self, config: Config) -> Reply:
        if len(self.replies) == MAX_REPLIES:
            raise TooLarge(f"Over {MAX_REPLIES:,} replies are waiting; send more as the audio arrives.", param="text")
        self.replies.append(reply := Reply(config))
        return reply
