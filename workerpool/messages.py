"""The plain data that crosses between the front process and a worker."""

from typing import Literal

import msgspec

from workerpool.settings import Settings
from workerpool.units import MAX_SECONDS, SAMPLE_RATE

Role = Literal["direct", "prefill", "decode"]
Mode = Literal["eager", "compiled", "cuda_graph"]
# The model finished; the caller's own `max_seconds` was reached; or the run-away guard cut it short.
Ending = Literal["stop", "limit", "guard"]


class Turn(msgspec.Struct, frozen=True, array_like=True, gc=False):
    speaker: int  # An index into the job's voices.
    text: str  # One line.

    @property
    def frame_cap(self) -> int:
        """More frames than any sane reading needs: one a byte, four a digit, and a breath."""
        return len(self.text.encode()) + 3 * sum(map(str.isdigit, self.text)) + 4


class Passage(msgspec.Struct, frozen=True, array_like=True):
    """Turns that are spoken in one go, then silence. Either may be absent."""

    turns: list[Turn]
    pause: float = 0.0


class Voice(msgspec.Struct, frozen=True):
    name: str
    digest: str  # Of the samples: the key of every cache.
    samples: bytes  # float32, mono, at SAMPLE_RATE.
    bundled: bool = False


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """Samples between two of the model's marks. `turn` counts over the job, and is None unless the marks match."""

    start: int
    end: int
    turn: int | None


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


# From the front to a worker


class Start(Message, frozen=True):
    settings: Settings
    role: Role
    device: str
    place: int  # Which of the workers on this device it is,
    sharers: int  # and how many they are.


class Job(Message, frozen=True):
    """One take of one request."""

    id: int
    passages: list[Passage]
    voices: list[Voice]
    seed: int
    cfg_scale: float
    steps: int
    max_samples: int | None  # The caller's own limit, which replaces the run-away guard.
    live: bool  # Somebody is listening as it is made.
    speed: float = 1.0  # At which they play it.
    kv: bytes | None = None  # From a prefill worker: the first generation's prompt, as safetensors.

    @property
    def sample_limit(self) -> int:
        return self.max_samples or MAX_SECONDS * SAMPLE_RATE

    @property
    def ending_at_limit(self) -> Ending:
        return "limit" if self.max_samples else "guard"


class Cancel(Message, frozen=True):
    id: int


class Pause(Message, frozen=True):
    id: int
    paused: bool


Command = Start | Job | Cancel | Pause


# From a worker to the front


class Loading(Message, frozen=True):
    stage: str
    fraction: float | None = None


class Ready(Message, frozen=True):
    pid: int
    device: str
    mode: Mode
    max_turn_frames: int | None = None  # No turn with a greater `frame_cap` can ever fit.
    bundled_voices_only: bool = False


class CannotStart(Message, frozen=True):
    reason: str


class Died(Message, frozen=True):
    """The last word, from whatever watched the worker."""

    reason: str
    killed: bool = False  # From outside, or with its machine, which is rarely a request's doing.


class Accepted(Message, frozen=True):
    """Sent before any work on the job, so that only a job that was there is blamed for a crash."""

    id: int


class Admitted(Message, frozen=True):
    """The job has its memory, and work on it begins."""

    id: int


class Prefilled(Message, frozen=True):
    """The job's first prompt is read. A prefill worker attaches the KV, and its part ends here."""

    id: int
    prompt_tokens: int
    kv: bytes | None = None


class Audio(Message, frozen=True):
    id: int
    pcm: bytes


class Finished(Message, frozen=True):
    id: int
    ending: Ending
    segments: list[Segment]


class Failed(Message, frozen=True):
    id: int
    reason: str
    callers_fault: bool = False


class Stats(Message, frozen=True):
    """One step's figures; the counts are since the last report."""

    rows: int = 0
    frame_seconds: float = 0.0
    kv_used: int = 0
    kv_total: int = 0
    cache_hits: int = 0
    cache_misses: int = 0


Event = Loading | Ready | CannotStart | Died | Accepted | Admitted | Prefilled | Audio | Finished | Failed | Stats
