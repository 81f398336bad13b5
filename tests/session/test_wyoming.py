"""Wyoming's port, on a worker that says only what the test tells it to."""

import contextlib
import json
import shutil
import socket

import pytest
from wyoming.event import Event
from wyoming.info import Describe, Info, SelectProgram
from wyoming.ping import Ping
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop, SynthesizeVoice

from tests.http.stage import FRAME, Stage
from tests.session.clients import WyomingClient, payload, streamed, types
from tests.support import free_port, until
from workerpool.errors import SetupError
from workerpool.http import HttpSettings
from workerpool.messages import Failed, Job


@contextlib.contextmanager
def staged(**flags):
    with Stage(wyoming_port=(port := free_port()), **flags) as stage:
        stage.wyoming = port
        yield stage


@pytest.fixture(scope="module")
def eager():
    with staged(prompted=False) as stage:
        yield stage


def outcomes(stage):
    lines = stage.call("/metrics").body.decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("workerpool_requests_total"))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([Synthesize(" ")], "blank"),
        (streamed(" ", "\n"), "blank"),
        ([Synthesize("Hi.", SynthesizeVoice("nobody"))], "nobody"),
        (streamed("Hi. " * 1000, voice="nobody"), "nobody"),
        ([Synthesize("Hi.", SynthesizeVoice("ivy", speaker="3"))], "speaker"),
        ([Event("synthesize", {"text": "Hi.", "ref_audio": "AAAA"})], "ref_audio"),
        ([Event("synthesize", {"text": "Hi.", "voice": "ivy"})], "object"),
        ([Synthesize("<speak>Hi.</speak>", text_format="ssml")], "text_format"),
        ([Synthesize("[pause 99s] Hi.")], "0 to 30 s"),
        ([SynthesizeChunk("Hi.")], "out of order"),
        ([SynthesizeStart(), SynthesizeStart()], "out of order"),
        ([Synthesize("a" * (2**20 + 1))], "1 MiB"),
    ],
)
def test_a_bad_request_gets_one_counted_error_and_a_close(eager, messages, cause):
    before = outcomes(eager)
    with WyomingClient(eager.wyoming) as client:
        client.send(*messages)
        [error] = client
    assert (error.type, cause in error.data["text"], outcomes(eager) - before) == ("error", True, 1)


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b'POST / HTTP/1.1\r\nHost: page.example\r\n\r\n{"type": "synthesize", "data": {"text": "Hi."}}\n', "invalid"),
        (b'{"type": "synthesize", "data_length": 1000000000}\n', "too_large"),
        (b'{"type": "synthesize", "payload_length": 1000000000}\n', "too_large"),
        (b"a" * 2**21, "invalid"),
    ],
    ids=["a browser", "data", "payload", "line"],
)
def test_what_is_no_event_is_refused_at_once(eager, sent, code):
    with socket.create_connection(("127.0.0.1", eager.wyoming), timeout=60) as raw, raw.makefile("rb") as answer:
        raw.sendall(sent)
        assert json.loads(answer.readline())["type"] == "error"
        assert code in json.loads(answer.read())["code"]


def test_pings_are_answered_and_unknown_events_dropped(eager):
    with WyomingClient(eager.wyoming) as client:
        client.send(SelectProgram("workerpool"), Ping("Hello?"))
        assert [(event.type, event.data) for event in client.until("pong")] == [("pong", {"text": "Hello?"})]


def test_a_failure_has_no_audio_stop_and_a_hang_up_frees_the_slot():
    with staged() as stage:
        with WyomingClient(stage.wyoming) as client:
            client.send(Synthesize("One."))
            stage.begin(job := stage.job())
            client.until("audio-chunk")
            stage.say(Failed(job.id, "It broke."))
            assert [event.data["code"] for event in client] == ["engine_error"]
        with WyomingClient(stage.wyoming) as client:
            client.send(Synthesize("Two."))
            job = stage.job()
        stage.await_cancel(job)


def test_a_client_that_does_not_read_is_dropped():
    with staged(prompted=False, reader_timeout=0.2) as stage, WyomingClient(stage.wyoming) as client:
        client.send(Synthesize("Hi. [pause 30s] " * 100))
        until(lambda: any(isinstance(command, Job) for command in stage.commands))
        stage.drain()
        assert stage.drained() is None


def test_a_drain_finishes_a_begun_stream_and_closes_idle_connections(monkeypatch):
    monkeypatch.setattr("workerpool.session.conversation.IDLE_SECONDS", 120)
    with staged(prompted=False) as stage, WyomingClient(stage.wyoming) as talking, WyomingClient(stage.wyoming) as idle:
        talking.send(SynthesizeStart(), SynthesizeChunk("One. Tw"))
        seen = talking.until("audio-chunk")
        stage.drain()
        assert [event.data["code"] for event in idle] == ["unavailable"]
        talking.send(SynthesizeChunk("o."), SynthesizeStop())
        seen += talking
        assert (types(seen)[2:], payload(seen)) == (["audio-stop", "synthesize-stopped", "error"], FRAME * 2)
        assert stage.drained() is None


def test_the_limits_on_connections_and_silence():
    with staged(max_connections=1) as stage, WyomingClient(stage.wyoming) as first:
        first.send(Ping())
        first.until("pong")
        with WyomingClient(stage.wyoming) as second:
            assert "1 connections" in next(iter(second)).data["text"]
    with staged(client_timeout=0.1) as stage, WyomingClient(stage.wyoming) as silent:
        assert "No message came" in next(iter(silent)).data["text"]


def test_a_voice_is_listed_under_the_language_in_its_name(tmp_path, tones):
    names = "jp-ken", "in-sam", "de-anna", "my-own"
    for name in names:
        shutil.copy(tones / "a.wav", tmp_path / f"{name}.wav")
    with staged(voices=tmp_path) as stage, WyomingClient(stage.wyoming) as client:
        client.send(Describe())
        languages = {voice.name: voice.languages for voice in Info.from_event(client.until("info")[0]).tts[0].voices}
    assert [languages[name] for name in names] == [["ja"], ["en"], ["de"], ["en", "zh"]]


def test_no_list_of_voices_is_given_while_the_model_loads():
    with staged(warm=False) as stage, WyomingClient(stage.wyoming) as client:
        client.send(Describe())
        assert [event.data["code"] for event in client] == ["unavailable"]


def test_beyond_loopback_a_key_is_not_enough():
    with pytest.raises(SetupError, match="--allow_anonymous"):
        HttpSettings(host="0.0.0.0", api_key=("secret",), wyoming_port=10200).check_wyoming()
    HttpSettings(host="0.0.0.0", api_key=("secret",), wyoming_port=10200, allow_anonymous=True).check_wyoming()
