"""What `workerpool check` finds. It crosses from the process that holds the model to the command."""

import msgspec


class Part(msgspec.Struct, frozen=True):
    name: str
    db: float  # Of float32's result over the difference from it. Always finite.
    least_db: float

    @property
    def is_right(self) -> bool:
        return self.db >= self.least_db


class Frame(msgspec.Struct, frozen=True):
    rows: int
    ms: float
    limit_ms: float


class Findings(msgspec.Struct, frozen=True):
    about: dict[str, str]  # Versions, the device and what runs on it, by their labels.
    parts: list[Part]
    frames: list[Frame]
    dropped: list[str]  # What start-up said of each fast path that it found wrong.

    @property
    def ok(self) -> bool:
        return bool(self.parts) and not self.dropped and all(part.is_right for part in self.parts)
