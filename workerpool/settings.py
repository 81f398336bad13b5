"""Each server option, declared once. Flags, environment variables and the reference follow from it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
import platformdirs
from msgspec import Meta

from workerpool.errors import SetupError

_SIZE = re.compile(r"(\d{1,12}(?:\.\d+)?) ?([KMGT])(i?)B", re.IGNORECASE)
_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_ADAPTER = re.compile(r"(\w[\w.-]{0,63})=(.+)")
_SURROGATE = re.compile(r"[\ud800-\udfff]")

S = TypeVar("S", bound=msgspec.Struct)

MAX_STEPS = 50
MAX_WORKERS = 4096
QUEUE_SECONDS = 540  # OpenAI's SDK gives up after 600 s and sends the request again.

Count = Annotated[int, Meta(ge=1, le=10**9)]
Amount = Annotated[int, Meta(ge=0, le=10**9)]
Workers = Annotated[int, Meta(ge=1, le=MAX_WORKERS)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
CfgScale = Annotated[float, Meta(ge=0, le=10)]
Steps = Annotated[int, Meta(ge=1, le=MAX_STEPS)]
Solver = Literal["ode", "sde"]


def doc(text: str) -> Meta:
    return Meta(description=text)


def _bad(flag: str, problem: str) -> SetupError:
    return SetupError(f"--{flag}: {problem}", param=flag)


def expand_home(path: str) -> Path:
    """Unlike Path.expanduser, it leaves the `~name` of an unknown user as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def convert_flags(values: dict[str, Any], struct: type[S]) -> S:
    """Build a struct of settings from text or plain values, naming the flag that is wrong."""
    try:
        return msgspec.convert(values, struct, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        name = re.split(r"\W", path)[0]
        if unknown := re.match(r"Object contains unknown field `(.*)`", problem):
            problem = f"Unknown option {unknown[1]!r}; the options are {', '.join(struct.__struct_fields__)}"
        raise (_bad(name, problem) if name else SetupError(problem)) from None
    except UnicodeEncodeError:
        raise SetupError("A flag's value is not valid UTF-8") from None


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the pool and its workers need. The HTTP front and the load test declare their own options."""

    model: Annotated[str, doc("Hub name or folder, `random` or `random-realtime` for capacity tests, or `piper`.")] = (
        "microsoft/VibeVoice-1.5B"
    )
    lora: Annotated[
        tuple[str, ...], doc("`NAME=PATH`: a LoRA adapter's folder or hub name. Repeat it to serve several.")
    ] = ()
    workers: Annotated[Workers | None, doc("Worker processes. Default: one per device.")] = None
    batch_per_worker: Annotated[
        Count | None, doc("Most jobs that one worker advances in a step. Default: by its speed and memory.")
    ] = None
    max_wait_ms: Annotated[float, Meta(ge=0, le=60_000), doc("How long an idle worker collects a batch.")] = 5
    ddpm_steps: Annotated[
        Steps | None, doc("Diffusion steps a frame, unless a request says. Default: the model's.")
    ] = None
    cfg_scale: Annotated[CfgScale | None, doc("Guidance scale, unless a request says. Default: the model's.")] = None
    no_compile: Annotated[bool, doc("Compile nothing. CUDA graphs need no compiler, and stay on.")] = False
    device: Annotated[str, doc("`cpu`, `mps`, `cuda:1`, a list of those, or `auto` for every GPU, if any.")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        doc("Of the products: `float32`, `bfloat16`, `float16`, or `auto` for the checkpoint's where that is safe."),
    ] = "auto"
    quantize: Annotated[
        Literal["none", "int8", "w8a8"],
        doc("8-bit weights: `int8` for the language model, or `w8a8`, which is faster on an x86 CPU, for all parts."),
    ] = "none"
    memory_per_worker: Annotated[
        str | None,
        doc("A fraction of the device, or a size such as `8GiB`. Default: what it can use, leaving room on a GPU."),
    ] = None
    policy: Annotated[Literal["least_loaded", "round_robin"], doc("Which worker gets a job.")] = "least_loaded"
    voices: Annotated[str | None, doc("Folder of the voice library. Default: the user's data folder.")] = None
    voice: Annotated[str | None, doc("Default voice: a name or a file. Default: a bundled voice.")] = None
    lexicon: Annotated[str | None, doc("A JSON file that maps words to how they are said, for every request.")] = None
    max_queue: Annotated[Amount, doc("Most waiting requests; past it, 429.")] = 256
    queue_timeout: Annotated[
        Seconds | None,
        doc(f"Seconds that a new request may wait for a worker. Default: {QUEUE_SECONDS}, over HTTP only."),
    ] = None
    spool_quota: Annotated[str, doc("Disk space for all the whole replies that are being made or sent.")] = "4GiB"
    reader_timeout: Annotated[Seconds, doc("Seconds after which a stream that nobody reads is dropped.")] = 120
    worker_timeout: Annotated[Seconds, doc("Seconds without progress after which a worker is replaced.")] = 120
    idle_unload: Annotated[Seconds | None, doc("Seconds without work after which workers exit.")] = None
    ray: Annotated[str | None, doc("Address of a Ray cluster on which to place the workers.")] = None
    ray_cpus: Annotated[Count, doc("Cores that each worker reserves on its Ray node, and uses.")] = 1
    ray_roles: Annotated[bool, doc("Place a worker only where a Ray resource is named after its role.")] = False
    prefill_workers: Annotated[
        int, Meta(ge=0, le=MAX_WORKERS), doc("Further workers that only encode voices and prefill.")
    ] = 0
    prefill_min_bytes: Annotated[Amount, doc("Texts of fewer bytes skip the prefill workers.")] = 0

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Build from flags, environment strings or Python keywords, naming the option that is wrong."""
        plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in values.items()}
        if isinstance(plain.get("memory_per_worker"), int | float):
            plain["memory_per_worker"] = str(plain["memory_per_worker"])
        if isinstance(lora := plain.get("lora"), Mapping):
            plain["lora"] = [f"{name}={path}" for name, path in lora.items()]
        return convert_flags(plain, cls)

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if isinstance(value, str) and _SURROGATE.search(value):  # It could not be sent to a worker.
                raise _bad(name, f"{value!r} is not valid UTF-8")
        if self.device != "auto" and not all(map(_DEVICE.fullmatch, self.devices)):
            raise _bad("device", f"{self.device!r} is not auto, cpu, mps, cuda:N or a list of those")
        self.memory_budget(device_bytes=1)
        if self.adapters and self.model == "piper":
            raise _bad("lora", "Piper takes no adapters; drop it, or serve the VibeVoice model that they are for")
        if not self.spool_bytes:
            raise _bad("spool_quota", f"{self.spool_quota!r} is not a size such as 4GiB")
        if self.ray is not None and not re.fullmatch(r"auto|[\w.:\[\]-]+:\d+", self.ray):
            raise _bad("ray", f"{self.ray!r} is neither HOST:PORT nor auto")
        if self.ray and ":" in self.device:
            raise _bad("device", "Ray chooses each worker's GPU, so use --device cuda with --workers N")

    @property
    def devices(self) -> list[str]:
        return [device.strip() for device in self.device.split(",")]

    @property
    def adapters(self) -> dict[str, str]:
        """`lora`, as each name's folder or hub name."""
        paths: dict[str, str] = {}
        for given in self.lora:
            if not (found := _ADAPTER.fullmatch(given)) or _SURROGATE.search(given):
                raise _bad("lora", f"{given!r} is not NAME=PATH, with a name of letters, digits, dots or dashes")
            if paths.setdefault(found[1], found[2]) != found[2]:
                raise _bad("lora", f"two adapters are named {found[1]!r}; give each a name of its own")
        return paths

    @property
    def spool_bytes(self) -> int:
        return parse_size(self.spool_quota) or 0

    @property
    def voices_folder(self) -> Path:
        return expand_home(self.voices) if self.voices else platformdirs.user_data_path("workerpool") / "voices"

    @property
    def memory_fraction(self) -> float | None:
        """`memory_per_worker`, if it is a fraction."""
        asked = self.memory_per_worker
        return float(asked) if asked and not _SIZE.fullmatch(asked) else None

    def memory_budget(self, device_bytes: int) -> int | None:
        """`memory_per_worker` in bytes, on a device of the given size."""
        if self.memory_per_worker is None:
            return None
        if size := parse_size(self.memory_per_worker):
            return size
        if re.fullmatch(r"0?\.\d*[1-9]\d*|1(\.0*)?", self.memory_per_worker):
            return int(float(self.memory_per_worker) * device_bytes)
        raise _bad(
            "memory_per_worker", f"{self.memory_per_worker!r} is neither a fraction such as 0.5 nor a size such as 8GiB"
        )


def parse_size(text: str) -> int | None:
    """The bytes in a size such as `8GiB`."""
    if not (size := _SIZE.fullmatch(text)):
        return None
    unit: int = (1024 if size[3] else 1000) ** ("KMGT".index(size[2].upper()) + 1)
    return int(float(size[1]) * unit)


def cache_folder() -> Path:
    """Where compiled code and converted weights are kept. It is safe to delete while no server runs."""
    return platformdirs.user_cache_path("workerpool")
