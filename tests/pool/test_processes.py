"""Real worker processes that die, freeze and fall behind. Suspending one holds its work still for the test."""

import contextlib
import functools
import http.client
import io
import logging
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.http.stage import ask, problem
from tests.support import READBACK, Daemon, heard, until
from workerpool import EngineError, SetupError, Unavailable
from workerpool.options import Options
from workerpool.pool import Pool, State
from workerpool.pool.process import WORKER_COMMAND, ProcessLink
from workerpool.settings import Settings

LONG = "It goes on and on. " * 100


def worker_of(daemon):
    return psutil.Process(until(lambda: daemon.health()["worker_states"][0]["pid"]))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def send(daemon, count, stream=False):
    """Requests that the daemon has accepted, in this order, each with what it should say."""
    sent = []
    for number, voice in zip(range(count), "abcd" * count, strict=False):
        before = accepted(daemon)
        sent.append((ask(daemon, text=f"Take {number}.", voice=voice, stream=stream), [(voice, f"Take {number}.")]))
        until(lambda before=before: accepted(daemon) > before)
    return sent


def started(daemon):
    """With those that have finished, so that no poll can miss one."""
    health = daemon.health()
    return health["active"] + health["total_processed"]


def accepted(daemon):
    health = daemon.health()
    return health["queue_size"] + health["active"] + health["total_processed"]


def assert_exact(sent):
    for connection, wanted in sent:
        reply = connection.getresponse()
        assert (reply.status, heard(reply.read())) == (200, wanted)


@pytest.fixture(scope="module")
def small(tones):
    with Daemon("--voices", tones, "--batch_per_worker", 2, "--max_queue", 3) as running:
        yield running


@contextlib.contextmanager
def pool_of(tones, command=WORKER_COMMAND, **flags):
    settings = Settings.checked(**{"model": READBACK, "voices": tones} | flags)
    pool = Pool(settings, functools.partial(ProcessLink, command=command))
    pool.start()
    try:
        pool.wait_ready()
        yield pool
    finally:
        pool.stop()


def script(name):
    return [sys.executable, str(Path(__file__).with_name(name))]


def submit(pool, text, **options):
    return pool.submit(pool.prepare(Options.checked({"text": text, "voice": "a", **options})))[0]


def said(request):
    assert request.ended.wait(300)
    assert request.error is None
    request.save(file := io.BytesIO())
    return heard(file.getvalue())


def test_overload_is_refused_at_once_and_the_rest_is_exact(small):
    (worker := worker_of(small)).suspend()
    try:
        sent = send(small, 2 + 3)
        assert problem(small.tts("One too many."), 429)["code"] == "queue_full"
        sent += send(small, 2, stream=True)  # Streams have slots of their own.
        problem(small.tts("One too many.", stream=True), 429)
    finally:
        worker.resume()
    assert_exact(sent)


def test_a_killed_workers_requests_run_again_and_its_streams_are_aborted(small):
    worker, before = worker_of(small), started(small)
    stream = ask(small, text=LONG, stream=True).getresponse()
    text = "This one is cut short, and starts again. " * 8 + "Done."
    begun = ask(small, text=text, voice="d")
    until(lambda: started(small) == before + 2)
    worker.suspend()
    sent = [(begun, [("d", text)]), *send(small, 2), *send(small, 1, stream=True)]
    worker.kill()
    with pytest.raises(http.client.IncompleteRead):
        stream.read()
    assert_exact(sent)
    assert small.health()["worker_states"][0]["restarts"] == 1
    assert b'workerpool_restarts_total{worker="0"} 1.0' in small.call("/metrics").body


def test_a_drain_under_load_outlasts_a_workers_death(tones):
    with Daemon("--voices", tones, "--batch_per_worker", 2, "--drain_timeout", 500) as daemon:
        (worker := worker_of(daemon)).suspend()
        sent = send(daemon, 4) + send(daemon, 3, stream=True)
        daemon.process.terminate()
        until(lambda: daemon.call("/ready").status == 503)
        problem(daemon.tts("Late."), 503)
        worker.kill()
        assert_exact(sent)
        assert daemon.process.wait(120) == 0


def test_a_worker_is_replaced_if_it_freezes_but_not_if_the_front_does_and_none_outlives_the_front(tones):
    with Daemon("--voices", tones, "--worker_timeout", 4) as daemon:
        frozen, front = worker_of(daemon), psutil.Process(daemon.process.pid)
        front.suspend()
        frozen.suspend()  # So that no heartbeat can win the race with the front's first look at the clock.
        time.sleep(4.5)
        front.resume()
        daemon.health()
        time.sleep(0.3)
        frozen.resume()
        assert_exact(send(daemon, 1))
        assert worker_of(daemon) == frozen

        frozen.suspend()
        assert_exact(send(daemon, 3))
        assert is_gone(frozen)
        assert "no progress for 4 s" in daemon.log
        (last := worker_of(daemon)).suspend()  # So it cannot even notice that its pipe has closed.
        daemon.process.kill()
        until(lambda: is_gone(last), seconds=30)


def test_an_idle_worker_is_unloaded_and_the_next_request_brings_it_back(tones):
    with pool_of(tones, idle_unload=1, max_queue=0) as pool:
        until(lambda: not psutil.pid_exists(pool._workers[0].info.pid))
        assert (pool.status, pool.health().worker_states[0].state) == ("ok", "stopped")
        assert said(submit(pool, "Awake.")) == [("a", "Awake.")]
        assert pool.health().worker_states[0].restarts == 0


def test_a_request_that_kills_its_workers_fails_alone(tones):
    with pool_of(tones, script("fragile_worker.py")) as pool:
        before, poison, after = (submit(pool, text) for text in ("Before it.", "Boom.", "After it."))
        assert (said(before), said(after)) == ([("a", "Before it.")], [("a", "After it.")])
        assert poison.ended.wait(300)
        assert isinstance(poison.error, EngineError)
        assert "Two workers died" in poison.error.message
        assert pool.health().worker_states[0].restarts <= 3  # The third shows which of them it was.


@pytest.mark.parametrize(
    ("command", "cause"),
    [([sys.executable, "-c", "raise SystemExit(3)"], "exited with 3"), (["/no/such/python"], "No such file")],
)
def test_workers_that_cannot_start_give_their_cause(tones, command, cause):
    with pytest.raises(SetupError, match=cause), pool_of(tones, command):
        pass


def test_a_stream_that_nobody_reads_holds_up_nobody_and_a_waiting_request_has_a_deadline(tones, caplog):
    caplog.set_level(logging.INFO, "workerpool")
    with pool_of(tones, script("paced_worker.py"), batch_per_worker=1, queue_timeout=4) as pool:
        unread = submit(pool, "Start." + "[pause 30s]" * 100 + "End.", stream=True, format="pcm")
        until(lambda: unread.paused_since)
        assert said(submit(pool, "Past it.")) == [("a", "Past it.")]
        assert unread.state is State.RUNNING
        assert 3000 < (held := unread.unread_seconds) < 3000 + len(" Start. End.") / 7.5

        hog, late = submit(pool, LONG), submit(pool, "Too late.")
        until(lambda: hog.state is State.RUNNING)
        (worker := psutil.Process(pool.health().worker_states[0].pid)).suspend()
        assert late.ended.wait(60)
        worker.resume()
        assert isinstance(late.error, Unavailable)
        assert "within 4 s" in late.error.message
        hog.cancel()

        assert unread.unread_seconds == held
        assert sum(map(len, unread)) == 2 * (100 * 30 * 24000 + len(" Start. End.") * 3200)
        assert "Too late" not in caplog.text
