"""An example plan, run by its own commands. test_isolated.py gives this file a network in which its ports are free."""

import asyncio
import contextlib
import http.client
import io
import os
import re
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import psutil
import pytest
import soundfile

from tests.cluster.callers import Callers
from tests.cluster.loopback import assert_isolated
from tests.http.stage import ask, multipart
from tests.support import READBACK, Daemon, heard, until
from tools.readback import voice_sample
from workerpool.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "two-fronts.toml"


class Port:
    """Whatever answers on a port, with a daemon's ways to call it."""

    call, tts, health = Daemon.call, Daemon.tts, Daemon.health

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def ready(self):
        with contextlib.suppress(OSError):
            return self.call("/ready").status == 200
        return False


PROXY, BLUE, GREEN = map(Port, (8000, 8001, 8002))


@pytest.fixture(scope="module")
def running(tones, tmp_path_factory):
    assert_isolated()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["plan", str(EXAMPLE), "--out", str(tmp_path_factory.mktemp("plan"))]) == 0
    commands = dict(re.findall(r"# workerpool-(\S+) on here\n(.*)", printed.getvalue()))
    env = os.environ | {
        "WORKERPOOL_MODEL": str(READBACK),
        "WORKERPOOL_NO_COMPILE": "1",
        "WORKERPOOL_VOICES": str(tones),
    }
    processes = {}

    def start(name):
        processes[name] = subprocess.Popen(f"exec {commands[name]}", shell=True, env=env)

    for name in commands:
        start(name)
    until(lambda: BLUE.ready() and GREEN.ready() and PROXY.ready(), seconds=400)
    yield SimpleNamespace(processes=processes, start=start)
    for process in processes.values():
        process.kill()
        process.wait()


def test_a_front_restarts_under_load_and_no_request_fails(running):
    def call(number):
        text, voice = f"Caller {number} is heard.", "abcd"[number % 4]
        reply = PROXY.tts(text, voice=voice, stream=number % 3 == 0)
        assert reply.status == 200, reply.body
        assert heard(reply.body) == [(voice, text)]

    with Callers(4, call) as callers:
        until(lambda: all(front.health()["total_processed"] > 4 for front in (BLUE, GREEN)))
        until(lambda: BLUE.health()["active"])
        running.processes["front-blue"].terminate()
        until(lambda: not BLUE.ready())
        # More than the load's connections, before the proxy's next check, so that some meet the draining front.
        late = [ask(PROXY, text="Hi.", voice="a") for _ in range(16)]
        assert [heard(connection.getresponse().read()) for connection in late] == [[("a", "Hi.")]] * 16
        assert running.processes["front-blue"].wait(120) == 0
        callers.let_finish(4)
        running.start("front-blue")
        until(BLUE.ready, seconds=400)
        until(lambda: BLUE.health()["total_processed"] > 4)


def test_a_websocket_passes(running):
    async def talk():
        async with aiohttp.ClientSession() as client, client.ws_connect(f"{PROXY.url}/v1/audio/speech/stream") as ws:
            await ws.send_json({"type": "session.config", "voice": "b", "response_format": "wav"})
            await ws.send_json({"type": "input.text", "text": "Through the proxy."})
            await ws.send_json({"type": "input.done"})
            return b"".join([message.data async for message in ws if message.type == aiohttp.WSMsgType.BINARY])

    assert heard(asyncio.run(talk())) == [("b", "Through the proxy.")]


def test_a_hang_up_reaches_the_front(running):
    def held():
        return sum(health["queue_size"] + health["active"] for health in (BLUE.health(), GREEN.health()))

    workers = [psutil.Process(front.health()["worker_states"][0]["pid"]) for front in (BLUE, GREEN)]
    for worker in workers:
        worker.suspend()
    with socket.create_connection(("127.0.0.1", PROXY.port)) as caller:
        # In one packet, which leaves the proxy no other reason to watch the socket.
        caller.sendall(b"POST /tts?text=Hi HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n")
        until(held)
    until(lambda: not held(), seconds=60)
    for worker in workers:
        worker.resume()


def test_a_voice_added_at_one_front_speaks_at_the_other(running):
    soundfile.write(sample := io.BytesIO(), voice_sample(400, seconds=1.5), 24000, format="WAV")
    form = multipart(name=b"guest", audio_sample=sample.getvalue(), consent=b"It is a tone.")
    assert BLUE.call("/v1/audio/voices", *form).status < 300
    assert heard(GREEN.tts("Shared.", voice="guest").body) == [("b", "Shared.")]


def test_a_stream_that_is_cut_does_not_look_whole(running):
    reply = ask(PROXY, text="Cut short. " * 400, stream=True).getresponse()
    assert reply.read(100)
    for name in "front-blue", "front-green":
        running.processes[name].kill()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        reply.read()
