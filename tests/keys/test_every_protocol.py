"""The origin and Host rules, keys, limits, cancelling, the drain and metrics, on every route and socket."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import msgspec
import pytest

from tests.http.stage import UPGRADE, Stage, problem
from tests.keys.protocols import ALL, INCREMENTAL, OVER_HTTP, POSTS, SOCKETS, WEBSOCKETS, Outcome, filled
from tests.keys.team import Team, bearer
from tests.pool.puppets import LONG_FORM
from tests.support import free_port, until
from workerpool.messages import Append, Job

ANN, ROOT = bearer("ann"), bearer("root")
WHOLE = Outcome(200, whole=True)
THREE = "The first one is here. The second one follows. The third one ends it."
SILENT_ROUTES = {
    *("/health", "/ready", "/metrics", "/openapi.json", "/v1/models", "/v1/audio/models", "/v1/audio/script"),
    *("/v1/audio/voices", "/v1/audio/voices/{name}", "/v1/voices", "/v1/voices/{voice_id}", "/v2/voices"),
    *("/v1/requests", "/v1/requests/{id}"),
}


def terms(**limits):
    """The same for `ann` and for Wyoming's callers."""
    return {"ann": limits, "wyoming": limits, "root": {"admin": True}}


def owner(name):
    return "wyoming" if name == "wyoming" else "ann"


def routes_of(stage):
    """Method and path of all but the playground's files."""
    routes = {(route.method, route.resource.canonical) for route in stage.app.router.routes() if route.method != "HEAD"}
    return sorted(route for route in routes if route[1] != "/" and not route[1].startswith("/static/"))


def metric(stage, name, **labels):
    return stage.pool.metrics.registry.get_sample_value(f"workerpool_key_{name}_total", labels)


def sent_words(stage):
    text = ""
    for command in stage.commands:
        if isinstance(command, Job | Append):
            text += command.text if isinstance(command, Append) else "".join(f" {turn.text}" for turn in command.turns)
    return text.split()


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(len(ALL))
    yield executor
    executor.shutdown(wait=False)  # After a failure, a client may wait until its server has stopped.


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Team(tmp_path_factory.mktemp("keys"), terms(), prompted=False, wyoming_port=free_port()) as stage:
        yield stage


@pytest.fixture
def prompted(tmp_path):
    with Team(tmp_path, terms(), wyoming_port=free_port(), batch_per_worker=len(ALL)) as stage:
        yield stage


def test_the_table_has_every_route(shared):
    assert {path for _, path in routes_of(shared)} == {row.path for row in OVER_HTTP.values()} | SILENT_ROUTES


def test_every_route_checks_the_key_the_origin_and_the_host(shared):
    sockets = {row.path for row in WEBSOCKETS.values()}
    with Stage() as keyless:
        for method, path in routes_of(shared):

            def call(stage, headers, method=method, path=path):
                return stage.call(filled(path), None, headers | (UPGRADE if path in sockets else {}), method)

            problem(call(shared, ANN | {"Origin": "https://other.example"}), 403)
            problem(call(keyless, {"Host": "rebound.example"}), 403)
            if path not in ("/health", "/ready"):
                for headers in {}, bearer("nobody"), {"xi-api-key": "ann"}:
                    problem(call(shared, headers), 401)


def test_a_web_page_cannot_reach_wyoming(shared):
    """Its port has no Origin to check, and a page can post a form to any port."""
    event, before = b'{"type": "synthesize", "data": {"text": "Hello."}}\n', len(shared.commands)
    with socket.create_connection(("127.0.0.1", shared.wyoming_port), timeout=120) as page:
        page.sendall(b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(event), event))
        with page.makefile("rb") as reply:
            assert b"audio" not in reply.read()
    assert len(shared.commands) == before


@pytest.mark.parametrize("name", ALL)
def test_work_is_logged_and_counted_under_the_keys_name(shared, caplog, name):
    caplog.set_level(logging.INFO, "workerpool")

    def counts():
        return metric(shared, "requests", key=owner(name), outcome="done"), metric(
            shared, "characters", key=owner(name)
        )

    done, characters = counts()
    for headers in ANN, {"xi-api-key": "secret-of-ann"}:
        assert ALL[name].speak(shared, "Hello.", headers) == WHOLE
    assert counts() == (done + 2, characters + 12)
    assert caplog.text.count(f"finish=stop key={owner(name)}") == 2
    assert "secret" not in caplog.text


@pytest.mark.parametrize("limit", [{"concurrent_requests": 1}, {"characters_per_minute": 30}], ids=str)
def test_at_a_limit_every_post_is_refused(prompted, threads, limit):
    prompted.reload(terms(**limit))
    threads.submit(POSTS["tts"].speak, prompted, "This takes up the whole limit.", ANN)
    prompted.job()
    outcomes = {name: row.speak(prompted, "This one must come back later.", ANN) for name, row in POSTS.items()}
    assert outcomes == dict.fromkeys(POSTS, Outcome(429))
    assert metric(prompted, "requests", key="ann", outcome="rate_limit_exceeded") == len(POSTS)


@pytest.mark.parametrize("name", SOCKETS)
def test_a_socket_takes_its_turn_at_the_limit_on_requests(prompted, threads, name):
    prompted.reload(terms(concurrent_requests=1))
    outcomes = [threads.submit(ALL[name].speak, prompted, THREE, ANN) for _ in range(2)]
    for _ in range(6):
        prompted.begin(job := prompted.job())
        until(lambda: prompted.pool.requests()[0].samples)
        assert len(prompted.call("/v1/requests", headers=ROOT).json["requests"]) == 1
        prompted.end(job)
    assert [outcome.result(60) for outcome in outcomes] == [WHOLE, WHOLE]
    assert sorted(sent_words(prompted)) == sorted(THREE.split() * 2)


@pytest.mark.parametrize("release", ["reload", "drain"])
@pytest.mark.parametrize("name", [*SOCKETS, "incremental"])
def test_a_sockets_text_waits_for_its_characters_and_loses_no_word(tmp_path, threads, name, release):
    """At one character a minute, the first piece leaves a debt that no test outlasts."""
    model = msgspec.structs.replace(LONG_FORM, takes_pieces=True, speakers=1)
    flags = {"prompted": False, "capabilities": model, "wyoming_port": free_port()}
    text = " ".join([THREE] * 8) if name == "incremental" else THREE  # Too long to be parsed in one piece.
    with Team(tmp_path, terms(characters_per_minute=1), **flags) as stage:
        account = stage.keys.wyoming if name == "wyoming" else stage.keys.find("secret-of-ann")
        outcome = threads.submit(ALL.get(name, INCREMENTAL).speak, stage, text, ANN)
        until(lambda: account._next_for_characters.locked() and sent_words(stage))
        assert len(sent_words(stage)) < len(text.split())
        stage.drain() if release == "drain" else stage.reload(terms())
        assert outcome.result(60) == WHOLE
        assert sent_words(stage) == text.split()


def test_text_that_is_dropped_while_it_waits_costs_nothing(prompted, threads):
    prompted.reload(terms(concurrent_requests=1, characters_per_minute=40))
    account = prompted.keys.find("secret-of-ann")
    first = threads.submit(POSTS["tts"].speak, prompted, "Hi.", ANN)
    job = prompted.job()

    async def wait_and_leave():
        async with aiohttp.ClientSession(headers=ANN) as session:
            row = WEBSOCKETS["realtime"]
            async with session.ws_connect(prompted.url + row.path) as client:
                await client.send_json(row.messages("This takes nearly all of the limit.")[0])
                await asyncio.to_thread(until, account._next_for_request.locked)

    asyncio.run(wait_and_leave())
    until(lambda: not account._next_for_request.locked())
    prompted.begin(job)
    prompted.end(job)
    assert first.result(60) == WHOLE
    second = threads.submit(POSTS["tts"].speak, prompted, "This takes nearly all of the limit.", ANN)
    prompted.begin(job := prompted.job())
    prompted.end(job)
    assert (second.result(60), metric(prompted, "characters", key="ann")) == (WHOLE, 38)


@pytest.mark.parametrize("name", ALL)
def test_a_cancelled_reply_never_passes_for_a_whole_one(prompted, threads, name):
    outcome = threads.submit(ALL[name].speak, prompted, "Hello.", ANN)
    prompted.begin(job := prompted.job(), frames=8)
    until(lambda: prompted.pool.requests()[0].samples)
    [request] = prompted.call("/v1/requests", headers=ROOT).json["requests"]
    assert request["key"] == owner(name)
    assert prompted.call(f"/v1/requests/{request['id']}", headers=ROOT, method="DELETE").status == 200
    assert not outcome.result(60).whole
    prompted.await_cancel(job)


def test_a_revoked_key_loses_its_work_and_the_others_keep_theirs(prompted, threads):
    kept = threads.submit(WEBSOCKETS["our socket"].speak, prompted, "Hello.", ROOT)
    kept_job = prompted.job()
    outcomes = {name: threads.submit(row.speak, prompted, "Hello.", ANN) for name, row in OVER_HTTP.items()}
    jobs = [prompted.job() for _ in outcomes]
    prompted.reload({"ann": {"key": "another"}, "root": {}})
    expected = dict.fromkeys(POSTS, Outcome(401)) | dict.fromkeys(WEBSOCKETS, Outcome(200, close_code=1008))
    assert {name: outcome.result(60) for name, outcome in outcomes.items()} == expected
    for job in jobs:
        prompted.await_cancel(job)
    prompted.begin(kept_job)
    prompted.end(kept_job)
    assert kept.result(60) == WHOLE


def test_a_drain_finishes_what_it_has_accepted_and_takes_no_more(prompted, threads):
    outcomes = {name: threads.submit(row.speak, prompted, "Hello.", ANN) for name, row in ALL.items()}
    jobs = [prompted.job() for _ in outcomes]
    prompted.drain()
    late = {name: row.speak(prompted, "Late.", ANN) for name, row in ALL.items()}
    assert late == dict.fromkeys(OVER_HTTP, Outcome(503)) | {"wyoming": Outcome(200, whole=False)}
    for job in jobs:
        prompted.begin(job)
        prompted.end(job)
    assert {name: outcome.result(60) for name, outcome in outcomes.items()} == dict.fromkeys(ALL, WHOLE)
    assert prompted.drained() is None
