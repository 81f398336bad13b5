"""Models by name, from a stand-in for the hub on loopback."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from filelock import FileLock
from huggingface_hub.utils import validate_repo_id

from tests import parity
from tests.support import READBACK, Daemon, free_port, heard, until
from tools import parity_cases
from workerpool.errors import SetupError
from workerpool.model.hub import CHUNK_BYTES, KEEP_SECONDS, NotDownloaded
from workerpool.model.source import open_model

COMMIT = "c" * 40
FILES = {path.name: path.read_bytes() for path in parity_cases.CHECKPOINT.iterdir()}
REPOSITORIES = {
    "maker/voice": {name: data for name, data in FILES.items() if name.startswith(("model", "config", "preprocessor"))},
    "Qwen/Qwen2.5-1.5B": {"tokenizer.json": FILES["tokenizer.json"], "model.safetensors": b"gigabytes"},
}
SHARDS = sorted(name for name in FILES if name.endswith(".safetensors"))
STALLS_AT = 2 * CHUNK_BYTES
FETCH = """
from workerpool.model.hub import fetch_folder
print(fetch_folder("maker/voice", ["*.safetensors"], lambda found: [found / "none"], lambda f: print(f, flush=True)))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        name, rest = "/".join(parts[:2]), parts[2:]
        files = REPOSITORIES.get(name)
        if files is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if rest[:1] == ["resolve"]:
            self.server.fetched.add((name, rest[-1]))
            data = files[unquote("/".join(rest[2:]))]
            headers = {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": COMMIT}
            if start := int(self.headers.get("Range", "bytes=0-")[6:-1]) * self.server.takes_ranges:
                headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            if self.command == "GET":
                self.server.sent.append((rest[-1], start))
            return self.reply(206 if start else 200, data[start:], headers)
        if rest[:1] == ["tree"]:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode(), {})
        info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        return self.reply(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:STALLS_AT])
            if len(body) > STALLS_AT:
                self.server.flowing.wait()
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(body[STALLS_AT:])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.fetched, server.sent = [], set(), []
        server.takes_ranges, server.flowing = True, threading.Event()
        server.flowing.set()
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.flowing.set()
        server.shutdown()


def test_a_name_is_downloaded_with_qwens_tokenizer_alone_and_then_needs_no_network(hub):
    case = parity_cases.CASES[1]
    with Daemon("--voices", parity_cases.VOICES, model="maker/voice", env=hub.env) as daemon:
        assert parity.score(case, daemon.tts(**parity_cases.options(case)).body) >= 60
        assert "Downloading" in daemon.log
    assert {file for name, file in hub.fetched if name.startswith("Qwen")} == {"tokenizer.json"}
    hub.asked.clear()
    with Daemon(model="maker/voice", env=hub.env) as daemon:
        assert daemon.call("/ready").status == 200
    assert hub.asked == []


def test_a_complete_folder_asks_the_hub_nothing(hub):
    with Daemon(model=READBACK, env=hub.env) as daemon:
        assert [text for _, text in heard(daemon.tts("Hi.").body)] == ["Hi."]
    assert hub.asked == []


def fetching(hub):
    """A process that prints each fraction of progress, and then the folder."""
    return subprocess.Popen([sys.executable, "-c", FETCH], env=os.environ | hub.env, stdout=subprocess.PIPE, text=True)


def check_fetched(process, cache):
    *fractions, folder = process.communicate()[0].splitlines()
    assert all(Path(folder, name).read_bytes() == FILES[name] for name in SHARDS)
    assert list(cache.rglob("*.incomplete")) == []
    return list(map(float, fractions))


def test_a_killed_download_is_resumed_by_a_worker_that_waited_for_it(hub, tmp_path):
    hub.flowing.clear()
    with fetching(hub) as first:
        until(lambda: [file.stat().st_size for file in tmp_path.rglob("*.incomplete")] == [STALLS_AT])
        second = fetching(hub)
        waiting = float(second.stdout.readline())
        first.kill()
    assert waiting == STALLS_AT / sum(len(FILES[name]) for name in SHARDS)
    hub.flowing.set()
    fractions = check_fetched(second, tmp_path)
    assert (fractions, fractions[-1] > 0.9) == (sorted(fractions), True)
    [cut, other] = dict(hub.sent)
    assert hub.sent == [(cut, 0), (cut, STALLS_AT), (other, 0)]


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_partial_files_that_are_wrong_or_stranded_are_dropped(hub, tmp_path, takes_ranges):
    hub.takes_ranges = takes_ranges
    (blobs := tmp_path / "hub" / "models--maker--voice" / "blobs").mkdir(parents=True)
    for name, size in zip(SHARDS, (1000, 10**6), strict=True):
        (blobs / f"{hashlib.sha256(FILES[name]).hexdigest()}.incomplete").write_bytes(b"?" * size)
    for name in "killed.0123abcd", "running.0123abcd", "old":
        (blobs / f"{name}.incomplete").touch()
    os.utime(blobs / "old.incomplete", (0, time.time() - KEEP_SECONDS - 1))
    with FileLock(tmp_path / "hub" / ".locks" / "models--maker--voice" / "running.lock"), fetching(hub) as process:
        process.wait()
        (blobs / "running.0123abcd.incomplete").unlink()  # Another program's download was left alone.
        check_fetched(process, tmp_path)


@pytest.fixture
def offline(monkeypatch):
    """With nothing in the cache."""

    def snapshot_download(name, *, local_files_only=False, **_):
        validate_repo_id(name)
        raise FileNotFoundError if local_files_only else ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", snapshot_download)


@pytest.mark.parametrize("name", ["maker/two--dashes", "maker/voice.git", "~nobody-at-all/model", "x" * 300])
def test_a_name_that_cannot_be_one_gets_advice(offline, name):
    with pytest.raises(SetupError, match="folder"):
        open_model(name)


def test_a_changed_library_does_not_pass_for_a_failed_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, allow_patterns, local_files_only: "/nowhere")
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda _: list(FILES))
    with pytest.raises(TypeError, match="dry_run"):
        open_model("maker/voice")


def test_a_folder_without_a_tokenizer_is_told_what_to_copy_in(offline, tmp_path):
    folder = shutil.copytree(READBACK, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "vocab.json"))
    with pytest.raises(NotDownloaded, match=r"has no tokenizer.json.*Qwen.*no route.*copy that file into the folder"):
        open_model(str(folder))


@pytest.mark.parametrize(
    ("flags", "offline", "advice"),
    [
        (["--model", "maker/missing"], False, "give --model a local folder"),
        (["--model", "maker/voice"], True, "give --model a local folder"),
        (["--model", "./no/such/folder"], False, "neither a folder nor a hub name"),
        (["--model", "random", "--memory_per_worker", "2GiB"], False, "may use 2.0 GiB, but needs 5.0 GiB"),
        (["--model", "random", "--device", "cuda:99"], False, "try --device cpu"),
    ],
)
def test_a_model_that_cannot_be_had_or_held_is_one_line_of_advice(hub, flags, offline, advice):
    env = os.environ | hub.env | ({"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"} if offline else {})
    command = [sys.executable, "-m", "workerpool", "--port", "0", *flags]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 2
    assert advice in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
