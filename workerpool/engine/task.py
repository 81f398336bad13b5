"""One generation, as the scheduler sees it."""

from dataclasses import dataclass


@dataclass(eq=False)
class Task:
    id: int
    live: bool
    places: int  # Of KV: the prompt, and both branches at the length cap, so it never runs out.
    unread: int  # Still to take in: prompt tokens, and voice frames to encode.
    served_at: float
    speed: float = 1.0
    paused: bool = False
    dry_at: float | None = None  # When its listener runs out of audio; None before there is any.
    start: int | None = None  # Of its places, once admitted.
    hurried: bool = False  # It is live, and its prompt is short.
    added_at: float = 0.0
    ticket: int = 0

    def in_hand(self, now: float) -> float:
        """Seconds until its listener runs dry. One who has heard nothing yet is late already."""
        return (self.served_at if self.dry_at is None else self.dry_at) - now
