"""Models by name, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub.utils import validate_repo_id

from tests import parity
from tests.support import READBACK, Daemon, free_port, heard
from workerpool.errors import SetupError
from workerpool.model.source import open_model

COMMIT = "c" * 40
FILES = {path.name: path.read_bytes() for path in parity.CHECKPOINT.iterdir()}
REPOSITORIES = {
    "maker/voice": {name: data for name, data in FILES.items() if name.startswith(("model", "config", "preprocessor"))},
    "Qwen/Qwen2.5-1.5B": {"tokenizer.json": FILES["tokenizer.json"], "model.safetensors": b"gigabytes"},
}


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
            data = files[rest[-1]]
            return self.reply(200, data, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT})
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
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.fetched = [], set()
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_name_is_downloaded_with_qwens_tokenizer_alone_and_then_needs_no_network(hub):
    case = parity.CASES[1]
    with Daemon("--voices", parity.VOICES, model="maker/voice", env=hub.env) as daemon:
        assert parity.score(case, daemon.tts(**parity.options(case)).body) >= 60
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


@pytest.fixture
def download(monkeypatch):
    """Puts a function of the test's own in the place of the hub's download, with nothing in the cache."""

    def use(function):
        def snapshot_download(name, *, allow_patterns, local_files_only=False, tqdm_class=None):
            validate_repo_id(name)
            if local_files_only:
                raise FileNotFoundError
            return function(tqdm_class)

        monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)

    return use


def unreachable(_):
    raise ConnectionError("no route")


@pytest.mark.parametrize("name", ["maker/two--dashes", "maker/voice.git", "~nobody-at-all/model", "x" * 300])
def test_a_name_that_cannot_be_one_gets_advice(download, name):
    download(unreachable)
    with pytest.raises(SetupError, match="folder"):
        open_model(name)


def test_a_folder_without_a_tokenizer_is_told_what_to_copy_in(download, tmp_path):
    download(unreachable)
    folder = shutil.copytree(READBACK, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "vocab.json"))
    with pytest.raises(SetupError, match=r"has no tokenizer.json.*Qwen.*no route.*copy that file into the folder"):
        open_model(str(folder))


def test_progress_does_not_jump_between_the_hubs_two_counts(download):
    def in_turns(bar):
        with bar(total=100, unit="B") as received, bar(total=100, unit="B") as written:
            for counter, size in (received, 60), (written, 10), (written, 90):
                counter.update(size)
        return READBACK

    download(in_turns)
    open_model("maker/voice", (fractions := []).append)
    assert fractions[:3] == [0.6, 0.6, 1]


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
