"""Compressed, refused and unfinished bodies."""

import contextlib
import gc
import gzip
import http.client
import socket
import threading
import tracemalloc
import zlib

import pytest

from tests.http.socket_client import DONE, Client, config, converse, text
from tests.http.stage import UPGRADE, Stage, multipart, problem
from tests.support import until
from workerpool.http import bodies
from workerpool.http.budget import BodyBudget
from workerpool.http.multipart import parts_of
from workerpool.messages import Job

MIB = 2**20
VOICES = "/v1/audio/voices"
TEXT = b"Every word of this is spoken, or none is."
PLAIN = {"Content-Type": "text/plain"}
PACKERS = {
    "gzip": ("gzip", gzip.compress),
    "two gzip members": ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
    "deflate": ("deflate", zlib.compress),
    "bare deflate": ("deflate", lambda data: zlib.compress(data, wbits=-15)),
}


@pytest.fixture(scope="module")
def budget():
    return BodyBudget()


@pytest.fixture(scope="module")
def stage(budget, tmp_path_factory):
    with contextlib.ExitStack() as exits:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("workerpool.http.front.BodyBudget", lambda: budget)
            stage = exits.enter_context(Stage(prompted=False, voices=tmp_path_factory.mktemp("voices")))
        yield stage


def spoken(stage):
    return [job.turns[0].text.encode() for job in stage.commands if isinstance(job, Job)]


def begin(stage, path, length, more=""):
    """Send the head of a request, and none of its body."""
    client = socket.create_connection(("127.0.0.1", stage.port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    client.sendall(f"{head}Content-Length: {length}\r\n{more}\r\n".encode())
    return client


@pytest.mark.parametrize(("encoding", "pack"), PACKERS.values(), ids=PACKERS)
def test_a_compressed_body_is_spoken_whole_or_refused(stage, encoding, pack):
    whole, headers = pack(TEXT), PLAIN | {"Content-Encoding": encoding}
    assert stage.call("/tts", whole, headers).status == 200
    *_, last = before = spoken(stage)
    assert last == TEXT
    for damaged in whole[:1], whole[:-20], whole[:-8], whole[:-1], whole + b"more":
        assert "cut short" in problem(stage.call("/tts", damaged, headers), 400)["message"]
    problem(stage.call("/tts", pack(bytes(9 * MIB)), headers), 413)
    assert spoken(stage) == before


def test_a_form_is_spoken_whole_or_refused(stage):
    form, headers = multipart(text=TEXT)
    packed = headers | {"Content-Encoding": "gzip"}
    assert stage.call("/tts", gzip.compress(form), packed).status == 200
    assert spoken(stage)[-1] == TEXT
    problem(stage.call("/tts", gzip.compress(form)[:-4], packed), 400)
    for end in range(1, len(form) - 2):
        problem(stage.call("/tts", form[:end], headers), 400)


def test_the_ways_that_clients_write_a_form():
    body = (
        b'Preamble\r\n--a b\r\ncontent-disposition: form-data; filename="x; name=y"; name=one\r\n'
        b"Content-Type: audio/wav\r\n\r\n\r\n--a\r\n\r\n"
        b'\r\n--a b\r\nContent-Disposition: form-data; name="two"\r\n\r\n'
        b'\r\n--a b\r\nContent-Disposition: form-data; name="three"\r\n\r\n\r\n--a b--'
    )
    parts = parts_of(body, 'multipart/form-data; charset=utf-8; boundary="a b"')
    assert parts == [("one", b"\r\n--a\r\n\r\n", None), ("two", b"", None), ("three", b"", None)]


@pytest.mark.parametrize("encoding", ["br", "zstd", "gzip, gzip"])
def test_an_encoding_that_is_not_known_is_not_read_aloud(stage, encoding):
    assert "gzip" in problem(stage.call("/tts", TEXT, PLAIN | {"Content-Encoding": encoding}), 400)["message"]


def test_only_an_admitted_body_is_inflated_and_not_on_the_event_loop(monkeypatch):
    threads = []

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: threads.append(threading.current_thread()) or real(*a, **k))

    body, headers = zlib.compress(TEXT), PLAIN | {"Content-Encoding": "deflate"}
    with Stage(prompted=False, api_key="sesame") as stage:
        spy(zlib, "decompressobj")  # aiohttp's too.
        spy(bodies, "_inflate")
        problem(stage.call("/tts", body, headers), 401)
        assert threads == []
        assert stage.call("/tts", body, headers | {"Authorization": "Bearer sesame"}).status == 200
        assert threads
        assert stage.thread not in threads


def test_unfinished_bodies_are_bounded_together_and_leave_room_for_speech(stage, budget):
    with contextlib.ExitStack() as clients:

        def status(path, length):
            client = clients.enter_context(begin(stage, path, length, "Expect: 100-continue\r\n"))
            return int(client.recv(12)[9:])

        assert status(VOICES, 27 * MIB) == 413
        assert [status(VOICES, 24 * MIB) for _ in range(6)] == [100] * 4 + [429] * 2
        assert stage.tts("Long." + " " * 500_000).status == 200
        assert [status("/tts", 8 * MIB) for _ in range(5)] == [100] * 4 + [429]
        assert stage.tts("Short.").status == 200
        problem(stage.call("/tts", iter([bytes(MIB)]), PLAIN), 429)  # In chunks, with no length.
        problem(stage.call("/tts", gzip.compress(bytes(MIB)), PLAIN | {"Content-Encoding": "gzip"}), 429)
        assert converse(stage, config(), text("Short."), DONE)[-1]["finish_reason"] == "stop"
        with Client(stage) as client:
            client.send(config(), text(" " * MIB))
            [error] = client
            assert (error["error"]["code"], client.socket.close_code) == ("queue_full", 1013)
    until(lambda: budget.total == 0)


def test_refused_and_abandoned_bodies_are_freed_without_the_garbage_collector(stage, budget):
    def large_blocks():
        return [trace for trace in tracemalloc.take_snapshot().traces if trace.size > 2 * MIB]

    junk = b"x" * 3 * MIB
    refused = [
        (VOICES, *multipart(name=b"new", consent=b"Mine.", audio_sample=junk)),
        (VOICES, *multipart(name=b"../new", consent=b"Mine.", audio_sample=junk)),
        (VOICES, *multipart(audio_sample=junk)),
        ("/tts", junk, PLAIN),
        ("/tts", gzip.compress(junk)[:-4], PLAIN | {"Content-Encoding": "gzip"}),
        ("/v1/audio/speech", b'{"input": "%b"}' % junk, {}),
    ]
    gc.disable()
    tracemalloc.start()
    try:
        for request in refused:
            assert stage.call(*request).status in (400, 413)
        with begin(stage, VOICES, 4 * MIB) as client:
            client.sendall(junk)
            until(large_blocks)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", stage.port, timeout=60)) as talker:
            talker.request("GET", "/v1/audio/speech/stream", headers=UPGRADE)
            assert talker.sock.recv(12) == b"HTTP/1.1 101"
            talker.sock.sendall(b"\x81\xff" + (4 * MIB).to_bytes(8) + bytes(4))
            talker.sock.sendall(junk)
            until(lambda: budget.total >= len(junk))
        until(lambda: budget.total == 0, seconds=20)
        until(lambda: tracemalloc.get_traced_memory()[0] < 2.5 * MIB, seconds=20)
        assert large_blocks() == []
    finally:
        tracemalloc.stop()
        gc.enable()
