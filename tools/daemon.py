"""A real daemon in a process of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from email.message import Message
from pathlib import Path

from tools.checkpoints import READBACK


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=120):
    """Poll for a true value. The limit only keeps a broken run from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Daemon:
    """`workerpool FLAGS` on a free port; by default on the readback checkpoint."""

    def __init__(self, *flags, model=READBACK, compiled=True, wait=True, env=None, program=None):
        # Bound but not listening: the kernel gives the port to nobody else, and the daemon can still bind it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._wait = wait
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        flags = ("--model", model, "--port", self.port, *(() if compiled else ("--no_compile",)), *flags)
        command = [*(program or [sys.executable, "-m", "workerpool"]), *map(str, flags)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=os.environ | (env or {}))

    def __enter__(self):
        try:
            if self._wait:
                until(self._warm, seconds=500)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        self._reservation.close()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    def call(self, path, body=None, headers=None, method=None) -> Reply:
        """A dict is sent as JSON."""
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, body, headers or {}, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=500)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Reply(response.status, response.headers, response.read())

    def tts(self, text, **options) -> Reply:
        return self.call("/tts", {"text": text, **options})

    def health(self) -> dict:
        return self.call("/health").json

    def _warm(self) -> bool:
        assert self.process.poll() is None, self.log
        try:
            return all(worker["state"] == "ready" for worker in self.health()["worker_states"])
        except OSError:
            return False
