"""Text that a client has written, or is writing, and that is not yet spoken."""

import asyncio
import collections
import contextlib
from collections.abc import Iterator

from workerpool import pool
from workerpool.session.config import Config
from workerpool.text.breaks import sentence_ends

SLICE_CHARS = 256


class Reply:
    """The text up to a commit. It is a script of its own, and a failure ends it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.playback: pool.Listener | None = None  # Its listener in the pool, once its turn has come.
        self.complete = self.committed = False
        self.owes_audio = False  # The client is waiting for the server, though it may have more text to send.
        self.abandoned = False  # No more of its text will be spoken.
        self.waiting_bytes = 0  # An incremental reply is one request, so all its text counts until it ends.
        self._slices = collections.deque[str]()  # An empty one ends a piece.
        self._arrived = asyncio.Event()
        self._tail = "\n"  # Its last characters. A reply begins at the start of a line.

    @property
    def between_sentences(self) -> bool:
        """Whether a new sentence could start here. `1.` may yet become `1.50`."""
        if self._tail[-1] == "." and self._tail[-2].isdigit():
            return False
        return any(end >= len(self._tail.rstrip()) for end in sentence_ends(self._tail + " A"))

    @property
    def at_line_start(self) -> bool:
        return self._tail[-1] == "\n"

    @property
    def all_taken(self) -> bool:
        return self.complete and not self._slices

    def add(self, text: str) -> None:
        self.waiting_bytes += len(text.encode())
        self._tail = (self._tail + text)[-SLICE_CHARS:]
        self._slices.extend(text[at : at + SLICE_CHARS] for at in range(0, len(text), SLICE_CHARS))
        self._arrived.set()

    def end_piece(self) -> None:
        """Have the text so far spoken without waiting for more. An incremental reply has no pieces."""
        if not self.config.incremental and (not self._slices or self._slices[-1]):
            self._tail = "\n"
            self._slices.append("")
            self._arrived.set()

    def end(self, *, committed: bool) -> None:
        self.complete, self.committed = True, committed
        self._arrived.set()

    @contextlib.contextmanager
    def owing_audio(self) -> Iterator[None]:
        self.owes_audio = True
        try:
            yield
        finally:
            self.owes_audio = False

    async def stays_quiet(self, seconds: float) -> bool:
        """Whether there is nothing to take for this long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wait()
        return not (self._slices or self.complete)

    async def take(self, slices: int) -> str:
        """Wait for more text, and take up to this many slices of it. It is empty at the end of a piece or the reply."""
        await self._wait()
        text = "".join(self._slices.popleft() for _ in range(min(slices, len(self._slices))))
        if not self.config.incremental:
            self.waiting_bytes -= len(text.encode())
        return text

    async def _wait(self) -> None:
        while not (self._slices or self.complete):
            self._arrived.clear()
            await self._arrived.wait()
