"""The disk space that whole replies may take together: the model's audio, and the files that are made from it."""

import weakref

from workerpool.errors import QueueFull, TooLarge
from workerpool.pool.buffers import SECOND
from workerpool.pool.request import Request
from workerpool.settings import Settings
from workerpool.units import MAX_SECONDS, SAMPLE_BYTES

FREE_BYTES = 2**20  # A take up to this size stays in memory, and is served even when the spool is full.


class SpoolQuota:
    """A take holds its share from its arrival until it fails, is closed or is garbage."""

    def __init__(self, settings: Settings) -> None:
        self._limit, self._flag = settings.spool_bytes, f"--spool_quota is {settings.spool_quota}"
        self._holders = weakref.WeakSet[Request]()

    @property
    def used(self) -> int:
        return sum(request.spool_share for request in self._holders)

    def check(self, takes: list[Request]) -> None:
        """Raise unless new takes fit beside the others."""
        if (needed := self._checked_size(takes)) and self.used + needed > self._limit:
            raise QueueFull(f"Other replies fill the spool ({self._flag}). Stream this one, or try again later.")

    def hold(self, takes: list[Request]) -> None:
        for take in takes:
            if size := _size(take):
                take.spool_share = size
                self._holders.add(take)

    def grow(self, take: Request) -> None:
        """A take that runs long may push the total over the quota: accepted work never fails for others' sake."""
        if self._checked_size([take]) > take.spool_share:
            self.hold([take])

    def _checked_size(self, takes: list[Request]) -> int:
        if (needed := sum(map(_size, takes))) > self._limit:
            raise TooLarge(
                f"The reply needs about {needed / 2**20:,.0f} MiB of disk, and {self._flag}. "
                "Stream it, or ask for fewer takes, fewer pauses or less text.",
                param="text",
            )
        return needed


def _size(take: Request) -> int:
    """Its speech as the model's PCM, and its file as if it were not compressed. `max_seconds` plays no part."""
    if take.is_stream:
        return 0
    prepared, encoding = take.prepared, take.prepared.encoding
    speech = max(min(prepared.speech_seconds, MAX_SECONDS), take.jobs.written_seconds)
    played = min(speech + prepared.pause_seconds, MAX_SECONDS) / encoding.speed
    size = round(speech * SECOND + played * encoding.rate * SAMPLE_BYTES)
    return size if size > FREE_BYTES else 0
