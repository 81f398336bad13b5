"""A key's characters a minute, as a token bucket that holds one minute's worth."""

import time
from collections.abc import Callable


class Allowance:
    def __init__(self, per_minute: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_minute, self._clock = per_minute, clock
        self._used, self._at = 0.0, clock()

    def set_limit(self, per_minute: int | None) -> None:
        """What has been used still counts."""
        self._refill()
        self._per_minute = per_minute

    def seconds_until(self, characters: int) -> float:
        """How long until they fit. More than a minute's worth fits a full bucket, and leaves a debt."""
        self._refill()
        if self._per_minute is None or not characters:
            return 0
        excess = self._used + min(characters, self._per_minute) - self._per_minute
        return max(0, 60 * excess / self._per_minute)

    def take(self, characters: int) -> None:
        """A negative number gives them back."""
        self._refill()
        self._used += characters

    def _refill(self) -> None:
        before, self._at = self._at, self._clock()
        if self._per_minute is None:
            self._used = 0
        else:
            self._used = max(0, self._used - (self._at - before) * self._per_minute / 60)
