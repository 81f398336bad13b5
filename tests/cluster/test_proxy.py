"""The real HAProxy, as `plan` configures it, before two fronts whose workers the tests prompt."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.cluster.loopback import PATH, need
from tests.http.stage import FRAME, Stage, ask
from tests.support import Daemon, free_port, until
from workerpool.cli import main
from workerpool.messages import Job

EXAMPLE = Path(__file__).parents[2] / "examples" / "two-fronts.toml"


class Proxy:
    call, tts = Daemon.call, Daemon.tts

    def __init__(self, folder, fronts):
        self.port, self.fronts, self.folder = free_port(), fronts, folder
        self.url = f"http://127.0.0.1:{self.port}"
        ports = {"8000": self.port, "8001": fronts[0].port, "8002": fronts[1].port}
        (file := folder / "topology.toml").write_text(re.sub(r"800\d", lambda m: str(ports[m[0]]), EXAMPLE.read_text()))
        assert main(["plan", str(file), "--out", str(folder)]) == 0
        self.process = subprocess.Popen(shlex.split(self.setting("ExecStart")))

    def setting(self, name):
        return re.search(f"(?m)^{name}=(.*)", (self.folder / "workerpool-proxy.service").read_text())[1]

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def jobs(self):
        return [(front, job) for front in self.fronts for job in front.commands if isinstance(job, Job)]


@pytest.fixture
def start(tmp_path):
    need(shutil.which("haproxy", path=PATH), "haproxy")
    with contextlib.ExitStack() as stack:

        def started(**flags):
            proxy = Proxy(tmp_path, [stack.enter_context(Stage(**flags)) for _ in range(2)])
            stack.enter_context(proxy.process)
            stack.callback(proxy.process.kill)
            until(proxy.listens)
            return proxy

        yield started


def error_of(reply, status):
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/json")
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    assert ("Retry-After" in reply.headers) == (status == 503)
    return reply.json["error"]


def test_a_queue_timeout_is_not_sent_again(start):
    proxy = start(queue_timeout=0.2)
    assert error_of(proxy.tts("Hi."), 503)["code"] == "unavailable"
    assert len(proxy.jobs()) == 1


def test_a_request_that_a_front_refuses_goes_to_another_and_else_gets_a_503(start):
    proxy = start(prompted=False)
    proxy.fronts[0].pool.drain()
    assert [proxy.tts("Hi.").status for _ in range(4)] == [200] * 4
    proxy.fronts[1].pool.drain()
    error_of(proxy.tts("Hi."), 503)


def test_with_no_front_up_the_error_is_ours(start):
    proxy = start(warm=False)
    until(lambda: "No server is ready" in error_of(proxy.tts("Hi."), 503)["message"])


def test_each_front_has_its_own_metrics_even_while_it_drains(start):
    proxy = start(prompted=False)
    assert proxy.fronts[1].tts("Hi.").status == 200
    proxy.fronts[1].pool.drain()
    assert "/metrics/blue and /metrics/green" in error_of(proxy.call("/metrics"), 404)["message"]
    done = b'workerpool_requests_total{outcome="done"} 1.0'
    assert [done in proxy.call(f"/metrics/{name}").body for name in ("blue", "green") * 2] == [False, True] * 2


def test_the_units_reload_keeps_the_port_and_the_streams(start):
    proxy = start()
    connection = ask(proxy, text="Hi.", stream=True, format="pcm")
    [(front, job)] = until(proxy.jobs)
    front.begin(job)
    reply = connection.getresponse()
    [old] = psutil.Process(proxy.process.pid).children()
    file = proxy.folder / "haproxy.cfg"
    file.write_text(file.read_text().replace("Each front has", "Now each has"))
    for step in re.findall("(?m)^ExecReload=(.*)", (proxy.folder / "workerpool-proxy.service").read_text()):
        env = os.environ | {"MAINPID": str(proxy.process.pid)}
        subprocess.run(shlex.split(step.replace("$$", "$")), env=env, check=True)
    until(lambda: b"Now each has" in proxy.call("/metrics").body)  # A refused connection would raise.
    assert old.is_running()
    front.end(job)
    assert reply.read() == FRAME


def test_a_stream_is_not_held_and_outlasts_the_units_stop_signal(start):
    proxy = start()
    assert "\n    option http-no-delay\n" in (proxy.folder / "haproxy.cfg").read_text()
    connection = ask(proxy, text="Hi.", stream=True, format="pcm")
    [(front, job)] = until(proxy.jobs)
    front.begin(job)
    reply = connection.getresponse()
    proxy.process.send_signal(signal.Signals[proxy.setting("KillSignal")])
    until(lambda: not proxy.listens())
    front.end(job)
    assert reply.read() == FRAME
    connection.close()
    assert proxy.process.wait(60) == 0
