"""Hang-ups, stalls, failures and overload, each at a moment that the test picks."""

import http.client
import json
import socket

import pytest

from tests.http.stage import FRAME, Stage, ask, problem, reply_to
from tests.support import until
from workerpool.messages import Audio, Failed, Pause
from workerpool.pool import Request


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"n": 2, "response": "json"}], ids=str)
@pytest.mark.parametrize("begun", [False, True])
def test_a_hang_up_cancels(options, begun):
    with Stage() as stage:
        connection = ask(stage, text="Hi.", **options)
        jobs = [stage.job() for _ in range(options.get("n", 1))]
        if begun:
            stage.begin(jobs[0])
            until(lambda: stage.health()["active"])
        connection.close()
        for job in jobs:
            stage.await_cancel(job)


@pytest.mark.parametrize("format", ["wav", "mp3"])
def test_a_hang_up_stops_the_encoding_of_a_whole_reply(format, monkeypatch, caplog):
    save, files, outcomes = Request.save, [], []

    def once_the_caller_is_gone(request, file):
        files.append(file)
        until(lambda: file.closed)
        try:
            outcomes.append(save(request, file))
        except ValueError as error:
            outcomes.append(error)

    monkeypatch.setattr(Request, "save", once_the_caller_is_gone)
    with Stage(prompted=False) as stage:
        connection = ask(stage, text="Hi.", format=format)
        until(lambda: files)
        connection.close()
        assert "closed file" in str(until(lambda: outcomes)[0])
    assert "Traceback" not in caplog.text


def test_a_full_queue_refuses_and_a_hang_up_leaves_it():
    with Stage(batch_per_worker=1, max_queue=1) as stage:
        running = ask(stage, text="One.")
        job = stage.job()
        queued = ask(stage, text="Two.")
        until(lambda: stage.health()["queue_size"] == 2)
        assert problem(stage.tts("Three."), 429)["code"] == "queue_full"
        queued.close()
        until(lambda: stage.health()["queue_size"] == 1)
        stage.begin(job)
        stage.end(job)
        assert reply_to(running).status == 200
        metrics = stage.call("/metrics").body.decode()
        for outcome in "queue_full", "cancelled", "done":
            assert f'workerpool_requests_total{{outcome="{outcome}"}} 1.0' in metrics


def test_while_loading():
    with Stage(warm=False) as stage:
        assert stage.health()["status"] == "loading"
        problem(stage.call("/ready"), 503)
        problem(stage.tts("Hi."), 503)
        problem(stage.tts("Hi.", voice="nobody"), 503)  # The model decides which voices there are.
        problem(stage.tts("..."), 400)


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"stream_format": "sse"}], ids=str)
def test_a_failure_before_any_audio_is_a_plain_error(options):
    with Stage() as stage:
        connection = ask(stage, "/v1/audio/speech" if "stream_format" in options else "/tts", text="Hi.", **options)
        stage.say(Failed(stage.job().id, "It broke."))
        assert problem(reply_to(connection), 500)["message"] == "It broke."


@pytest.mark.parametrize("ending", ["failed", "length", "early"])
@pytest.mark.parametrize("sse", [False, True])
def test_a_stream_that_is_cut_short_is_aborted(ending, sse):
    with Stage() as stage:
        form = "sse" if sse else "audio"
        connection = ask(stage, "/v1/audio/speech", input="Hi there.", response_format="pcm", stream_format=form)
        stage.begin(job := stage.job())
        response = connection.getresponse()
        stage.say(Failed(job.id, "It broke.")) if ending == "failed" else stage.end(job, ending)
        with pytest.raises(http.client.IncompleteRead) as raised:
            response.read()
    if sse:
        last = json.loads(raised.value.partial.rpartition(b"data: ")[2])
        assert (last["type"], last["error"]["code"]) == (
            "error",
            "engine_error" if ending == "failed" else "cut_speech",
        )
    else:
        assert raised.value.partial == FRAME


def test_without_chunks_an_abort_is_a_reset():
    with Stage() as stage, socket.create_connection(("127.0.0.1", stage.port)) as client:
        client.sendall(b"POST /tts?text=Hi&stream=true HTTP/1.0\r\n\r\n")
        stage.begin(job := stage.job())
        assert client.recv(12) == b"HTTP/1.0 200"
        stage.say(Failed(job.id, "It broke."))
        with pytest.raises(ConnectionResetError):
            client.makefile("rb").read()


def test_a_whole_reply_that_keeps_running_away_is_an_error():
    with Stage() as stage:
        connection = ask(stage, text="Hi there.")
        for _ in range(3):
            stage.begin(job := stage.job())
            stage.end(job, "length")
        assert problem(reply_to(connection), 500)["code"] == "cut_speech"


def test_the_spool_refuses_what_cannot_fit_and_is_freed_by_every_ending():
    text = "Hi. [pause 30s] Ho."  # A file of 1.4 MiB.
    with Stage(spool_quota="2MiB", batch_per_worker=4) as stage:
        problem(stage.tts(text, n=8, response="json"), 413)
        for hangs_up in True, False, False:
            connection = ask(stage, text=text)
            jobs = [stage.job(), stage.job()]
            problem(stage.tts(text), 429)
            if hangs_up:
                connection.close()
                stage.await_cancel(jobs[0])
                continue
            for job in jobs:
                stage.begin(job)
                stage.end(job)
            assert reply_to(connection).status == 200
            stage.health()  # By its answer, the other handler has returned.


def test_a_stalled_reader_pauses_its_request_and_loses_nothing():
    with Stage() as stage:
        connection = ask(stage, text="Hi.", stream=True, format="pcm")
        stage.begin(job := stage.job(), frames=1500)
        until(lambda: Pause(job.id, paused=True) in stage.commands)
        response = connection.getresponse()
        assert response.read(1500 * len(FRAME)) == 1500 * FRAME
        assert Pause(job.id, paused=False) in stage.commands
        stage.say(Audio(job.id, FRAME))
        stage.end(job)
        assert response.read() == FRAME


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_reader_is_dropped_and_holds_up_no_drain(stream):
    with Stage(reader_timeout=0.3, drain_timeout=1000) as stage:
        connection = ask(stage, text="Hi.", stream=stream)
        stage.begin(job := stage.job())
        response = connection.getresponse() if stream else None  # Dropped before its headers, it gets a plain error.
        stage.say(Audio(job.id, 1500 * FRAME))
        stage.await_cancel(job) if stream else stage.end(job)
        stage.leave.set()
        until(lambda: not stage.thread.is_alive())
        with pytest.raises((ConnectionResetError, http.client.IncompleteRead)):
            (response or connection.getresponse()).read()


def test_connections_are_limited_and_idle_ones_closed(monkeypatch):
    monkeypatch.setattr("workerpool.http.connection.SURPLUS_SECONDS", 60)
    with Stage(prompted=False, max_connections=1) as stage, socket.create_connection(("127.0.0.1", stage.port)):
        assert "connections" in problem(stage.tts("Hi."), 503)["message"]
        assert stage.call("/health").status == 200
    with Stage() as stage, socket.create_connection(("127.0.0.1", stage.port), timeout=60) as slow:
        stage.health()  # Connections are accepted in order, so `slow` has the long idle limit by now.
        stage.set_client_timeout(0.2)
        slow.sendall(b"POST /tts HTTP/1.0\r\nContent-Length: 9\r\n\r\n{")
        assert slow.recv(12) == b"HTTP/1.0 400"
        with socket.create_connection(("127.0.0.1", stage.port), timeout=60) as idle:
            assert idle.recv(12) == b""


def test_the_traceparent_reaches_the_pool():
    parent, seen = f"00-{'a' * 32}-{'b' * 16}-01", []
    with Stage(prompted=False) as stage:
        stage.pool.observers.append(lambda request: seen.append(request.traceparent))
        stage.call("/tts", {"text": "Hi."}, {"traceparent": parent})
    assert seen == [parent]
