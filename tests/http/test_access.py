import re
import socket

import pytest

from tests.http.stage import UPGRADE, Stage, problem

HI = {"text": "Hi."}
KEY = {"Authorization": "Bearer sesame"}
FRIEND, STRANGER = "https://app.example", "https://other.example"


@pytest.fixture(scope="module")
def keyless():
    with Stage(prompted=False, cors_origin=(f"{FRIEND}/",), allowed_host=("tts.example",)) as stage:
        yield stage


@pytest.fixture(scope="module")
def keyed():
    with Stage(prompted=False, api_key="sesame", cors_origin=(FRIEND,)) as stage:
        yield stage


def test_all_but_probes_and_the_page_need_the_key(keyed):
    for path, operations in keyed.call("/openapi.json", headers=KEY).json["paths"].items():
        for method in operations:
            reply = keyed.call(re.sub("{.*}", "x", path), method=method.upper())
            assert reply.status == (200 if path in ("/health", "/ready") else 401)
    assert keyed.call("/").status == 200
    assert keyed.call("/tts", HI, {"Authorization": "bearer sesame"}).status == 200


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "Bearer sésame"])
def test_a_wrong_key(keyed, header):
    reply = keyed.call("/tts", HI, {"Authorization": header})
    assert (problem(reply, 401)["code"], reply.headers["WWW-Authenticate"]) == ("invalid_api_key", "Bearer")


@pytest.mark.parametrize("origin", [STRANGER, "null", "http://127.0.0.1:1", f"{FRIEND}.other.example", f"{FRIEND}:8"])
def test_another_origin_is_refused(keyless, origin):
    form = keyless.call("/tts", b"text=Hi", {"Origin": origin})
    assert "--cors_origin" in problem(form, 403)["message"]
    assert "Access-Control-Allow-Origin" not in form.headers
    problem(keyless.call("/v1/audio/speech/stream", headers={"Origin": origin, **UPGRADE}), 403)


def test_the_servers_own_page_is_served_directly_and_behind_a_proxy(keyless):
    for headers in (
        {"Origin": keyless.url},
        {"Origin": "https://tts.example", "Host": "tts.example"},
        {"Origin": "https://tts.example", "Sec-Fetch-Site": "same-origin"},
    ):
        assert keyless.call("/tts", HI, headers).status == 200


def test_behind_a_proxy_that_hides_the_host_only_the_pages_own_calls_pass(keyless):
    proxied = {"Origin": "http://box.lan"}
    assert keyless.call("/tts", HI, proxied | {"X-Workerpool-Page": "1"}).status == 200
    script = keyless.call("/static/main.js", headers=proxied)
    assert (script.status, script.headers["Access-Control-Allow-Origin"]) == (200, None)
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-workerpool-page"}
    for path in "/tts", "/static/main.js":
        problem(keyless.call(path, headers=proxied | asking, method="OPTIONS"), 403)


def test_an_allowed_origin_can_ask_first_and_read_everything(keyed):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = keyed.call("/tts", headers={"Origin": FRIEND, **asking}, method="OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    stream = keyed.call("/tts", HI | {"stream": True}, {"Origin": FRIEND, **KEY})
    for reply in preflight, stream, keyed.call("/tts", HI, {"Origin": FRIEND}):
        assert reply.headers["Access-Control-Allow-Origin"] == FRIEND
    problem(keyed.call("/tts", headers={"Origin": STRANGER, **asking}, method="OPTIONS"), 403)


@pytest.mark.parametrize("host", ["rebound.example", "localhost.other.example", "127.0.0.1.other.example:80"])
def test_a_rebound_name_is_refused_only_without_a_key(keyless, keyed, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    assert "--allowed_host" in problem(keyless.call("/tts", HI, headers), 403)["message"]
    assert keyed.call("/tts", HI, headers | KEY).status == 200


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:8000", "127.0.0.2", "TTS.example:443"])
def test_local_and_allowed_names_pass(keyless, host):
    assert keyless.call("/tts", HI, {"Host": host}).status == 200


def test_every_key_is_accepted_and_no_part_of_one():
    with Stage(prompted=False, api_key=("one,two", "three")) as stage:
        keys = "one,two", "three", "one", "two", "t", "one,two,three"
        statuses = [stage.call("/tts", HI, {"Authorization": f"Bearer {key}"}).status for key in keys]
    assert statuses == [200, 200, 401, 401, 401, 401]


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_unspecified_ipv6_address_takes_ipv4_too():
    with Stage(host="::", api_key="sesame") as stage:
        for host in "127.0.0.1", "[::1]":
            stage.url = f"http://{host}:{stage.port}"
            assert stage.call("/ready").status == 200
