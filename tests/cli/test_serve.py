"""The daemon as systemd runs it."""

import os
import signal
import socket

import psutil
import pytest

from tests.http.stage import ask, problem
from tests.support import Daemon, heard, until


def test_notify_credentials_and_a_drain_under_load(tones, tmp_path):
    (tmp_path / "api_key").write_text("sesame\n")
    key = {"Authorization": "Bearer sesame"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(tmp_path / "notify"))
        systemd.settimeout(300)
        # A ping every 5 s takes most of a minute to fill the socket's queue of ten.
        env = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "15000000", "CREDENTIALS_DIRECTORY": str(tmp_path)}

        def told_until(wanted):
            told = []
            while wanted not in told:
                told += systemd.recv(4096).decode().splitlines()
            return told

        with Daemon("--voices", tones, "--batch_per_worker", 2, wait=False, env=env) as daemon:
            loading = told_until("READY=1")
            assert daemon.call("/ready").status == 200
            assert "WATCHDOG=1" in loading
            assert any(line.startswith("STATUS=Worker 0: ") for line in loading)
            problem(daemon.tts("Hi."), 401)
            worker = psutil.Process(daemon.health()["worker_states"][0]["pid"])
            assert worker.environ().keys().isdisjoint(env)

            worker.suspend()  # So that all of the work is still there when the signal comes.
            texts = {f"Number {n} is accepted.": voice for n, voice in enumerate("abcdab")}
            accepted = [
                ask(daemon, headers=key, text=text, voice=voice, stream=voice < "c") for text, voice in texts.items()
            ]
            until(lambda: daemon.health()["queue_size"] == len(texts))
            told_until("WATCHDOG=1")
            daemon.process.terminate()
            told_until("STOPPING=1")
            problem(daemon.call("/ready"), 503)
            problem(daemon.call("/tts", {"text": "Late."}, key), 503)
            worker.resume()
            for connection, (text, voice) in zip(accepted, texts.items(), strict=True):
                assert heard(connection.getresponse().read()) == [(voice, text)]
            assert daemon.process.wait(120) == 0
            assert not worker.is_running()
            assert "sesame" not in daemon.log
            assert "Traceback" not in daemon.log


def test_a_second_signal_stops_at_once():
    with Daemon("--drain_timeout", 1000, env={"WORKERPOOL_API_KEY": "sesame"}) as daemon:
        worker = psutil.Process(daemon.health()["worker_states"][0]["pid"])
        assert "sesame" not in worker.environ().values()
        worker.suspend()
        connection = ask(daemon, headers={"Authorization": "Bearer sesame"}, text="Never said.")
        until(lambda: daemon.health()["queue_size"])
        os.kill(daemon.process.pid, signal.SIGINT)
        until(lambda: daemon.health()["status"] == "draining")
        os.kill(daemon.process.pid, signal.SIGINT)
        assert daemon.process.wait(60) == -signal.SIGINT
        assert not worker.is_running()
        with pytest.raises(ConnectionError):
            connection.getresponse()


def test_the_port_opens_while_the_model_loads_and_a_signal_then_exits_cleanly(tmp_path):
    os.mkfifo(tmp_path / "config.json")  # Nothing writes to it, so the load never ends.
    with Daemon(model=tmp_path, wait=False) as daemon:
        until(lambda: "Listening" in daemon.log)
        assert daemon.health()["status"] == "loading"
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
