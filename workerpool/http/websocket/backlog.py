"""What the client has written and the server has not yet begun to say."""

import asyncio
import collections

from workerpool.errors import TooLarge
from workerpool.options import MAX_TEXT_BYTES
from workerpool.text import SentenceStream, is_speakable

SLICE_CHARS = 256  # Text is split into sentences on the event loop, this much at a time.


class Backlog:
    def __init__(self, splitter: SentenceStream) -> None:
        self.begun = self.complete = False
        self._unsplit = collections.deque[str]()
        self._unsplit_bytes = 0
        self._splitter = splitter
        self._sentences = collections.deque[str]()
        self._arrived = asyncio.Event()

    def add(self, piece: str) -> None:
        self._unsplit_bytes += len(piece.encode())
        if self._unsplit_bytes > MAX_TEXT_BYTES:
            raise TooLarge("Over 1 MiB of text is waiting; send more as the audio arrives.", param="text")
        self._unsplit.extend(piece[at : at + SLICE_CHARS] for at in range(0, len(piece), SLICE_CHARS))
        self.begun |= bool(piece)
        self._arrived.set()

    def finish(self) -> None:
        self.complete = True
        self._arrived.set()

    async def sentence(self) -> str | None:
        """The next one that has something to say, or None at the end."""
        while True:
            if self._sentences:
                if is_speakable(sentence := self._sentences.popleft(), self._splitter.voices):
                    return sentence
            elif self._unsplit:
                piece = self._unsplit.popleft()
                self._unsplit_bytes -= len(piece.encode())
                self._sentences += self._splitter.feed(piece)
                await asyncio.sleep(0)
            elif not self.complete:
                self._arrived.clear()
                await self._arrived.wait()
            elif rest := self._splitter.flush():
                self._sentences += rest
            else:
                return None
