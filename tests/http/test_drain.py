"""Leaving `serving`: what is waited for, and what is reported as cut."""

import socket
import threading
import time

import pytest

from tests.http.stage import FRAME, Stage, ask, problem, reply_to
from tests.support import until
from workerpool.http import drain
from workerpool.messages import Audio
from workerpool.pool import Request


@pytest.fixture
def polls(monkeypatch):
    """The drain's clock: each poll counts as 10 s, and happens only when the test allows it."""

    class Polls:
        allowed, asked = 0, 0

        def allow(self, count):
            self.allowed += count
            until(lambda: self.asked > self.allowed)

    polls, sleep = Polls(), drain.sleep

    async def poll(_):
        polls.asked += 1
        await sleep(0)  # As a real sleep does, it lets the handlers run.
        while polls.asked > polls.allowed:
            await sleep(0.001)

    monkeypatch.setattr(drain, "POLL_SECONDS", 10)
    monkeypatch.setattr(drain, "sleep", poll)
    monkeypatch.setattr(drain, "monotonic", lambda: time.monotonic() + 10 * polls.asked)
    return polls


@pytest.mark.parametrize("finishes", [True, False])
def test_by_default_it_waits_for_as_long_as_there_is_progress(polls, finishes):
    with Stage(worker_timeout=120) as stage:
        try:
            connection = ask(stage, text="Hi.", format="pcm")
            stage.begin(job := stage.job())
            until(lambda: stage.health()["active"])
            stage.drain()
            for _ in range(10):  # 2,000 s in all.
                polls.allow(20)
                before = stage.pool.progress_at
                stage.say(Audio(job.id, FRAME))
                until(lambda before=before: stage.pool.progress_at > before)
            if finishes:
                stage.end(job)
                assert reply_to(connection).body == 11 * FRAME
        finally:
            polls.allowed = 10**6
        if finishes:
            assert stage.drained() is None
        else:
            assert "cut 1 of the accepted requests: nothing made progress for 240 s" in stage.drained().message
            problem(reply_to(connection), 503)


def test_encoding_a_long_reply_is_progress(polls, monkeypatch):
    save, saving, go = Request.save, threading.Event(), threading.Event()
    monkeypatch.setattr(Request, "save", lambda *args: saving.set() or (go.wait() and save(*args)))
    with Stage(prompted=False, worker_timeout=120) as stage:
        try:
            connection = ask(stage, text="Hi.", format="mp3")
            assert saving.wait(60)
            stage.drain()
            polls.allow(100)
            go.set()
            assert reply_to(connection).status == 200
        finally:
            go.set()
            polls.allowed = 10**6
        assert stage.drained() is None


def test_a_slow_reader_of_a_finished_reply_is_progress(polls, monkeypatch):
    with Stage(worker_timeout=120) as stage:
        try:
            connection = ask(stage, text="Hi.", format="pcm")
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
            stage.begin(job := stage.job(), frames=1200)
            stage.end(job)
            response = connection.getresponse()
            stage.drain()
            problem(stage.tts("Late."), 503)
            for _ in range(4):  # Each part is more than the kernel buffers.
                polls.allow(20)
                assert response.read(300 * len(FRAME)) == 300 * FRAME
            monkeypatch.setattr(drain, "POLL_SECONDS", 0)  # The clock stops, however long the handler takes to return.
        finally:
            polls.allowed = 10**9
        assert stage.drained() is None


def test_work_that_outlasts_a_stated_limit_is_cut():
    with Stage(drain_timeout=0.1) as stage:
        connection = ask(stage, text="Hi.")
        stage.job()
        stage.drain()
        problem(reply_to(connection), 503)
        assert "cut 1 of the accepted requests: --drain_timeout" in stage.drained().message


def test_work_that_the_pool_loses_meanwhile_is_cut():
    with Stage() as stage:
        connection = ask(stage, text="Hi.", n=2, response="json")
        stage.job()
        stage.drain()
        stage.pool.stop()
        problem(reply_to(connection), 503)
        assert "cut 1 of the accepted requests" in stage.drained().message


def test_a_proxy_that_asks_is_told_which_refusals_it_may_resend():
    asks = {"X-Resend-Status": "425"}
    with Stage() as stage:
        accepted = ask(stage, headers=asks, text="Hi.")
        stage.job()
        stage.drain()
        assert stage.call("/tts", {"text": "Late."}, asks).status == 425
        stage.pool.stop()
        problem(reply_to(accepted), 503)
