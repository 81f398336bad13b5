"""The real front and pool in this process, on a worker that says only what the test tells it to."""

import asyncio
import http.client
import json
import os
import queue
import threading
import uuid

import msgspec

from tests.pool.puppets import LONG_FORM
from tests.support import Daemon, Reply, until
from workerpool.http import HttpSettings, WorkCut, serving
from workerpool.messages import Accepted, Admitted, Append, Audio, Cancel, Died, Finished, Job, Prefilled, Ready
from workerpool.pool import Pool
from workerpool.settings import Settings
from workerpool.units import FRAME_SAMPLES

FRAME = b"\x01\x02" * FRAME_SAMPLES
UPGRADE = {
    "Connection": "upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


class Stage(Daemon):
    """With `prompted`, each job waits for the test. Otherwise it gets one frame, and ends once it has all its text."""

    def __init__(self, prompted=True, warm=True, capabilities=LONG_FORM, **flags):
        self.capabilities = capabilities
        front = {name: flags.pop(name) for name in HttpSettings.__struct_fields__ if name in flags}
        if isinstance(front.get("api_key"), str):
            front["api_key"] = (front["api_key"],)
        self._http = HttpSettings(port=0, **front)
        self.cut = None  # What the drain raised.
        self._prompted, self._starts_warm = prompted, warm
        self._jobs, self._events = queue.Queue(), queue.Queue()
        self.commands = []
        flags.setdefault("worker_timeout", 3600)  # This worker has no heartbeat.
        self.pool = Pool(Settings.checked(**flags), self._launch)
        self.leave = threading.Event()

    def __enter__(self):
        urls = queue.Queue()

        async def serve():
            try:
                async with serving(self.pool, self._http) as url:
                    urls.put(url)
                    await asyncio.to_thread(self.leave.wait)
            except WorkCut as cut:
                self.cut = cut

        self.thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
        self.thread.start()
        self.url = urls.get(timeout=60)
        self.port = int(self.url.rpartition(":")[2])
        if self._starts_warm:
            self.get_ready()
            assert self.pool.wait_ready(60)
        return self

    def __exit__(self, *_):
        self.pool.stop()
        self.leave.set()
        self.thread.join()

    def drain(self):
        self.leave.set()
        until(lambda: self.pool.status != "ok")

    def drained(self) -> WorkCut | None:
        until(lambda: not self.thread.is_alive())
        return self.cut

    def get_ready(self, mode="eager"):
        self.say(Ready(os.getpid(), "cpu", mode, self.capabilities))

    def job(self) -> Job:
        return self._jobs.get(timeout=60)

    def say(self, *events):
        self._events.put(list(events))

    def begin(self, job, frames=1):
        self.say(Accepted(job.id), Admitted(job.id), Prefilled(job.id, 7), Audio(job.id, FRAME * frames))

    def end(self, job, ending="stop"):
        self.say(Finished(job.id, ending, []))

    def crash(self):
        """The worker dies, and the next one is ready as soon as it starts."""
        before = self.pool.health().worker_states[0].restarts
        self.say(Died("it crashed"))
        until(lambda: self.pool.health().worker_states[0].restarts > before)
        self.get_ready()

    def await_cancel(self, job):
        until(lambda: Cancel(job.id) in self.commands)

    def set_client_timeout(self, seconds):
        """For waits that begin from now on. A short one from the start would also catch a test that is held up."""
        msgspec.structs.force_setattr(self._http, "client_timeout", seconds)

    def _launch(self, _, on_events, on_exit):
        def relay():
            while (events := self._events.get()) is not None:
                on_events(events)
            on_exit(Died("it was stopped"))

        threading.Thread(target=relay, daemon=True).start()
        return self

    def send(self, command):
        self.commands.append(command)
        if isinstance(command, Job) and self._prompted:
            self._jobs.put(command)
        elif isinstance(command, Job):
            self.begin(command)
        if isinstance(command, Job | Append) and command.final and not self._prompted:
            self.end(command)

    def kill(self):
        self._events.put(None)


def ask(server, path="/tts", headers=None, **body) -> http.client.HTTPConnection:
    """Send a request, and leave the reply for later."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json", **(headers or {})})
    return connection


def reply_to(connection) -> Reply:
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read())


def multipart(**fields: bytes) -> tuple[bytes, dict[str, str]]:
    boundary = uuid.uuid4().hex
    head = '--{}\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    parts = (head.format(boundary, name).encode() + value + b"\r\n" for name, value in fields.items())
    body = b"".join(parts) + f"--{boundary}--\r\n".encode()
    return body, {"Content-Type": f"multipart/form-data; boundary={boundary}"}


def problem(reply, status) -> dict:
    """Check an error's status and shape, and return it."""
    assert reply.status == status, reply.body[:500]
    assert reply.headers["Content-Type"].startswith("application/json")
    assert reply.headers["X-Request-Id"]
    error = reply.json["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert ("Retry-After" in reply.headers) == (status in (429, 503))
    if status < 500:
        assert reply.headers["x-should-retry"] == (None if status == 429 else "false")
    return error
