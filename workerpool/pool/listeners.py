"""A listener: how much audio it has buffered, and so whether it needs a place on a worker."""

import collections

from workerpool.pool.request import Request
from workerpool.pool.worker import Worker

# Buffered seconds at which a stream with no priority gives up its place, and at which it wants one again.
FAR_AHEAD, RUNNING_LOW = 6.0, 3.0
# Seconds for which a listener who has nothing to play, and sends no text, keeps its place.
SILENCE, LIVE_SILENCE = 5.0, 60.0


class Listener:
    """Whoever plays one reply. Give it with each of the reply's requests, in the order in which they are played.

    The reply then takes one place, which it keeps between requests, and only its first request can be refused.
    """

    def __init__(self) -> None:
        self.closed = False
        self.first: Request | None = None  # Its owner, options and arrival stand for the whole reply.
        self.requests = collections.deque[Request]()  # In order, starting at the first that has not ended.
        self.worker: Worker | None = None  # Where it has a place.
        self.was_held = False  # It has played with a place.
        self.gives_way = False  # It needs no place for now: it is far ahead, paused or silent.
        self.played_until = 0.0  # When the audio of its ended requests runs out.
        self.buffered = 0.0  # Seconds, at the last update.
        self.active_at = 0.0  # When it last had audio to play, or text that was not yet spoken.

    def close(self) -> None:
        """No more requests will come. It is safe from any thread."""
        self.closed = True

    @property
    def lead(self) -> Request:
        """`first`, for a listener that is known to have one."""
        assert self.first
        return self.first

    def update(self, now: float) -> None:
        """Follow its playback, and work out whether it gives way."""
        while self.requests and self.requests[0].times.ended is not None:
            ended = self.requests.popleft()
            self.played_until = now if ended.error else now + ended.buffered_seconds(now)
            self.was_held |= bool(self.worker and ended.samples)
            if self.requests:
                self.requests[0].plays_after = self.played_until
        buffered, paused, waits_for_text = self.played_until - now, False, True
        if self.requests:
            playing = self.requests[0]
            playing.plays_after, paused = self.played_until, playing.paused_since is not None
            waits_for_text = not playing.jobs.final and (playing.decoding or bool(playing.jobs.running))
            if playing.times.first_audio is not None:
                buffered = playing.buffered_seconds(now)
                self.was_held |= bool(self.worker)
        self.buffered = buffered
        if buffered > 0 or not waits_for_text:
            self.active_at = now
        if self.lead.is_live:
            self.gives_way = now - self.active_at > LIVE_SILENCE
        else:
            ahead = buffered > (RUNNING_LOW if self.gives_way else FAR_AHEAD)
            self.gives_way = ahead or paused or now - self.active_at > SILENCE
