"""The official voices of VibeVoice-Realtime: downloaded when first needed, checked, and kept in the cache folder."""

import asyncio
import contextlib
import hashlib
import logging
import os
import threading
import time

from workerpool.audio.prompts import load_prompt
from workerpool.audio.samples import MAX_SAMPLE_BYTES
from workerpool.audio.staging import staged, sweep
from workerpool.audio.waiting import shared_future, wait_for
from workerpool.errors import Unavailable
from workerpool.messages import PromptShape, Voice
from workerpool.settings import cache_folder

log = logging.getLogger("workerpool")

MIRROR_VARIABLE = "WORKERPOOL_VOICE_MIRROR"
SOURCE = (
    "https://raw.githubusercontent.com/microsoft/VibeVoice/"
    "e73d1e17c3754f046352014856a922f8208fb5d3/demo/voices/streaming_model"
)
SHAPE = PromptShape(lower_layers=4, upper_layers=20, kv_heads=2, head_size=64, hidden=896)
# Each file's git blob id, as `git ls-tree` gives it at that commit.
BLOB_IDS = {
    "de-Spk0_man": "740731426768eb1902ede9276c9e1f33fb8bd37f",
    "de-Spk1_woman": "c67e669e718639e1d7e451330e3122eb8a0ac071",
    "en-Carter_man": "1d795ef667e6641eecb8b22452bb853b089bfdbe",
    "en-Davis_man": "a259516c4d777016dbdc6ed925389cb35f2a6e4b",
    "en-Emma_woman": "9876ca31f3fad23cea06ea4b73bfea799c3c747b",
    "en-Frank_man": "2c37e82fc01855700bcf1f9389cc6ac11f54d789",
    "en-Grace_woman": "366bda87ee88da801999dd649d95f1f685cd63b5",
    "en-Mike_man": "f02ef03fb2c325c2be20c4c3e83b41e0a423b5a4",
    "fr-Spk0_man": "dcc72ffd49bf63b21ad49f895ea5fd8d46327b83",
    "fr-Spk1_woman": "48756ff630f80e29949489a46c8cb415249b24d8",
    "in-Samuel_man": "9338cb669b22a80f0c0a7ba5f15e7713ce4cf9c9",
    "it-Spk0_woman": "c57fc61f6cec310ca4ad9bd303d8a50e1872d13f",
    "it-Spk1_man": "68b658e5a4f9b0010f9b634e041a97dc787e2577",
    "jp-Spk0_man": "bf710af211e9df24bb05f39ab96e7b21a8fc151c",
    "jp-Spk1_woman": "4ea2def0b30b5cc61f2179be7fd29cafe85485dd",
    "kr-Spk0_woman": "42646663e0d9df5cc0fea69d2fc1e2004b933d1b",
    "kr-Spk1_man": "c0eaafaeccac4d446a32dc2a12acf7bbb43c95d9",
    "nl-Spk0_man": "edeb893336d1dc23e94ce6143350d5f0d0fec951",
    "nl-Spk1_woman": "5014702b1a9c0a6c87060c66b160dacff65b69f4",
    "pl-Spk0_man": "f81b24ddd8d4bb00d71615fda399a1e2cf9e6356",
    "pl-Spk1_woman": "a55ed5a5bdcb1b05ca2bc13c35ae226430b1025c",
    "pt-Spk0_woman": "0316c77f05f2bdadfb271acc4d8432f99e5b6eea",
    "pt-Spk1_man": "db7ca1b664a5fe8a24c500c5128627853339ac35",
    "sp-Spk0_woman": "4b84fa25f8529a93b8486326413ec91e619ad651",
    "sp-Spk1_man": "ec5698ae498246e1fdfc61d3b24bdecadbfb8149",
}

_SILENCE_SECONDS = 10  # For a connection, and between two reads.
_DOWNLOAD_SECONDS = 120
_RETRY_SECONDS = 60


class _Failure(Exception):
    """Its message is the cause, fit to show."""


class _Unreachable(_Failure):
    """No other voice could be downloaded either."""


class _Fetch:
    """One attempt to get one voice, shared by everyone who wants it."""

    def __init__(self) -> None:
        self.finished = shared_future()
        self.voice: Voice | None = None
        self.failure: _Failure | None = None
        self.retry_at = 0.0


class OfficialVoices:
    """Safe from any thread. A voice stays in memory once it is loaded."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fetches: dict[str, _Fetch] = {}
        self._failed: set[str] = set()

    def get(self, name: str) -> Voice:
        with self._lock:
            fetch = self._fetches.get(name)
            if fetch is None or (fetch.failure and time.monotonic() >= fetch.retry_at):
                fetch = _Fetch()
                threading.Thread(target=self._run, args=(name, fetch), name="voice download", daemon=True).start()
                self._fetches[name] = fetch
        wait_for(fetch.finished)
        if fetch.voice is None:
            raise Unavailable(
                f"The voice {name!r} cannot be downloaded: {fetch.failure}. Copy {SOURCE}/{name}.pt "
                "into the voice folder (--voices), or add it with `workerpool voices add`.",
                param="voice",
            )
        return fetch.voice

    def has_failed(self, name: str) -> bool:
        """It stays true during a later attempt, until that one succeeds."""
        return name in self._failed

    def _run(self, name: str, fetch: _Fetch) -> None:
        try:
            fetch.voice = load_prompt(name, _read_cached(name) or self._download(name, fetch))
            self._failed.discard(name)
        except Exception as error:  # Whatever went wrong, nobody may be left waiting.
            self._failed.add(name)
            fetch.retry_at = fetch.retry_at or time.monotonic() + _RETRY_SECONDS
            fetch.failure = error if isinstance(error, _Failure) else _Failure(type(error).__name__)
        fetch.finished.set_result(None)

    def _download(self, name: str, fetch: _Fetch) -> bytes:
        with self._lock:
            for other in self._fetches.values():
                if isinstance(other.failure, _Unreachable) and time.monotonic() < other.retry_at:
                    fetch.retry_at = other.retry_at
                    raise _Unreachable(str(other.failure))
        log.info("Downloading the voice %s", name)
        # Closing the loop, unlike asyncio.run, does not wait for a name look-up that hangs.
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            data = loop.run_until_complete(_read_url(f"{_source()}/{name}.pt"))
        if blob_id(data) != BLOB_IDS[name]:
            raise _Failure("what arrived does not have the recorded hash")
        _write_cached(name, data)
        return data


def blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _source() -> str:
    return os.environ.get(MIRROR_VARIABLE, "").rstrip("/") or SOURCE


async def _read_url(url: str) -> bytes:
    import aiohttp  # It is slow to import, and most processes download nothing.

    timeout = aiohttp.ClientTimeout(total=_DOWNLOAD_SECONDS, connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    data = bytearray()
    try:
        async with aiohttp.ClientSession(timeout=timeout, trust_env=True) as session, session.get(url) as reply:
            if reply.status != 200:
                raise _Failure(f"its host answered with status {reply.status}")
            async for chunk in reply.content.iter_any():
                data += chunk
                if len(data) > MAX_SAMPLE_BYTES:
                    raise _Failure("what arrived is too large")
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
        raise _Failure(f"{MIRROR_VARIABLE} is not an http or https address") from None
    except aiohttp.ClientSSLError:
        raise _Unreachable("no secure connection to its host could be made") from None
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        raise _Unreachable("its host cannot be reached") from None
    except TimeoutError:
        raise _Failure("its host is too slow") from None
    except aiohttp.ClientError:
        raise _Failure("the transfer broke off") from None
    return bytes(data)


def _read_cached(name: str) -> bytes | None:
    """A damaged copy counts as none."""
    with contextlib.suppress(OSError), (cache_folder() / "voices" / f"{name}.pt").open("rb") as file:
        if blob_id(data := file.read(MAX_SAMPLE_BYTES)) == BLOB_IDS[name]:
            return data
    return None


def _write_cached(name: str, data: bytes) -> None:
    folder = cache_folder() / "voices"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        sweep(folder)
        with staged(folder, data) as file:
            file.replace(folder / f"{name}.pt")
    except OSError as error:
        log.warning("The voice %s will be downloaded at each start: cannot write %s (%s)", name, folder, error.strerror)
