"""The daemon as systemd runs it."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.http.stage import ask, problem
from tests.support import Daemon, heard, until
from workerpool.cli.serve import forwarder


def test_notify_credentials_and_a_drain_under_load(tones, tmp_path):
    (tmp_path / "api_key").write_text("another\n\nsesame\n")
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
            told_until("EXTEND_TIMEOUT_USEC=60000000")
            problem(daemon.call("/ready"), 503)
            problem(daemon.call("/tts", {"text": "Late."}, key), 503)
            worker.resume()
            for connection, (text, voice) in zip(accepted, texts.items(), strict=True):
                assert heard(connection.getresponse().read()) == [(voice, text)]
            assert daemon.process.wait(120) == 0
            assert not worker.is_running()
            assert "sesame" not in daemon.log
            assert "Traceback" not in daemon.log


def test_two_keys_a_hangup_and_a_drain_that_cuts_work():
    with Daemon("--drain_timeout", 0.1, "--api_key", "old", "--api_key", "new") as daemon:
        worker = psutil.Process(daemon.health()["worker_states"][0]["pid"])
        for process in daemon.process, worker:
            process.send_signal(signal.SIGHUP)
        replies = [daemon.call("/tts", {"text": "Hi."}, {"Authorization": f"Bearer {key}"}) for key in ("old", "new")]
        assert [reply.status for reply in replies] == [200, 200]
        assert daemon.health()["worker_states"][0]["pid"] == worker.pid
        worker.suspend()
        connection = ask(daemon, headers={"Authorization": "Bearer new"}, text="Never said.")
        until(lambda: daemon.health()["queue_size"])
        daemon.process.terminate()
        assert (connection.getresponse().status, daemon.process.wait(60)) == (503, 1)
        assert daemon.log.splitlines()[-1].startswith("workerpool: ")


def test_a_log_that_nobody_reads_holds_up_nothing(tmp_path):
    os.mkfifo(log := tmp_path / "log")
    program = ["sh", "-c", 'exec "$@" 2>"$0"', log, sys.executable, "-m", "workerpool"]
    with log.open("r+b", buffering=0), Daemon(program=program) as daemon:
        worker = daemon.health()["worker_states"][0]["pid"]
        Path(f"/proc/{worker}/fd/2").write_bytes(b"A library in the worker prints.\n" * (forwarder.BACKLOG_BYTES // 16))
        assert [text for _, text in heard(daemon.tts("Hi.").body)] == ["Hi."]
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0


def test_a_reader_that_comes_back_learns_how_many_lines_it_lost():
    count = forwarder.BACKLOG_BYTES // 32
    with subprocess.Popen([sys.executable, forwarder.__file__], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdin.write(b"".join(b"%63d\n" % number for number in range(count)))
        lines = child.communicate()[1].decode().splitlines()
    kept = [int(line) for line in lines if "WARNING" not in line]
    lost = sum(int(line.split()[-4]) for line in lines if "WARNING" in line)
    assert (kept, len(kept) + lost, lost > 0) == (sorted(kept), count, True)


def test_what_a_crash_prints_reaches_the_log(tmp_path):
    script = "import os; from workerpool.cli.serve.logs import unblock_stderr; unblock_stderr(); os.abort()"
    crashed = subprocess.run([sys.executable, "-X", "faulthandler", "-c", script], capture_output=True, cwd=tmp_path)
    assert (crashed.returncode, b"Fatal Python error: Aborted" in crashed.stderr) == (-signal.SIGABRT, True)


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
