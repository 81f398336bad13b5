"""Submits one key's work to the pool, within that key's limits. Use it only from the event loop."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable

from workerpool.errors import AtCapacity, LimitReached, QueueFull, TooLarge, TTSError, Unauthorized
from workerpool.keys.allowance import Allowance
from workerpool.keys.file import Terms
from workerpool.pool import Listener, Pool, Prepared, Request

POLL_SECONDS = 0.02
_REVOKED = "The key has been revoked. Ask for a new one."


class Account:
    """`name` is empty on a server with no keys."""

    def __init__(self, pool: Pool, name: str, terms: Terms) -> None:
        self.name, self.terms = name, terms
        self._pool = pool
        self._allowance = Allowance(terms.characters_per_minute)
        # The locks serve waiters in order. There are two, since a request that waits at the limit of concurrent
        # requests must not block the text of a running reply, which has to end first.
        self._next_for_characters, self._next_for_request = asyncio.Lock(), asyncio.Lock()
        self._revoked = False
        self._open_scopes = set[asyncio.Timeout]()  # One for each running `until_revoked` block.
        pool.metrics.add_key(name)

    def submit(
        self,
        prepared: Prepared,
        request_id: str,
        arrived: float,
        traceparent: str | None,
        *,
        in_session: bool = False,
        listener: Listener | None = None,
    ) -> list[Request]:
        """Queue the takes at once, or refuse and charge nothing. `in_session` is for a socket's text."""
        characters = _characters_of(prepared)
        self._check_characters(characters, in_session=in_session)
        if self._next_for_request.locked() or self._is_at_request_limit():
            limit = self.terms.concurrent_requests
            raise LimitReached(f"This key is at its limit of concurrent requests ({limit}). Try again when one ends.")
        takes = self._submit(
            prepared, request_id, arrived, traceparent, in_session=in_session, final=True, listener=listener
        )
        self._allowance.take(characters)
        self._pool.metrics.charged(self.name, characters)
        return takes

    async def submit_when_room(
        self,
        prepared: Prepared,
        request_id: str,
        arrived: float,
        traceparent: str | None,
        *,
        final: bool = True,
        listener: Listener | None = None,
    ) -> Request:
        """Queue a socket's text, which its client cannot send again. It waits for the key's limits and the queue."""
        submit = functools.partial(
            self._submit, prepared, request_id, arrived, traceparent, in_session=True, final=final, listener=listener
        )
        await self._take_when_allowed(characters := _characters_of(prepared))
        try:
            while not (takes := await self._submit_in_turn(submit)):
                await self._pool.wait_for_room(prepared, self.name)
        except BaseException:  # It was refused, or its caller interrupted it.
            self._allowance.take(-characters)
            raise
        self._pool.metrics.charged(self.name, characters)
        return takes[0]

    async def spend(self, characters: int) -> None:
        """Wait until the key may add this many characters to a request, and charge them."""
        await self._take_when_allowed(characters)
        self._pool.metrics.charged(self.name, characters)

    def refused(self, request_id: str, error: TTSError) -> None:
        """Log and count work that never reached the queue."""
        self._pool.metrics.refused(request_id, error, self.name)

    def visible_requests(self) -> list[Request]:
        """Those that it may list and cancel, oldest first."""
        return [request for request in self._pool.requests() if self.terms.admin or request.owner == self.name]

    def amend(self, terms: Terms) -> None:
        """New terms hold for open sockets too. Running requests go on."""
        self.terms = terms
        self._allowance.set_limit(terms.characters_per_minute)

    def revoke(self) -> None:
        self._revoked = True
        for scope in self._open_scopes:
            scope.reschedule(0)

    @contextlib.asynccontextmanager
    async def until_revoked(self) -> AsyncIterator[None]:
        """If the key is revoked, the block is cancelled as by a hang-up, and Unauthorized is raised."""
        try:
            async with asyncio.timeout(None) as scope:
                self._open_scopes.add(scope)
                try:
                    yield
                finally:
                    self._open_scopes.remove(scope)
        except TimeoutError:
            if scope.expired():
                raise Unauthorized(_REVOKED) from None
            raise

    async def _take_when_allowed(self, characters: int) -> None:
        async with self._next_for_characters:
            while self._allowance.seconds_until(characters):
                if self._pool.status in ("draining", "stopped"):
                    break  # A socket's text is accepted work, and a drain should not wait minutes for it.
                await asyncio.sleep(POLL_SECONDS)
            self._allowance.take(characters)

    async def _submit_in_turn(self, submit: Callable[[], list[Request]]) -> list[Request]:
        """Empty if the queue is full."""
        async with self._next_for_request:
            while self._is_at_request_limit():  # noqa: ASYNC110 - a reload can also end the wait
                await asyncio.sleep(POLL_SECONDS)
            try:
                return submit()
            except AtCapacity:  # It asked for priority=live, and so for a quick answer.
                raise
            except QueueFull:
                return []

    def _submit(
        self,
        prepared: Prepared,
        request_id: str,
        arrived: float,
        traceparent: str | None,
        *,
        in_session: bool,
        final: bool,
        listener: Listener | None,
    ) -> list[Request]:
        if self._revoked:
            raise Unauthorized(_REVOKED)
        return self._pool.submit(
            prepared,
            request_id,
            arrived,
            traceparent,
            owner=self.name,
            in_session=in_session,
            patient=in_session,
            final=final,
            listener=listener,
        )

    def _check_characters(self, characters: int, *, in_session: bool) -> None:
        if (limit := self.terms.characters_per_minute) is None:
            return
        rule = f"This key may have {limit:,} characters spoken a minute"
        if characters > limit and not in_session:
            raise TooLarge(f"{rule}, and the request has {characters:,}. Split it into parts.", param="text")
        if (seconds := self._allowance.seconds_until(characters)) or self._next_for_characters.locked():
            wait = max(1, math.ceil(seconds))
            raise LimitReached(f"{rule}. Try again in {wait} s.", retry_after=wait)

    def _is_at_request_limit(self) -> bool:
        if (limit := self.terms.concurrent_requests) is None:
            return False
        return len({request.request_id for request in self._pool.requests() if request.owner == self.name}) >= limit


def _characters_of(prepared: Prepared) -> int:
    """What the model will read. The text as it was sent would not count what a lexicon adds."""
    return prepared.options.n * sum(len(turn.text) for passage in prepared.passages for turn in passage.turns)
