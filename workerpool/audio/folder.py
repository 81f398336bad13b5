"""A folder of voices on disk, in the format that docs/voices.md fixes."""

import io
import itertools
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import numpy as np
import regex
import soundfile
from filelock import FileLock

from workerpool.audio.names import canonical
from workerpool.audio.samples import Samples
from workerpool.audio.staging import staged, sweep
from workerpool.errors import InvalidRequest, NameTaken, SetupError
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
_REPLACED = "replaced"
_VERSION = regex.compile(r"\d{8}T\d{6}Z(-\d+)?")
_NEW_NAME = regex.compile(r"\w([\w .-]{0,62}\w)?")
_MAX_NAME_BYTES = 200
_MAX_CONSENT = 10_000


class VoiceFolder:
    """The folder's voices of one kind.

    Names are looked up in the listing, never joined to a path, unless they pass as new names.
    They are given and returned in canonical form, whichever form the files have.
    """

    def __init__(self, path: Path, kind: Kind) -> None:
        self.path, self._kind = path, kind
        self._extensions, self._consent_suffix = _EXTENSIONS[kind], _CONSENT_SUFFIX[kind]

    def names(self) -> set[str]:
        return {name for name, _ in self._samples()}

    def files(self, name: str) -> list[Path]:
        """The samples that bear this name, with the one that counts first."""
        files = _composed_first(file for found, file in self._samples(name) if found == name)
        return sorted(files, key=lambda file: (self._extensions.index(file.suffix[1:].lower()), file.suffix.swapcase()))

    def old_versions(self, name: str) -> list[Path]:
        """The subfolders that hold what was displaced under this name. Each is a voice folder itself."""
        # An unreadable subfolder is an error, or a removal would leave old versions behind unseen.
        entries = (self.path / _REPLACED).iterdir() if (self.path / _REPLACED).is_dir() else ()
        homes = [home for home in entries if canonical(home.name) == name and home.is_dir()]
        versions = sorted(each for home in homes for each in home.iterdir() if _VERSION.fullmatch(each.name))
        return [version for version in versions if VoiceFolder(version, self._kind)._belongings(name)]

    def write(self, name: str, data: bytes, consent: str, replace: bool) -> Path | None:
        """Returns the subfolder that holds the files which it displaced, if there were any."""
        sample, statement = self._sample_file(name), self._consent_file(name)
        new = {statement: consent.encode(), sample: data}
        with self._changing():
            if not replace and (self.files(name) or os.path.lexists(sample)):
                raise name_taken(name)
            old = self._belongings(name)
            if set(old) == set(new) and all(_holds(file, content) for file, content in new.items()):
                return None  # A script that adds its voices at every start must not pile up versions.
            # All is on disk before anything is replaced, so a full disk changes nothing.
            with staged(self.path, data) as new_sample, staged(self.path, new[statement]) as new_statement:
                version = _keep(old, self.path / _REPLACED / name) if old else None
                new_statement.replace(statement)
                new_sample.replace(sample)
            for file in self.files(name):
                if file in old and not _is_same(file, sample):
                    self._repoint_links(file, sample)
                    file.unlink()
            for file in self._named(name + self._consent_suffix)[1:]:
                file.unlink()
        return version

    def delete(self, name: str) -> int:
        """Returns the number of old versions that went with it."""
        with self._changing():
            versions = self.old_versions(name)
            for folder in [*versions, self.path] if versions or self.files(name) else []:
                # The one that counts goes last, or another would be heard in between.
                for file in reversed(VoiceFolder(folder, self._kind)._belongings(name)):
                    file.unlink(missing_ok=True)
            for folder in [*versions, *{each.parent for each in versions}, self.path / _REPLACED] if versions else []:
                with suppress(OSError):  # It also holds other files.
                    folder.rmdir()
        return len(versions)

    def warn_if_unreadable(self) -> None:
        """A folder that is not there yet is empty, but one that cannot be read would only seem so."""
        try:
            os.scandir(self.path).close()
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("Only the bundled voices are there: cannot read %r (%s)", str(self.path), error.strerror)

    def _samples(self, prefix: str = "") -> Iterator[tuple[str, Path]]:
        for entry in [entry for entry in _listing(self.path) if canonical(entry).startswith(prefix)]:
            name, _, extension = entry.rpartition(".")
            is_sample = (
                name and extension.lower() in self._extensions and not name.startswith(".") and _is_unicode(name)
            )
            if is_sample and os.path.isfile(file := self.path / entry):  # noqa: PTH113 (never raises)
                yield canonical(name), file

    def _belongings(self, name: str) -> list[Path]:
        """The consent statement and the samples, and whatever else has their place, such as a broken link."""
        files, sample, statement = self.files(name), self._sample_file(name), self._consent_file(name)
        if os.path.lexists(sample) and not any(_is_same(sample, file) for file in files):
            files.append(sample)
        others = self._named(name + self._consent_suffix)[1:]
        return [statement, *others, *files] if os.path.lexists(statement) else files

    def _repoint_links(self, old: Path, new: Path) -> None:
        """A link in the folder is another name for a voice, so it follows the replacement."""
        for link in [file for _, file in self._samples() if file.is_symlink()]:
            target = self.path / link.readlink()
            if target.name == old.name and target.parent.samefile(self.path):
                link.unlink()
                link.symlink_to(new.name)

    def _sample_file(self, name: str) -> Path:
        return self._place(f"{name}.{self._extensions[0]}")

    def _consent_file(self, name: str) -> Path:
        return self._place(name + self._consent_suffix)

    def _place(self, entry: str) -> Path:
        """A file that is there keeps the form of its name, so that it is replaced in one step."""
        return next(iter(self._named(entry)), self.path / entry)

    def _named(self, entry: str) -> list[Path]:
        return _composed_first(self.path / each for each in _listing(self.path) if canonical(each) == entry)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """One writer at a time, across processes, so that a sample lies beside its own consent statement."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path / ".lock", timeout=30):
                sweep(self.path)
                yield
        except OSError as error:
            cause = error.strerror or "it is locked"
            raise SetupError(f"Cannot change the voice folder ({cause}); fix it, or give --voices another.") from None


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (faster)
    except OSError:
        return []


def _composed_first(files: Iterable[Path]) -> list[Path]:
    return sorted(files, key=lambda file: (canonical(file.name) != file.name, file.name))


def _is_same(one: Path, other: Path) -> bool:
    """Where the file system ignores letter case, one file has several names."""
    return os.path.samestat(one.lstat(), other.lstat())


def _holds(file: Path, data: bytes) -> bool:
    return file.is_file() and file.stat().st_size == len(data) and file.read_bytes() == data


def _keep(files: list[Path], home: Path) -> Path:
    """Put the files in a new subfolder of `home`. They stay in place too, so the voice is never missing."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    candidates = itertools.chain([home / now], (home / f"{now}-{number}" for number in itertools.count(2)))
    version = next(folder for folder in candidates if not os.path.lexists(folder))
    for folder in home.parent, home, version:
        _make_like_parent(folder)
    try:
        for file in files:
            with suppress(OSError):
                if not file.is_symlink() and file.stat().st_nlink == 1:  # Or an edit elsewhere would change it.
                    os.link(file, version / file.name)
                    continue
            shutil.copy2(file, version, follow_symlinks=file.exists())
    except OSError:
        shutil.rmtree(version, ignore_errors=True)
        raise
    return version


def _make_like_parent(folder: Path) -> None:
    """So that after `sudo workerpool voices add`, the server can still change what is in it."""
    if not folder.is_dir():
        folder.mkdir()
        parent = folder.parent.stat()
        with suppress(OSError):  # Not every file system has modes, and few users may give a folder away.
            folder.chmod(parent.st_mode & 0o7777)
            os.chown(folder, parent.st_uid, parent.st_gid)


def name_taken(name: str) -> NameTaken:
    return NameTaken(
        f"There is a voice named {name!r} already; choose another name, or allow replacing it.", param="name"
    )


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
