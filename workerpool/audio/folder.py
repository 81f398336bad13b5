"""A folder of voices on disk, in the format that docs/voices.md fixes."""

import io
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import regex
import soundfile
from filelock import FileLock

from workerpool.audio.samples import Samples
from workerpool.errors import InvalidRequest, SetupError
from workerpool.units import SAMPLE_RATE

log = logging.getLogger("workerpool")

Kind = Literal["recording", "prompt"]
KINDS: tuple[Kind, ...] = ("recording", "prompt")

# Where files share a name, the earliest extension wins. So writing NAME.wav replaces a voice in one step.
_EXTENSIONS = {
    "recording": (
        *("wav", "flac", "aiff", "aif", "caf", "w64", "au", "m4a", "mp4", "mp3"),
        *("ogg", "oga", "opus", "webm", "weba", "mka", "aac", "wma", "amr", "3gp"),
    ),
    "prompt": ("pt",),
}
# NAME.pt.consent.txt would not do for a prompt: it belongs to a recording that is named NAME.pt.
_CONSENT_SUFFIX = {"recording": ".consent.txt", "prompt": ".pt-consent.txt"}
_NEW_NAME = regex.compile(r"\w([\w .-]{0,62}\w)?")
_MAX_NAME_BYTES = 200
_MAX_CONSENT = 10_000


class VoiceFolder:
    """The folder's voices of one kind.

    Names are looked up in the listing, never joined to a path, unless they pass as new names.
    """

    def __init__(self, path: Path, kind: Kind) -> None:
        self.path = path
        self._extensions, self._consent_suffix = _EXTENSIONS[kind], _CONSENT_SUFFIX[kind]

    def names(self) -> set[str]:
        return {name for name, _ in self._samples()}

    def files(self, name: str) -> list[Path]:
        """The samples that bear this name, with the one that counts first."""
        files = [file for found, file in self._samples(name) if found == name]
        return sorted(files, key=lambda file: (self._extensions.index(file.suffix[1:].lower()), file.suffix.swapcase()))

    def write(self, name: str, data: bytes, consent: str) -> None:
        sample, statement = self.path / f"{name}.{self._extensions[0]}", self._consent_file(name)
        with self._changing():
            # Both are on disk before either is in place, so a full disk changes nothing.
            with staged(self.path, data) as new_sample, staged(self.path, consent.encode()) as new_statement:
                new_statement.replace(statement)
                new_sample.replace(sample)
            for file in self.files(name):
                if not file.samefile(sample):
                    file.unlink()

    def delete(self, name: str) -> None:
        with self._changing():
            if files := self.files(name):
                # The one that counts goes last, or another would be heard in between.
                for file in [*reversed(files), self._consent_file(name)]:
                    file.unlink(missing_ok=True)

    def warn_if_unreadable(self) -> None:
        """A folder that is not there yet is empty, but one that cannot be read would only seem so."""
        try:
            os.scandir(self.path).close()
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("Only the bundled voices are there: cannot read %r (%s)", str(self.path), error.strerror)

    def _samples(self, prefix: str = "") -> Iterator[tuple[str, Path]]:
        try:
            entries = [entry for entry in os.listdir(self.path) if entry.startswith(prefix)]  # noqa: PTH208 (faster)
        except OSError:
            return
        for entry in entries:
            name, _, extension = entry.rpartition(".")
            is_sample = (
                name and extension.lower() in self._extensions and not name.startswith(".") and _is_unicode(name)
            )
            if is_sample and os.path.isfile(file := self.path / entry):  # noqa: PTH113 (never raises)
                yield name, file

    def _consent_file(self, name: str) -> Path:
        return self.path / f"{name}{self._consent_suffix}"

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """One writer at a time, across processes, so that a sample lies beside its own consent statement."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path / ".lock", timeout=30):
                yield
        except OSError as error:
            cause = error.strerror or "it is locked"
            raise SetupError(f"Cannot change the voice folder ({cause}); fix it, or give --voices another.") from None


@contextmanager
def staged(folder: Path, data: bytes) -> Iterator[Path]:
    """A hidden file that holds all the data, for the block to rename."""
    path = folder / f".{uuid.uuid4().hex}.tmp"
    try:
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


def check_entry(name: str, consent: str) -> None:
    """Refuse a name or a consent statement that the folder cannot keep."""
    if not _NEW_NAME.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise InvalidRequest(
            f"{name[:70]!r} cannot name a voice; use up to 64 letters and digits, "
            "with spaces, dots, dashes or underscores between them.",
            param="name",
        )
    if not consent.strip() or len(consent) > _MAX_CONSENT or not _is_unicode(consent):
        raise InvalidRequest(
            f"Give a consent statement: who agreed to the use of this voice, in up to {_MAX_CONSENT:,} characters.",
            param="consent",
        )


def _is_unicode(text: str) -> bool:
    return not regex.search(r"\p{Surrogate}", text)


def wav_of(samples: Samples) -> bytes:
    """16-bit where that loses nothing, else floating point."""
    whole = (samples * 32768).clip(-32768, 32767).astype(np.int16)
    exact = np.array_equal(whole / 32768, samples)
    file = io.BytesIO()
    soundfile.write(file, whole if exact else samples, SAMPLE_RATE, "PCM_16" if exact else "FLOAT", format="WAV")
    return file.getvalue()
