"""The work folder, in the format that docs/book.md fixes. Every file in it appears whole or not at all."""

import contextlib
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import soundfile
from filelock import FileLock, Timeout

from workerpool.audio.staging import staged, sweep
from workerpool.errors import SetupError, TTSError, one_line
from workerpool.units import SAMPLE_RATE

FORMAT = 1
_INDEX, _LOCK = "book.json", "lock"


class Recipe(msgspec.Struct, frozen=True):
    """All that decides a piece's audio. A change to these fields makes every stored book be spoken again."""

    text: str  # As the model reads it.
    voice: str  # A digest of its content.
    model: str  # A digest of its weights, with the adapter's.
    seed: int
    cfg_scale: float
    ddpm_steps: int
    solver: str

    @property
    def key(self) -> str:
        fields = msgspec.structs.asdict(self) | {"cfg_scale": float(self.cfg_scale)}
        return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]


class Hearing(msgspec.Struct, frozen=True):
    whisper: str
    text: str
    mismatch: float  # The share of the piece's letters that differ.


class Take(msgspec.Struct, frozen=True):
    number: int
    seconds: float  # Without the silence at its ends.
    cut: bool  # It ran to its length limit.
    size: int  # Of its file.
    heard: Hearing | None = None


class Record(msgspec.Struct):
    """What is known of one piece."""

    recipe: Recipe
    first: int = 0  # Takes with lower numbers were set aside by --redo.
    takes: list[Take] = []


class WrittenFile(msgspec.Struct, frozen=True):
    name: str
    chapter: int
    sha256: str


class _Version(msgspec.Struct):
    format: int


class Index(_Version):
    speed: float | None = None  # Expected seconds of speech that the last run made in a second.
    written: list[WrittenFile] = []  # The mp3s in the output folder that are ours.


class Store:
    """Reading needs no lock. Any thread may work on a piece, one at a time."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.work")
        self._pieces = self.path / "pieces"
        self.partial = self.path / "partial"  # Where the output is put together.
        self.index = self._read_index()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For one run at a time. The system frees the lock of a run that is killed."""
        with contextlib.ExitStack() as stack:
            with self._writing():
                self.path.mkdir(exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / _LOCK, timeout=0))
                except Timeout:
                    raise SetupError(f"Another run is using {self.path}; wait for it, or choose another -o.") from None
                self.index = self._read_index()
                self.save_index()
                self._pieces.mkdir(exist_ok=True)
                sweep(self.path)
                shutil.rmtree(self.partial, ignore_errors=True)
                self.partial.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(self.partial, ignore_errors=True)
                self._remove_if_empty()

    def _remove_if_empty(self) -> None:
        """A run that fails at its start leaves nothing behind."""
        with contextlib.suppress(OSError):
            self._pieces.rmdir()
            if {path.name for path in self.path.iterdir()} == {_INDEX, _LOCK} and not self.index.written:
                (self.path / _INDEX).unlink()
                (self.path / _LOCK).unlink()
                self.path.rmdir()

    def save_index(self) -> None:
        self._write(self.path / _INDEX, msgspec.json.encode(self.index))

    def record(self, recipe: Recipe) -> Record:
        """Without the takes whose files are lost or have another size. A damaged record counts as none."""
        try:
            record = msgspec.json.decode((self._pieces / f"{recipe.key}.json").read_bytes(), type=Record)
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            return Record(recipe)
        except OSError as error:
            raise TTSError(f"Cannot read {self.path}: {error.strerror}.") from None
        files = ((take, self._audio_file(recipe, take.number)) for take in record.takes)
        whole = [take for take, file in files if file.is_file() and file.stat().st_size == take.size]
        return Record(recipe, record.first, whole)

    def save(self, record: Record) -> None:
        self._write(self._pieces / f"{record.recipe.key}.json", msgspec.json.encode(record))

    def add(self, record: Record, number: int, pcm: bytes, seconds: float, *, cut: bool) -> None:
        """The audio goes first, so that a record never names a file that is not there yet."""
        flac = io.BytesIO()
        soundfile.write(flac, np.frombuffer(pcm, "<i2"), SAMPLE_RATE, format="FLAC")
        self._write(self._audio_file(record.recipe, number), flac.getvalue())
        record.takes.append(Take(number, round(seconds, 3), cut, len(flac.getvalue())))
        self.save(record)

    def pcm(self, recipe: Recipe, take: Take) -> bytes:
        file = self._audio_file(recipe, take.number)
        try:
            pcm: bytes = soundfile.read(io.BytesIO(file.read_bytes()), dtype="int16")[0].tobytes()
        except (OSError, soundfile.SoundFileError) as error:
            raise TTSError(f"Cannot read {file} ({one_line(error)}). Delete it, and it is made again.") from None
        return pcm

    def _audio_file(self, recipe: Recipe, number: int) -> Path:
        return self._pieces / f"{recipe.key}.{number}.flac"

    def _read_index(self) -> Index:
        try:
            # A run that was killed at its start leaves only its lock and a hidden file.
            names = os.listdir(self.path) if os.path.lexists(self.path) else []  # noqa: PTH208
            if all(name == _LOCK or name.startswith(".") for name in names):
                return Index(FORMAT)
            data = (self.path / _INDEX).read_bytes()
            if (found := msgspec.json.decode(data, type=_Version).format) != FORMAT:
                raise SetupError(f"{self.path} has format {found}, which needs a later release of workerpool.")
            return msgspec.json.decode(data, type=Index)
        except (FileNotFoundError, NotADirectoryError, ValueError, msgspec.DecodeError):
            raise SetupError(
                f"{self.path} is in the way, and has no valid {_INDEX} of a work folder; move it, or choose another -o."
            ) from None
        except OSError as error:
            raise SetupError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _write(self, file: Path, data: bytes) -> None:
        with self._writing(), staged(self.path, data) as new:
            new.replace(file)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TTSError(f"Cannot write to {self.path}: {error.strerror}.") from None
