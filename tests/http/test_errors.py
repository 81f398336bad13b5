import gzip
import json
import re
import socket
import threading

import pytest

from tests.http.stage import Stage, ask, multipart, problem
from tests.support import until

JSON, MIB = {"Content-Type": "application/json"}, 2**20


@pytest.fixture(scope="module")
def stage():
    with Stage(prompted=False) as stage:
        yield stage


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "hint"),
    [
        ("/tts", b"", {}, 400, "Give the text"),
        ("/tts", b"{", JSON, 400, "JSON"),
        ("/tts", b"[1]", JSON, 400, "object"),
        ("/tts", b'{"text": "\xff"}', JSON, 400, "UTF-8"),
        ("/tts", b'{"text":' + b"[" * 100_000, JSON, 400, "JSON"),
        ("/tts", {"text": "Hi", "sede": 1}, {}, 400, "'seed'"),
        ("/tts", {"text": "Hi", "voice": "../x"}, {}, 400, "hazel"),
        ("/tts?text=Hi&cfg_scale=nan", b"", {}, 400, "cfg_scale"),
        ("/tts?text=Hi&n=2", b"", {}, 400, "response=json"),
        ("/tts?text=%ff", b"", {}, 400, "UTF-8"),
        ("/tts?text=One", {"text": "Two"}, {}, 400, "twice"),
        ("/tts", b"Hi", {"Content-Type": "image/png"}, 400, "Content-Type"),
        ("/tts", b"Hi", {"Content-Type": "multipart/form-data"}, 400, "Content-Type"),
        ("/tts", b"Hi", {**JSON, "Content-Encoding": "gzip"}, 400, "encoding"),
        ("/tts", {"text": "Hi"}, {"Expect": "miracles"}, 400, "headers"),
        ("/tts", {"text": "a" * (MIB + 1)}, {}, 413, "1 MiB"),
        ("/tts", b"a" * 9 * MIB, JSON, 413, "1 MiB"),
        ("/tts", gzip.compress(b" " * 9 * MIB), {**JSON, "Content-Encoding": "gzip"}, 413, "1 MiB"),
        ("/tts?text=" + "a" * 2**18, b"", {}, 413, "body"),
        ("/v1/audio/speech", {"input": "a" * (MIB + 1)}, {}, 413, "1 MiB"),
        ("/v1/audio/voices", *multipart(name=b"x", consent=b"y", audio_sample=bytes(25 * MIB + 1)), 413, "25 MiB"),
        ("/v1/audio/voices", *multipart(name=b"x", audio_sample=b"y"), 400, "consent"),
        ("/v1/audio/voices", {"name": "x"}, {}, 400, "multipart"),
        ("/nowhere", b"", {}, 404, "route"),
        ("/health", b"", {}, 405, "GET"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else str(value)[:24],
)
def test_each_mistake_has_its_status_and_a_hint(stage, path, body, headers, status, hint):
    assert hint in problem(stage.call(path, body, headers), status)["message"]


@pytest.mark.parametrize(
    "rest",
    [
        b"Transfer-Encoding: chunked\r\n\r\nZanzibar\r\n",
        b"Content-Encoding: gzip\r\nConnection: close\r\nContent-Length: 26\r\n\r\nZanzibar is not compressed",
        b"Zanzibar is not a header\r\n\r\n",
    ],
    ids=["chunks", "gzip", "header"],
)
def test_broken_http_is_a_400_and_no_traceback(stage, caplog, rest):
    with socket.create_connection(("127.0.0.1", stage.port), timeout=60) as client:
        client.sendall(b"POST /tts HTTP/1.1\r\nHost: localhost\r\n" + rest)
        reply = client.makefile("rb").read()
    assert reply[9:12] == b"400"
    assert b"\r\nX-Request-Id: " in reply
    assert json.loads(reply.partition(b"\r\n\r\n")[2])["error"]["code"] == "invalid_request"
    assert "Traceback" not in caplog.text
    assert "Zanzibar" not in caplog.text


def test_a_body_that_breaks_midway_is_refused_without_waiting(stage):
    """If this times out after an upgrade, aiohttp has changed the private queue that `Connection` reads."""
    with socket.create_connection(("127.0.0.1", stage.port), timeout=20) as client:
        client.sendall(b"POST /tts HTTP/1.1\r\nHost: localhost\r\n")
        client.sendall(b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert b"100 Continue" in client.recv(99)
        client.sendall(b"2\r\nHi\r\nnot a size\r\n")
        assert client.recv(12)[9:] == b"400"


def test_a_wrong_method_says_which_are_allowed(stage):
    assert stage.call("/tts").headers["Allow"] == "POST"


def test_the_longest_texts_fit(stage):
    assert stage.call("/tts?text=" + "a+" * 130_000, b"").status == 200
    assert stage.call("/tts", json.dumps({"text": "é " * (MIB // 3)}).encode(), JSON).status == 200


def test_long_scripts_hold_up_only_each_other(stage, monkeypatch):
    prepare, release, waiting = stage.pool.prepare, threading.Event(), []

    def slowly(options, lexicon):
        if len(options.text) > 100:
            waiting.append(options)
            release.wait()
        return prepare(options, lexicon)

    monkeypatch.setattr(stage.pool, "prepare", slowly)
    try:
        long = [ask(stage, text="word " * 5000) for _ in range(12)]
        until(lambda: waiting)
        assert stage.tts("Short.").status == stage.call("/health").status == 200
    finally:
        release.set()
    assert {connection.getresponse().status for connection in long} == {200}


def test_a_fault_of_ours_shows_nothing_private(stage, monkeypatch, caplog):
    monkeypatch.setattr(stage.pool, "prepare", lambda options, _: {}[options.text])
    reply = stage.tts(secret := "Zanzibar")
    assert reply.headers["X-Request-Id"] in problem(reply, 500)["message"]
    assert "KeyError" in caplog.text
    assert secret not in caplog.text + reply.body.decode()


def test_the_description_matches_the_routes(stage):
    document = stage.call("/openapi.json").json
    for path, operations in document["paths"].items():
        allowed = stage.call(re.sub("{.*}", "x", path), method="PUT").headers["Allow"].lower().split(",")
        assert set(allowed) - {"head"} == set(operations)
    schemas = document["components"]["schemas"]
    defaults = {name: field.get("default") for name, field in schemas["Options"]["properties"].items()}
    assert stage.call("/tts", defaults | {"text": "Hi."}).status == 200
    assert (defaults["seed"], schemas["Speech"]["properties"]["response_format"]["default"]) == (42, "mp3")
    references = json.dumps(document).split('"$ref": "#/components/schemas/')[1:]
    assert {reference.partition('"')[0] for reference in references} == set(schemas)
