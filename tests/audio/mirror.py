"""A loopback mirror of the official voices, in which the readback checkpoint's prompts take their places."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.audio.models import REALTIME, prompt
from workerpool.audio import official

HZ = {"en-Carter_man": 100, "en-Emma_woman": 200, "en-Davis_man": 400, "en-Grace_woman": 800, "fr-Spk0_man": 1600}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, mirror = self.path.removeprefix("/voices/").removesuffix(".pt"), self.server
        mirror.asked.append(name)
        if name in mirror.slow:
            mirror.go_on.wait()
        with contextlib.suppress(ConnectionError):
            if name not in mirror.files:
                self.send_error(404)
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(mirror.files[name])

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """It lists what was `asked`, and holds back the names in `slow` until `go_on` is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files = {name: prompt(hz) for name, hz in HZ.items()}
        server.asked, server.slow, server.go_on = [], set(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/voices/"
        server.cache = tmp_path / "cache" / "voices"
        for name, data in server.files.items():
            monkeypatch.setitem(official.BLOB_IDS, name, official.blob_id(data))
        monkeypatch.setattr(official, "SHAPE", REALTIME.prompt_shape)
        monkeypatch.setattr(official, "cache_folder", lambda: server.cache.parent)
        monkeypatch.setenv(official.MIRROR_VARIABLE, server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()
