"""How replies begin and end, on a worker that takes pieces and says only what the test tells it to."""

import asyncio
import contextlib
import time

import aiohttp
import pytest
from msgspec.structs import replace

from tests.audio.mirror import mirror  # noqa: F401 (a fixture)
from tests.audio.models import REALTIME
from tests.http.socket_client import CANCEL, COMMIT, DONE, Client, config, converse, events, kinds, text
from tests.http.stage import Stage, ask, problem
from tests.pool.puppets import ONE_SPEAKER
from tests.support import until
from workerpool.messages import Append, Failed, Job
from workerpool.session.reply import Reply
from workerpool.session.session import MAX_REPLIES

INCREMENTAL = config(incremental=True)
REPLY = ["audio.start", "audio", "audio.done", "input.committed"]
in_both_modes = pytest.mark.parametrize("options", [config(), INCREMENTAL], ids=["sentences", "incremental"])


@pytest.fixture
def stage():
    with Stage(capabilities=ONE_SPEAKER) as running:
        yield running


def text_of(stage, job):
    """What the worker has been sent of it, and whether that is all."""
    appends = [command for command in stage.commands if isinstance(command, Append) and command.id == job.id]
    return job.turns[0].text + "".join(append.text for append in appends), [job, *appends][-1].final


def finish(stage, job):
    until(lambda: text_of(stage, job)[1])
    stage.end(job)


def catch_up(client):
    """The answer shows that the server has read every message before it."""
    client.send("nonsense")
    return client.until("error")


def test_words_reach_one_job_as_they_settle(stage):
    with Client(stage) as client:
        client.send(INCREMENTAL, text("We o"))
        job = stage.job()
        for piece, settled in ("pen *at ", "We open"), ("nine* to", "We open at nine"):
            client.send(text(piece))
            until(lambda settled=settled: text_of(stage, job) == (settled, False))
        client.send(COMMIT)
        until(lambda: text_of(stage, job) == ("We open at nine to", True))
    assert [command for command in stage.commands if isinstance(command, Job)] == [job]


@in_both_modes
def test_text_after_a_commit_is_the_next_reply_and_a_cancel_drops_all(stage, options):
    with Client(stage) as client:
        client.send(options, text("One"), COMMIT, text("Two"), COMMIT, text("Three"), COMMIT, text("Fo"))
        stage.begin(one := stage.job())
        finish(stage, one)
        assert kinds(client.until("input.committed")) == REPLY
        stage.begin(two := stage.job())
        client.until("audio")
        client.send(CANCEL, text("Again"), DONE)
        stage.await_cancel(two)
        stage.begin(again := stage.job())
        finish(stage, again)
        assert kinds(client) == ["audio.cancelled", "audio.start", "audio", "audio.done", "session.done"]
    assert [job.turns[0].text for job in (one, two, again)] == ["One", "Two", "Again"]


def test_a_cancel_or_a_hang_up_frees_an_open_replys_slot(stage):
    with Client(stage) as client:
        client.send(INCREMENTAL, text("One tw"))
        first = stage.job()
        client.send(CANCEL, text("Three fo"))
        stage.await_cancel(first)
        second = stage.job()
    stage.await_cancel(second)
    assert second.turns[0].text == "Three"


@pytest.mark.parametrize("fault", ["worker", "pause", "guard"])
def test_a_reply_that_ends_early_takes_its_text_with_it(stage, fault):
    with Client(stage) as client:
        client.send(INCREMENTAL, text("One "))
        stage.begin(job := stage.job())
        client.until("audio")
        if fault == "pause":
            client.send(text("[pause 99s] "))
            stage.await_cancel(job)
        elif fault == "worker":
            stage.say(Failed(job.id, "It broke."))
        else:
            stage.end(job, "length")
        *errors, done = client.until("audio.done")
        client.send(text("and more. "), COMMIT, text("Two"), DONE)
        stage.begin(second := stage.job())
        finish(stage, second)
        rest = list(client)
    codes = {"worker": ["engine_error"], "pause": ["invalid_request"], "guard": ["cut_speech"]}
    assert [error["error"]["code"] for error in errors] == codes[fault]
    assert (done["finish_reason"], rest[-1]["finish_reason"], second.turns[0].text) == ("error", "error", "Two")
    assert kinds(rest) == ["input.committed", "audio.start", "audio", "audio.done", "session.done"]


def test_replies_with_a_bad_start_or_nothing_to_say(stage):
    items = converse(stage, INCREMENTAL, text("[pause 99s] Hi"), COMMIT, text("... [pause 1s]"), COMMIT, DONE, COMMIT)
    items = [item for item in items if "after input.done" not in item.get("message", "")]
    assert [item["type"] for item in items] == [
        *("audio.start", "error", "audio.done", "input.committed", "input.committed", "session.done")
    ]
    assert "0 to 30 s" in items[1]["message"]
    assert not any(isinstance(command, Job) for command in stage.commands)


@in_both_modes
def test_a_drain_finishes_a_begun_reply_and_closes_sockets_between_replies(options, monkeypatch):
    monkeypatch.setattr("workerpool.session.conversation.IDLE_SECONDS", 120)
    with Stage(prompted=False, capabilities=ONE_SPEAKER) as stage, Client(stage) as talking, Client(stage) as idle:
        idle.send(options, text("One."), COMMIT)
        idle.until("input.committed")
        talking.send(options, text("One. Tw"))
        talking.until("audio")
        stage.leave.set()
        assert [item["error"]["code"] for item in idle] == ["unavailable"]
        talking.send(text("o.\nSpeaker 2: Three."), COMMIT)
        *_, done, committed, error = talking
    assert (done["finish_reason"], committed["type"], error["error"]["code"]) == ("stop", REPLY[-1], "unavailable")


@in_both_modes
@pytest.mark.parametrize("rest", ["", "Two."])
def test_a_drain_speaks_what_an_idle_reply_holds_and_closes_it(options, rest, monkeypatch):
    monkeypatch.setattr("workerpool.session.conversation.IDLE_SECONDS", 0.05)
    with Stage(prompted=False, capabilities=ONE_SPEAKER) as stage, Client(stage) as client:
        client.send(options, text(f"One. {rest}"))
        client.until("audio")
        stage.drain()
        *_, done, error = client
        assert (done["finish_reason"], error["error"]["code"], client.socket.close_code) == (
            "stop",
            "unavailable",
            1001,
        )
        assert stage.drained() is None
    said = [text_of(stage, job)[0] for job in stage.commands if isinstance(job, Job)]
    assert " ".join(said) == f"One. {rest}".strip()


def test_a_drain_takes_no_new_reply_and_says_so(stage):
    with Client(stage) as client:
        client.send(config(), text("One."), COMMIT)
        job = stage.job()
        stage.drain()
        client.send(text("Two."), DONE)
        catch_up(client)
        stage.begin(job)
        stage.end(job)
        assert (kinds(client)[-3:], client.socket.close_code) == (["audio.done", "input.committed", "error"], 1001)


@in_both_modes
def test_with_the_queue_full_it_waits_for_room_and_loses_nothing(options):
    with Stage(capabilities=ONE_SPEAKER, batch_per_worker=1, max_queue=0) as stage, contextlib.ExitStack() as exits:
        for _ in range(2):
            exits.callback(ask(stage, text="Other.", stream=True).close)
        others = [stage.job(), stage.job()]
        problem(stage.tts("Refused.", stream=True), 429)
        client = exits.enter_context(Client(stage))
        client.send(options, text("One. Two. Three."), DONE)
        client.until("audio.start")
        assert kinds(catch_up(client)) == ["error"]
        stage.begin(others[0])
        stage.end(others[0])
        said = []
        while " ".join(said) != "One. Two. Three.":
            stage.begin(job := stage.job())
            finish(stage, job)
            said.append(text_of(stage, job)[0])
        items = list(client)
    assert (events(items, "error"), items[-1]["finish_reason"]) == ([], "stop")


def test_a_sentence_outwaits_the_queue_timeout_while_others_make_progress():
    with Stage(batch_per_worker=1, queue_timeout=100) as stage, contextlib.ExitStack() as exits:
        submit = stage.pool.submit
        for _ in range(2):
            exits.callback(ask(stage, text="Other.", stream=True).close)
        others = [stage.job(), stage.job()]
        for job in others:
            stage.begin(job)
        until(lambda: stage.health()["active"] == 2)
        stage.pool.submit = lambda prepared, id, arrived, *args, **more: submit(
            prepared, id, arrived - 200, *args, **more
        )
        client = exits.enter_context(Client(stage))
        client.send(config(), text("One."), DONE)
        until(lambda: stage.health()["queue_size"] == 1)
        problem(stage.tts("As old, but not begun.", stream=True), 503)
        stage.end(others[0])
        stage.begin(job := stage.job())
        stage.end(job)
        assert list(client)[-1]["finish_reason"] == "stop"


def test_silence_closes_an_open_reply_but_not_a_committed_one(stage):
    with Client(stage) as waiting, Client(stage) as silent:
        waiting.send(INCREMENTAL, text("One"), COMMIT)
        committed = stage.job()
        silent.send(INCREMENTAL, text("Two "))
        still_open = stage.job()
        stage.set_client_timeout(0.2)
        catch_up(waiting)
        catch_up(silent)
        assert "No message came" in list(silent)[-1]["message"]
        stage.await_cancel(still_open)
        stage.begin(committed)
        finish(stage, committed)
        *reply, error = waiting
    assert (kinds(reply)[-3:], "No message came" in error["message"]) == (REPLY[1:], True)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([text("a" * 2**19), COMMIT, text("a" * 2**19)], "1 MiB"),
        ([COMMIT] * (MAX_REPLIES + 1), "replies"),
    ],
)
def test_what_waits_is_bounded_across_replies(stage, messages, message):
    [error] = events(converse(stage, INCREMENTAL, text("One "), COMMIT, *messages), "error")
    assert message in error["message"]


def test_a_finished_reply_no_longer_counts_as_waiting():
    with Stage(prompted=False, capabilities=ONE_SPEAKER) as stage, Client(stage) as client:
        client.send(INCREMENTAL)
        for _ in range(2):
            client.send(text("One" + " " * 600_000), COMMIT)
            assert kinds(client.until("input.committed")) == REPLY


@pytest.mark.parametrize("incremental", [False, True])
def test_replies_that_wait_for_a_spare_voice_hold_up_no_other_request(mirror, tmp_path, incremental):  # noqa: F811
    mirror.slow.add("en-Carter_man")
    model = replace(REALTIME, takes_pieces=True)
    with Stage(prompted=False, capabilities=model, voices=tmp_path) as stage, contextlib.ExitStack() as exits:
        clients = [exits.enter_context(Client(stage)) for _ in range(10)]  # More than the front's shared threads.
        for client in clients:
            client.send(config(voice={"1": "nova"}, incremental=incremental), text("Speaker 2: Hi."), COMMIT)
            assert kinds(catch_up(client)) == ["error"]
        assert stage.tts("Hi.", voice="nova").status == 200
        mirror.go_on.set()
        assert [kinds(client.until("input.committed")) for client in clients] == [REPLY] * 10
        voices = [job.voices[0].name for job in stage.commands if isinstance(job, Job)]
    assert voices == ["en-Emma_woman", *["en-Carter_man"] * 10]


@pytest.mark.parametrize(
    ("written", "ends"),
    [
        *((written, True) for written in (" ", "Hi.", "Hi. ", "Is it?", "A line\n", "It is 1. ", "好。", '"Stop!"')),
        *((written, False) for written in ("Hi. It", "Hi. It is ", "It is 1.", "It is 1,", "Ask Dr. ", "These:\n")),
    ],
)
def test_whether_a_reply_stops_between_sentences(written, ends):
    reply = Reply(None)
    for character in written:
        reply.add(character)
    assert reply.between_sentences is ends


@in_both_modes
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_drain_waits_for_the_rest_of_a_sentence_or_reports_it_cut(options, goes_on, monkeypatch):
    monkeypatch.setattr("workerpool.session.conversation.IDLE_SECONDS", 0.02)
    ahead = []
    monkeypatch.setattr("workerpool.http.drain.monotonic", lambda: sum(ahead))
    with Stage(prompted=False, capabilities=ONE_SPEAKER, drain_timeout=1) as stage, Client(stage) as client:
        client.send(options, text("Hello. Your balance is 1"))
        client.until("audio")
        stage.drain()
        stage.set_client_timeout(0.02)
        catch_up(client)
        time.sleep(0.3)  # Past both idle limits.
        if goes_on:
            client.send(text(",250. "))
        else:
            ahead.append(2)
        error = list(client)[-1]
        assert (error["error"]["code"], client.socket.close_code) == ("unavailable", 1001)
        cut = stage.drained()
    said = " ".join(text_of(stage, job)[0] for job in stage.commands if isinstance(job, Job))
    if goes_on:
        assert (said, cut) == ("Hello. Your balance is 1,250.", None)
    else:
        assert "1" not in said
        assert "cut 1 of the accepted requests" in cut.message
        assert "was cut" in error["message"]


def test_a_failed_reply_does_not_hold_up_a_drain(stage, monkeypatch):
    monkeypatch.setattr("workerpool.session.conversation.IDLE_SECONDS", 0.02)
    with Client(stage) as client:
        client.send(config(), text("[pause 99s] One. Tw"))
        client.until("audio.done")
        stage.drain()
        assert (kinds(client), stage.drained()) == (["error"], None)


def test_an_open_reply_that_waits_for_room_is_not_idle():
    with Stage(capabilities=ONE_SPEAKER, batch_per_worker=1, max_queue=0) as stage, contextlib.ExitStack() as exits:
        for _ in range(2):
            exits.callback(ask(stage, text="Other.", stream=True).close)
        other, _ = stage.job(), stage.job()
        client = exits.enter_context(Client(stage))
        client.send(INCREMENTAL, text("One two "))
        client.until("audio.start")
        stage.set_client_timeout(0.02)
        catch_up(client)
        time.sleep(0.3)  # Past the idle limit.
        client.send(DONE)
        assert "JSON" in catch_up(client)[-1]["message"]
        stage.begin(other)
        stage.end(other)
        stage.begin(job := stage.job())
        finish(stage, job)
        assert (list(client)[-1]["finish_reason"], text_of(stage, job)[0]) == ("stop", "One two")


def test_pings_and_pongs_do_not_add_up_in_the_budget_of_bodies(monkeypatch):
    monkeypatch.setattr("workerpool.http.budget.FREE_BYTES", 1000)
    monkeypatch.setattr("workerpool.http.budget.TOTAL_BYTES", 0)

    async def ping(url):
        async with aiohttp.ClientSession() as http, http.ws_connect(url, autoping=False) as socket:
            for _ in range(200):
                await socket.pong()
                await socket.ping(b"Hello?")
                assert (await socket.receive(60))[:2] == (aiohttp.WSMsgType.PONG, b"Hello?")

    with Stage() as stage:
        asyncio.run(ping(f"{stage.url}/v1/audio/speech/stream"))
