"""/v1/realtime, on a worker that says only what the test tells it to."""

import asyncio
import threading

import pytest
from msgspec.structs import replace

from tests.http.socket_client import events, kinds
from tests.http.stage import FRAME, UPGRADE, Stage, problem
from tests.http.test_compatible import TUNED, last_job
from tests.pool.puppets import LONG_FORM
from tests.session.clients import cancel, create, realtime, responses, update
from tests.support import until
from workerpool.http.realtime import RealtimeSocket
from workerpool.messages import Failed


@pytest.fixture(scope="module")
def eager():
    with Stage(
        prompted=False, capabilities=replace(LONG_FORM, adapters=("calm",), adapter_digests=("0" * 64,))
    ) as running:
        yield running


def test_the_events_of_one_response(eager):
    with realtime(eager) as client:
        client.send(update(), create("Hi.", "marin", "mine"))
        items = client.until("response.done")
    assert kinds(items) == [
        *("session.created", "session.updated", "response.created"),
        *("response.output_audio.delta", "response.output_audio.done", "response.done"),
    ]
    created, delta, done = items[2]["response"], items[3], items[-1]["response"]
    assert created["metadata"] == done["metadata"] == {"context_id": "mine"}
    assert created["id"] == delta["response_id"] == done["id"]


@pytest.mark.parametrize(("model", "lora"), [("calm", "calm"), ("gpt-realtime", None)])
def test_the_model_may_name_an_adapter(eager, model, lora):
    with realtime(eager, model) as client:
        client.send(create("Hi."))
        responses(client, 1)
    assert last_job(eager).lora == lora


def test_an_update_keeps_what_it_leaves_out(eager):
    with realtime(eager) as client:
        client.send(update(voice={"id": "oak"}), update(speed=2), create("Hi."))
        pcm = responses(client, 1)["c"]["pcm"]
    assert last_job(eager).voices[0].name == "oak"
    assert len(pcm) == pytest.approx(len(FRAME) / 2, rel=0.3)


@pytest.mark.parametrize("piece", ["😀", "* * *", "...", "<br>", "---\n", "Speaker 1:"])
def test_nothing_to_say_is_a_tenth_of_a_second(eager, piece):
    with realtime(eager) as client:
        client.send(create(piece))
        response = responses(client, 1)["c"]
    assert (response["status"], response["pcm"]) == ("completed", bytes(4800))


@pytest.mark.parametrize(
    ("bad", "param"),
    [
        (create(" \n"), "response.input"),
        (create("Hi.", input=[]), "response.input"),
        (create("Hi.", input=[{"content": [{"type": "input_audio", "audio": "AAAA"}]}]), "response"),
        (create("Hi.", "nobody"), "voice"),
        (create("Hi.", ref_audio="AAAA"), "ref_audio"),
        (create("Hi.", audio={"output": {"speaker_wav": "x.wav"}}), "speaker_wav"),
        (create("Hi.", audio={"output": {"speed": 9}}), "speed"),
    ],
)
def test_a_bad_response_fails_alone(eager, bad, param):
    with realtime(eager) as client:
        client.send(bad, create("Hi.", context="next"))
        failed, following = responses(client, 2).values()
    assert (failed["status"], failed["status_details"]["error"]["param"], failed["pcm"]) == ("failed", param, b"")
    assert (following["status"], following["pcm"]) == ("completed", FRAME)


@pytest.mark.parametrize("metadata", [{"nested": {}}, "text", {"long": "x" * 2**14}], ids=["nested", "text", "long"])
def test_bad_metadata_fails_its_response_alone(eager, metadata):
    with realtime(eager) as client:
        client.send(create("Hi.", metadata=metadata), create("Hi.", context="next"))
        created, done = (item["response"] for item in client.until("response.done")[1:])
        following = responses(client, 1)["next"]
    assert (created["id"], done["status_details"]["error"]["param"]) == (done["id"], "response.metadata")
    assert (following["status"], following["pcm"]) == ("completed", FRAME)


@pytest.mark.parametrize("output", [{"voice": "nobody"}, {"ref_audio": "AAAA"}, {"format": {"type": "audio/x"}}])
def test_after_a_bad_update_nothing_is_spoken(eager, output):
    with realtime(eager) as client:
        client.send(update(**output), create("Hi."))
        assert (kinds(client), client.socket.close_code) == (["session.created", "error"], 1008)


def test_other_events_and_a_late_cancel_leave_it_open(eager):
    with realtime(eager) as client:
        client.send({"type": "input_audio_buffer.append"}, "{", cancel({"response": {"id": "resp_x"}}), create("Hi."))
        items = client.until("response.done")
    codes = [error["error"]["code"] for error in events(items, "error")]
    assert codes == ["invalid_request", "invalid_request", "response_cancel_not_active"]


def test_a_cancel_frees_one_response_and_leaves_the_next():
    with Stage() as stage, realtime(stage) as client:
        client.send(create("One.", context=1), create("Two.", context=2), create("Three.", context=3))
        one, two, _ = (client.until("response.created")[-1] for _ in range(3))
        playing = stage.job()
        client.send(cancel(two), cancel(one))
        stage.await_cancel(playing)
        stage.begin(job := stage.job())
        stage.end(job)
        statuses = {context: response["status"] for context, response in responses(client, 3).items()}
    assert (statuses, job.turns[0].text) == ({1: "cancelled", 2: "cancelled", 3: "completed"}, "Three.")


@pytest.mark.parametrize("code", ["engine_error", "cancelled"])
def test_a_response_that_is_cut_is_never_completed(code):
    with Stage() as stage, realtime(stage) as client:
        client.send(create("One."))
        stage.begin(job := stage.job())
        client.until("response.output_audio.delta")
        if code == "cancelled":
            [request] = stage.pool.requests()
            stage.call(f"/v1/requests/{request.request_id}", method="DELETE")
        else:
            stage.say(Failed(job.id, "It broke."))
        response = responses(client, 1)["c"]
    assert (response["status"], response["status_details"]["error"]["code"]) == ("failed", code)


def test_a_drain_finishes_what_was_accepted_and_fails_the_rest():
    with Stage() as stage, realtime(stage) as client:
        client.send(create("One.", context=1))
        job = stage.job()
        stage.drain()
        client.send(create("Two.", context=2))
        assert responses(client, 1)[2]["status_details"]["error"]["code"] == "unavailable"
        stage.begin(job)
        stage.end(job)
        assert responses(client, 1)[1]["status"] == "completed"
        assert (kinds(client), client.socket.close_code, stage.drained()) == (["error"], 1001, None)


def test_the_handshake_has_the_rules_of_every_route(eager):
    problem(eager.call("/v1/realtime"), 400)
    problem(eager.call("/v1/realtime", headers=UPGRADE | {"Origin": "https://page.example"}), 403)
    problem(eager.call("/v1/realtime", headers=UPGRADE | {"Host": "page.example"}), 403)
    with Stage(api_key="secret") as locked:
        problem(locked.call("/v1/realtime", headers=UPGRADE), 401)


def test_responses_that_follow_on_are_one_listener_to_the_pool(monkeypatch):
    with Stage() as stage, realtime(stage) as client:
        submit, listeners = stage.pool.submit, []
        monkeypatch.setattr(
            stage.pool, "submit", lambda *args, **more: listeners.append(more["listener"]) or submit(*args, **more)
        )
        client.send(create("One. Two.", context=1), create("Three.", context=2), create("Four.", "oak", 3))
        for _ in range(3):
            client.until("response.created")
        for _ in range(4):
            stage.begin(job := stage.job())
            stage.end(job)
        responses(client, 3)
        until(lambda: all(listener.closed for listener in listeners))
    assert [listeners.index(listener) for listener in listeners] == [0, 0, 0, 3]


def test_a_cancel_does_not_cut_the_ending_of_the_response_before_it(eager, monkeypatch):
    send, caught_up = RealtimeSocket.send, threading.Event()

    async def send_to_a_slow_reader(socket, message):
        await send(socket, message)
        if message["type"] == "response.output_audio.done":
            await asyncio.to_thread(caught_up.wait, 60)

    monkeypatch.setattr(RealtimeSocket, "send", send_to_a_slow_reader)
    with realtime(eager) as client:
        client.send(create("One.", context=1))
        client.until("response.output_audio.done")
        client.send(create("Two.", context=2))
        client.send(cancel(client.until("response.created")[-1]))
        assert responses(client, 1)[2]["status"] == "cancelled"
        caught_up.set()
        assert responses(client, 1)[1]["status"] == "completed"


def test_a_session_update_can_name_an_adapter():
    with Stage(prompted=False, capabilities=TUNED) as stage, realtime(stage) as client:
        client.send({"type": "session.update", "session": {"model": "poet"}}, create("Hi."))
        responses(client, 1)
        assert last_job(stage).lora == "poet"
