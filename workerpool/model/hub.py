"""Downloads into Hugging Face's cache that go on where an earlier run stopped.

huggingface_hub starts a file afresh in each run. So we fetch each file's blob, and it then finds that in its cache.
"""

import contextlib
import glob
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
from filelock import FileLock, Timeout
from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, disable_progress_bars  # type: ignore[attr-defined]
from tqdm.auto import tqdm

from workerpool.errors import SetupError

CHUNK_BYTES = 2**16  # The hub's own 10 MiB would show no progress for minutes on a slow line.
KEEP_SECONDS = 7 * 86_400  # A partial file that nobody has resumed for this long is deleted.

ADVICE = "Check the name, the network, the disk and HF_TOKEN, or give --model a local folder, or try --model piper"
ADAPTER_ADVICE = "Check the name, the network, the disk and HF_TOKEN, or give --lora a local folder"

Progress = Callable[[float], None]


class NotDownloaded(SetupError):
    """The files are not on this machine, and could not be fetched."""

    def __init__(self, what: str, cause: str, advice: str) -> None:
        super().__init__(f"{what} cannot be downloaded ({cause}). {advice}")
        self.cause = cause


def fetch_folder(name: str, patterns: list[str], needed: Callable[[Path], list[Path]], on_progress: Progress) -> Path:
    """A copy in the cache that has the `needed` files, or else a download of those that match `patterns`."""
    return cached_folder(name, patterns, needed) or _download(name, patterns, on_progress, ADVICE)


def cached_folder(name: str, patterns: list[str], needed: Callable[[Path], list[Path]]) -> Path | None:
    _sweep(name)
    with contextlib.suppress(OSError, ValueError):  # The second is a name that the hub does not allow.
        cached = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if all(path.exists() for path in needed(cached)):
            return cached
    return None


def list_files(name: str, advice: str = ADVICE) -> list[str]:
    with _failing_as(name, advice):
        return huggingface_hub.list_repo_files(name)


def fetch_chosen(name: str, choose: Callable[[list[str]], list[str]], on_progress: Progress) -> tuple[Path, list[str]]:
    """The repository's folder, with the files that `choose` picks from the list of all, and that list.

    The list is cached too, so that a later start can tell, with no network, whether the download was complete.
    """

    def kept_list(snapshot: Path) -> Path:
        return snapshot.parents[1] / f"{snapshot.name}.files"

    def needed(snapshot: Path) -> list[Path]:
        return [snapshot / file for file in choose(kept_list(snapshot).read_text(encoding="utf-8").splitlines())]

    if cached := cached_folder(name, [], needed):
        return cached, kept_list(cached).read_text(encoding="utf-8").splitlines()
    files = list_files(name, ADAPTER_ADVICE)
    folder = _download(name, list(map(glob.escape, choose(files))), on_progress, ADAPTER_ADVICE)
    with contextlib.suppress(OSError):  # Without it, the next start asks the hub again.
        (partial := kept_list(folder).with_suffix(f".{os.getpid()}")).write_text("\n".join(files), encoding="utf-8")
        partial.replace(kept_list(folder))
    return folder, files


def _download(name: str, patterns: list[str], on_progress: Progress, advice: str) -> Path:
    with _failing_as(name, advice):
        disable_progress_bars()  # Each file gets one of ours.
        files = huggingface_hub.snapshot_download(name, allow_patterns=patterns, dry_run=True)
        sizes = {file.filename: file.file_size or 0 for file in files if file.will_download}
        total, done = max(1, sum(sizes.values())), 0
        for path, size in sorted(sizes.items()):
            _fetch_blob(name, path, lambda so_far: on_progress(min(1.0, (done + so_far) / total)))  # noqa: B023
            done += size
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))


def fetch_file(name: str, path: str) -> Path:
    """One file of a repository, from the cache if it is there."""
    _sweep(name)
    with contextlib.suppress(OSError, ValueError):
        return Path(huggingface_hub.hf_hub_download(name, path, local_files_only=True))
    with _failing_as(f"{Path(path).name} of {name}", "Check the network and the disk"):
        _fetch_blob(name, path, lambda _: None)
        return Path(huggingface_hub.hf_hub_download(name, path))


@contextlib.contextmanager
def _failing_as(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError):  # A bug, or a change in the library, must not pass for a network that is down.
        raise
    except Exception as error:  # The hub raises its HTTP library's errors too.
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:160]
        raise NotDownloaded(what, cause or type(error).__name__, advice) from error


def _fetch_blob(name: str, path: str, on_bytes: Callable[[int], None]) -> None:
    url = huggingface_hub.hf_hub_url(name, path)
    remote = huggingface_hub.get_hf_file_metadata(url)
    if not (remote.size and remote.etag and re.fullmatch(r"[\w-]+", remote.etag)):
        return  # It cannot be resumed, and is left to the hub.
    blob, lock = _blobs(name) / remote.etag, _lock(name, remote.etag)
    partial = blob.with_suffix(".incomplete")

    def report() -> None:
        with contextlib.suppress(FileNotFoundError):
            on_bytes(partial.stat().st_size)

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *, total: int, initial: int, **_: object) -> None:
            super().__init__(desc=f"Downloading {path}", total=total, initial=initial, unit="B", unit_scale=True)

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            report()

    blob.parent.mkdir(parents=True, exist_ok=True)
    while not blob.exists():
        try:
            with lock.acquire(timeout=0.5):
                if not blob.exists() and _complete(partial, url, remote.size, Bar):
                    partial.replace(blob)
        except Timeout:  # Another worker is downloading it.
            report()


def _complete(partial: Path, url: str, size: int, bar: type) -> bool:
    """Append the rest. If what an earlier run left proves wrong, delete it and return False."""
    constants.DOWNLOAD_CHUNK_SIZE = CHUNK_BYTES
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}  # A range counts bytes as they are sent.
    with partial.open("ab") as file:
        resumed = file.tell()
        try:
            if resumed < size:
                http_get(url, file, resume_size=resumed, headers=headers, expected_size=size, tqdm_class=bar)
        except OSError:
            # If a server ignores the range, early releases of huggingface_hub append the whole file. Then start again.
            if not resumed or file.tell() <= size:
                raise
        file.flush()
        os.fsync(file.fileno())
    if resumed and not _is_intact(partial, size):
        partial.unlink()
        return False
    return True


def _is_intact(partial: Path, size: int) -> bool:
    """A large file's blob is named after its SHA-256."""
    if partial.stat().st_size != size:
        return False
    with partial.open("rb") as file:
        return len(partial.stem) != 64 or hashlib.file_digest(file, "sha256").hexdigest() == partial.stem


def _sweep(name: str) -> None:
    """Delete partial files that nobody will resume: old ones, and the hub's own, named ETAG.RANDOM.incomplete."""
    with contextlib.suppress(OSError):
        for partial in list(_blobs(name).glob("*.incomplete")):
            etag, _, suffix = partial.stem.partition(".")
            with contextlib.suppress(OSError), _lock(name, etag).acquire(timeout=0):  # A Timeout is an OSError.
                if suffix or partial.with_name(etag).exists() or time.time() - partial.stat().st_mtime > KEEP_SECONDS:
                    partial.unlink()


def _blobs(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, _folder_name(name), "blobs")


def _lock(name: str, etag: str) -> FileLock:
    """The one that the hub holds while it downloads this blob."""
    return FileLock(Path(constants.HF_HUB_CACHE, ".locks", _folder_name(name), f"{etag}.lock"), mode=0o664)


def _folder_name(name: str) -> str:
    return "--".join(["models", *name.split("/")])
