"""Limits, rights, and the routes that list and cancel requests."""

import http.client
import logging
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.http.stage import FRAME, Stage, ask, multipart, problem, reply_to
from tests.keys.team import Team, bearer
from tests.support import until

TERMS = {
    "ann": {},
    "bob": {"change_voices": True},
    "root": {"admin": True},
    "single": {"concurrent_requests": 1},
    "brief": {"characters_per_minute": 20},
}
ANN, BOB, ROOT, SINGLE, BRIEF = map(bearer, TERMS)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Team(tmp_path_factory.mktemp("keys"), TERMS, api_key=("one", "two"), batch_per_worker=8) as stage:
        yield stage


def listed(stage, key):
    return stage.call("/v1/requests", headers=key).json["requests"]


def cancel(stage, request_id, key):
    return stage.call(f"/v1/requests/{request_id}", headers=key, method="DELETE")


def finish(stage, job):
    stage.begin(job)
    stage.end(job)


def test_a_key_sees_its_own_requests_and_an_admin_all_but_their_text(stage):
    connection = ask(stage, headers=ANN, text="A private letter, which is long enough to be under way.")
    job = stage.job()
    [queued] = listed(stage, ANN)
    assert (queued["key"], queued["state"], queued["progress"]) == ("ann", "queued", 0)
    assert queued["text_start"].startswith("A private letter")
    stage.begin(job, frames=3)
    [running] = until(lambda: [request for request in listed(stage, ROOT) if request["audio_seconds"]])
    assert (running["id"], running["state"], running["audio_seconds"]) == (queued["id"], "running", 0.4)
    assert 0 < running["progress"] < 1
    assert b"private" not in stage.call("/v1/requests", headers=ROOT).body
    assert listed(stage, BOB) == []
    assert problem(cancel(stage, queued["id"], BOB), 404) == problem(cancel(stage, "unknown", BOB), 404)
    stage.end(job)
    assert reply_to(connection).headers["X-Request-Id"] == queued["id"]
    assert listed(stage, ROOT) == []
    problem(cancel(stage, queued["id"], ANN), 404)


def test_each_plain_key_is_a_caller_of_its_own(stage):
    connection = ask(stage, headers={"xi-api-key": "two"}, text="Hi.")
    job = stage.job()
    assert [request["key"] for request in listed(stage, {"Authorization": "Bearer two"})] == ["default-2"]
    assert listed(stage, {"Authorization": "Bearer one"}) == []
    finish(stage, job)
    assert reply_to(connection).status == 200


def test_callers_without_a_key_are_shown_no_text():
    with Stage() as stage:
        connection = ask(stage, text="A private letter.")
        stage.job()
        [request] = listed(stage, {})
        assert (request["key"], request["text_start"]) == (None, None)
        cancel(stage, request["id"], {})
        assert problem(reply_to(connection), 400)["code"] == "cancelled"


@pytest.mark.parametrize(
    "opened", [{"allow_anonymous": True}, {"allowed_host": ("tts.example",)}, {"cors_origin": ("*",)}], ids=str
)
def test_strangers_without_keys_can_cancel_only_a_request_whose_id_they_know(opened):
    with Stage(**opened) as stage:
        connection = ask(stage, text="Hi.", stream=True)
        stage.begin(job := stage.job())
        request_id = connection.getresponse().headers["X-Request-Id"]
        assert "--api_key" in problem(stage.call("/v1/requests"), 403)["message"]
        assert cancel(stage, request_id, {}).json["cancelled"]
        stage.await_cancel(job)
    with Stage(api_key="one", **opened) as stage:
        assert listed(stage, {"xi-api-key": "one"}) == []


@pytest.mark.parametrize("by", [ANN, ROOT])
def test_cancelling_a_whole_reply_ends_every_take(stage, by):
    connection = ask(stage, headers=ANN, text="Hi.", n=3, response="json")
    first, *others = (stage.job() for _ in range(3))
    finish(stage, first)
    [request] = until(lambda: [request for request in listed(stage, ANN) if request["progress"] == 0.333])
    assert cancel(stage, request["id"], by).json == {"id": request["id"], "cancelled": True}
    assert problem(reply_to(connection), 400)["code"] == "cancelled"
    for job in others:
        stage.await_cancel(job)


def test_a_cancelled_stream_is_aborted(stage):
    connection = ask(stage, headers=ANN, text="Hi.", stream=True, format="pcm")
    stage.begin(job := stage.job())
    response = connection.getresponse()
    assert response.read(len(FRAME)) == FRAME
    assert cancel(stage, response.headers["X-Request-Id"], ANN).status == 200
    with pytest.raises(http.client.IncompleteRead):
        response.read()
    stage.await_cancel(job)


def test_one_request_too_many_is_refused_and_nobody_else_is(stage):
    first = ask(stage, headers=SINGLE, text="Hi.")
    job = stage.job()
    assert problem(stage.call("/tts", {"text": "Hi."}, SINGLE), 429)["code"] == "rate_limit_exceeded"
    for key in ANN, SINGLE:
        connection = ask(stage, headers=key, text="Hi.")
        finish(stage, stage.job())
        assert reply_to(connection).status == 200
        if key is ANN:
            finish(stage, job)
            assert reply_to(first).status == 200


def test_characters_count_for_each_take_and_after_the_lexicon_and_refusals_are_free(stage, caplog):
    caplog.set_level(logging.INFO, "workerpool")
    for body in (
        {"text": "Twenty-one characters"},
        {"text": "Eleven char", "n": 2, "response": "json"},
        {"text": "SQL", "lexicon": {"SQL": "structured query language"}},
    ):
        assert "20 characters" in problem(stage.call("/tts", body, BRIEF), 413)["message"]
    assert stage.call("/v1/audio/script", {"text": "A preview makes no audio."}, BRIEF).status == 200
    connection = ask(stage, headers=BRIEF, text="Exactly twenty here.")
    finish(stage, stage.job())
    assert reply_to(connection).status == 200
    refused = stage.call("/tts", {"text": "Exactly twenty more."}, BRIEF)
    assert f"in {refused.headers['Retry-After']} s" in problem(refused, 429)["message"]
    assert 1 < int(refused.headers["Retry-After"]) <= 60
    metrics = stage.call("/metrics", headers=ANN).body.decode()
    for line in (
        'workerpool_key_characters_total{key="brief"} 20.0',
        'workerpool_key_requests_total{key="brief",outcome="done"} 1.0',
        'workerpool_key_requests_total{key="brief",outcome="rate_limit_exceeded"} 1.0',
        'workerpool_key_audio_seconds_total{key="brief"} 0.133',
    ):
        assert line in metrics
    assert caplog.text.count("key=brief") == 5
    assert "secret" not in metrics + caplog.text


@pytest.mark.parametrize(("key", "allowed"), [(ANN, False), (ROOT, False), (BOB, True), ({"xi-api-key": "one"}, True)])
def test_changing_voices_is_a_right_of_its_own(stage, tones, key, allowed):
    body, headers = multipart(name=b"new", consent=b"yes", audio_sample=(tones / "a.wav").read_bytes())
    added = stage.call("/v1/audio/voices", body, headers | key)
    removed = stage.call("/v1/audio/voices/new", headers=key, method="DELETE")
    assert [added.status, removed.status] == [200 if allowed else 403] * 2
    assert stage.call("/v1/audio/voices", headers=key).status == 200


HEADER = st.text(st.characters(min_codepoint=32, max_codepoint=255, exclude_characters="\x7f"), max_size=20)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    method=st.sampled_from(["GET", "DELETE", "POST", "PUT"]),
    tail=st.just("") | st.builds("{}{}".format, st.sampled_from("/?"), st.binary(max_size=20).map(quote)),
    key=st.sampled_from([ANN, ROOT]) | st.dictionaries(st.sampled_from(["Authorization", "xi-api-key"]), HEADER),
    body=st.none() | st.binary(max_size=20),
)
def test_any_call_gets_a_list_or_a_proper_refusal(stage, method, tail, key, body):
    reply = stage.call(f"/v1/requests{tail}", body, key, method)
    assert reply.status in ((200, 404, 405) if key in (ANN, ROOT) else (401,))
    if reply.status == 200:
        assert reply.json == {"requests": []}
    else:
        problem(reply, reply.status)
