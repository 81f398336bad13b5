"""The plain data that crosses between the front process and a worker."""

import math
from collections.abc import Iterable
from typing import Literal

import msgspec

from workerpool.settings import Settings, Solver
from workerpool.units import FRAME_SECONDS

Role = Literal["direct", "prefill", "decode"]
Mode = Literal["eager", "compiled", "cuda_graph"]

USUAL_BATCH = 32  # Without CUDA, the search for the best batch starts here. An engine that measures nothing uses it.
SPARE_FRAMES = 75  # The run-away guard allows ten seconds beyond what the text could need.
USUAL_FRAMES_PER_BYTE = 0.6  # Of text, for reserving blocks and disk. Ordinary English takes about 0.5.


class Turn(msgspec.Struct, frozen=True, array_like=True, gc=False):
    speaker: int  # An index into the voices.
    text: str  # One line, unless it is as the caller typed it.


class Voice(msgspec.Struct, frozen=True):
    """`data` is float32 mono samples for a recording, and safetensors for a prompt: see `PromptShape`."""

    name: str
    digest: str  # Of the data: the key of every cache.
    data: bytes
    positions: int  # How much of the context it takes: a recording's frames, or a prompt's positive branch.
    bundled: bool = False


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """A job's samples between two of the model's marks. `turn` is None unless there is one mark for each turn."""

    start: int
    end: int
    turn: int | None


class PromptShape(msgspec.Struct, frozen=True):
    """The sizes that a voice prompt must have to fit a model. A prompt is these float32 tensors:

    lower               [lower_layers, 2, positions, kv_heads, head_size], keys then values
    positive, negative  [upper_layers, 2, positions, kv_heads, head_size], each with its own positions
    negative_hidden     [hidden]
    """

    lower_layers: int
    upper_layers: int
    kv_heads: int
    head_size: int
    hidden: int


class Capabilities(msgspec.Struct, frozen=True, kw_only=True):
    """What the loaded model can do. The front goes by this, and never asks which model runs."""

    context: int  # Positions that one job may take for its voices, text tokens, turns and frames.
    speakers: int  # The most voices in one job.
    voices: Literal["recordings", "prompts", "bundled"]
    steps: int  # The defaults for requests.
    cfg_scale: float
    turn_positions: int = 0  # What a turn takes beyond its text and frames.
    frames_per_byte: float = 1.0  # More than any sane reading needs.
    takes_pieces: bool = False  # Whether a job's text may arrive by `Append`.
    endless: bool = False  # It has random weights, so it always runs to its limit, and that is no fault.
    adapters: tuple[str, ...] = ()  # The names that a job's `lora` may have.
    digest: str = ""  # Of the weights' content. Stored audio is keyed by it, so it must not change between releases.
    adapter_digests: tuple[str, ...] = ()  # The same for each of `adapters`.
    prompt_shape: PromptShape | None = None
    own_voice: Voice | None = None  # The default voice, for a model that comes with one.

    def turn_frames(self, text: str) -> int:
        """The most frames that a turn may need. A digit is read as a word, and a turn ends with a breath."""
        return math.ceil(self.frames_per_byte * len(text.encode())) + 3 * sum(map(str.isdigit, text)) + 4

    def guard_frames(self, turns: Iterable[Turn]) -> int:
        """The length past which a generation has run away."""
        return SPARE_FRAMES + sum(self.turn_frames(turn.text) for turn in turns)


class Pace(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A worker's measured speed: a frame takes `fixed` seconds, and `each` more for each row."""

    fixed: float = 0.0
    each: float = 0.0
    per_step: float = 0.0  # The share of that time which one more diffusion step adds.
    steps: int = 1  # The diffusion steps at which it was measured.

    def seconds(self, rows: float) -> float:
        return self.fixed + self.each * rows

    def rows_in(self, seconds: float) -> float:
        return (seconds - self.fixed) / self.each

    def load(self, listeners: int, batch: int, speed: float = 1.0, steps: int | None = None) -> float:
        """The part of real time that their frames take. More than a batch of listeners take turns."""
        turns, slowdown = math.ceil(listeners / batch), 1 + self.per_step * ((steps or self.steps) - self.steps)
        return speed * slowdown * (turns * self.fixed + listeners * self.each) / FRAME_SECONDS


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Card(Message, frozen=True):
    """A GPU that `--device auto` may take. Its memory is in MiB, and 0 if unknown."""

    device: str
    free: int = 0
    total: int = 0
    problem: str | None = None


# From the front to a worker


class Start(Message, frozen=True):
    settings: Settings
    role: Role
    device: str
    sharers: int  # How many workers are on this device.
    brief: bool = False  # It has so little to say that compiling would take longer than the speech.
    verbose: bool = False  # Whether it logs INFO lines.


class Job(Message, frozen=True, kw_only=True):
    """One generation. If the model takes one speaker, it has one turn."""

    id: int
    turns: list[Turn]
    voices: list[Voice]  # Only those that speak.
    seed: int
    cfg_scale: float
    steps: int
    max_frames: int  # It ends here, or where the context does.
    required_frames: int  # It is refused, as the caller's fault, unless this many frames fit after its prompt.
    solver: Solver = "ode"
    lora: str | None = None
    check_ending: bool = False  # Whether an end that comes too soon for its text is reported.
    listener: bool = False  # Somebody plays the audio as it comes, and has a place on this worker. See `Hold`.
    live: bool = False  # It has priority=live, so under overload it is the last to become batch work.
    arrived: float = 0.0  # When its reply arrived, on the front's clock. Under overload the newest yields first.
    refusable: bool = False  # It begins a live reply, so it is refused if it would have to wait for blocks.
    speed: float = 1.0  # Of the listener's playback.
    buffered_seconds: float = 0.0  # Playback that the listener still has from earlier jobs and pauses.
    final: bool = True  # False if more text will come by `Append`.
    kv: bytes | None = None  # Its prefilled blocks, from a prefill worker.


class Append(Message, frozen=True):
    """More text for a job's turn, added exactly as it is. It may be cut anywhere, and may be empty."""

    id: int
    text: str
    final: bool
    max_frames: int  # For all its text so far.


class Cancel(Message, frozen=True):
    id: int


class Pause(Message, frozen=True):
    """A paused job does not count against the worker's slots."""

    id: int
    paused: bool


class Hold(Message, frozen=True):
    """A job has become a listener's, or batch work."""

    id: int
    listener: bool
    buffered_seconds: float


class Measure(Message, frozen=True):
    """Asks an idle worker to time itself again. It answers with `Stats`."""


Command = Start | Job | Append | Cancel | Pause | Hold | Measure


# From a worker to the front


class Loading(Message, frozen=True):
    stage: str
    fraction: float | None = None


class Ready(Message, frozen=True):
    pid: int
    device: str
    mode: Mode
    model: Capabilities
    frame_seconds: float = 0.0  # Measured: one frame for one request.
    batch: int = USUAL_BATCH  # Rows in a step, unless `batch_per_worker` is set. It has twice as many slots.
    kernels: tuple[str, ...] = ()  # The Triton kernels in use, or the instruction set of our CPU kernels.
    pace: Pace = Pace()


class CannotStart(Message, frozen=True):
    reason: str


class Died(Message, frozen=True):
    """Sent by whatever watched the worker's process, after its last event."""

    reason: str
    killed: bool = False  # From outside, or with its machine, which is rarely a job's fault.


class Accepted(Message, frozen=True):
    """Sent before any work on the job, so that only a job that had arrived is blamed for a crash."""

    id: int


class Admitted(Message, frozen=True):
    """The job has its blocks, and work on it begins."""

    id: int


class Prefilled(Message, frozen=True):
    """The job's prompt is in the KV. A prefill worker attaches the blocks, and is done with the job."""

    id: int
    prompt_tokens: int
    kv: bytes | None = None


class Audio(Message, frozen=True):
    id: int
    pcm: bytes


class Finished(Message, frozen=True):
    id: int
    # The model ended; it ended too soon for its text; or it was cut at `max_frames` or the end of the context.
    ending: Literal["stop", "early", "length"]
    segments: list[Segment]


class Failed(Message, frozen=True):
    id: int
    reason: str
    callers_fault: bool = False


class Refused(Message, frozen=True):
    """A `refusable` job has ended, because the other listeners leave it too few blocks."""

    id: int


class Stats(Message, frozen=True):
    """One step's figures. The cache counts are since the last report."""

    rows: int = 0
    frame_seconds: float = 0.0
    kv_used: int = 0
    kv_total: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    pace: Pace | None = None


JobEvent = Accepted | Admitted | Prefilled | Audio | Finished | Failed | Refused
Event = Loading | Ready | CannotStart | Died | Stats | JobEvent
