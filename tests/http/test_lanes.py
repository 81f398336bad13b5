"""Blocking work holds up only its own kind."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

from tests.http.stage import Stage, ask, multipart, problem
from tests.support import until
from workerpool.pool import Request
from workerpool.session.service import LONG_TEXT

UPLOAD = multipart(name=b"new", audio_sample=b"Not audio.", consent=b"Mine.")


@contextlib.contextmanager
def held_up(monkeypatch, owner, name):
    """Calls to the method wait for the end of the block."""
    method, go = getattr(owner, name), threading.Event()
    monkeypatch.setattr(owner, name, lambda *args: go.wait() and method(*args))
    try:
        yield
    finally:
        go.set()


def test_too_many_waiting_uploads_get_429(monkeypatch, tmp_path):
    with Stage(voices=str(tmp_path)) as stage, ThreadPoolExecutor(19) as callers:
        monkeypatch.setattr(stage.pool.library, "add", lambda *_: None)
        with held_up(monkeypatch, stage.pool.library, "add"):
            calls = [callers.submit(stage.call, "/v1/audio/voices", *UPLOAD) for _ in range(19)]
            assert "uploads" in problem(next(as_completed(calls, 60)).result(), 429)["message"]
        assert sorted(call.result().status for call in calls) == [200] * 18 + [429]


def test_voices_do_not_change_during_a_drain(tmp_path):
    with Stage(voices=str(tmp_path)) as stage, contextlib.closing(ask(stage, text="Hi.")):
        stage.job()
        stage.leave.set()
        until(lambda: stage.call("/ready").status == 503)
        problem(stage.call("/v1/audio/voices", *UPLOAD), 503)
        problem(stage.call("/v1/audio/voices/new", method="DELETE"), 503)


def test_encoding_holds_up_no_new_request(monkeypatch):
    with Stage(prompted=False) as stage, contextlib.ExitStack() as callers:
        with held_up(monkeypatch, Request, "save"):
            waiting = [ask(stage, text="Hi.", format="mp3") for _ in range(8)]
            for connection in waiting:
                callers.callback(connection.close)
            until(lambda: stage.health()["total_processed"] == 8)
            assert stage.tts("Hi.", stream=True).status == 200
        assert [connection.getresponse().status for connection in waiting] == [200] * 8


def test_audio_that_is_made_is_never_refused(monkeypatch):
    long = "word " * (LONG_TEXT // 4)
    with Stage(max_queue=16) as stage, ThreadPoolExecutor(18) as callers:
        with contextlib.closing(ask(stage, text=long, response="json")) as connection:
            job = stage.job()
            with held_up(monkeypatch, stage.pool, "prepare"):
                calls = [callers.submit(stage.tts, long, voice="nobody") for _ in range(18)]
                problem(next(as_completed(calls, 60)).result(), 429)
                stage.begin(job)
                stage.end(job)
                assert connection.getresponse().status == 200
        assert {call.result().status for call in calls} == {400, 429}
