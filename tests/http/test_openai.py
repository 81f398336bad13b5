"""The official client against the real engine."""

import asyncio
import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import soundfile

from tests.http.sound import runs, said
from tests.http.stage import Stage
from workerpool.messages import Accepted, Failed

TEXT = "Every word, the last one too"
FORMATS = ["mp3", "opus", "aac", "flac", "wav", "pcm"]


@pytest.fixture
def client(daemon):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("format", FORMATS)
def test_sync(client, format):
    reply = client.audio.speech.create(model="tts-1", voice="alloy", input=TEXT, response_format=format)
    assert said(reply.content, format) == TEXT


def test_async_streams_at_once(daemon):
    async def speak(client, format):
        create = client.audio.speech.with_streaming_response.create
        async with create(model="any", voice="b", input=f"{TEXT} {format}", response_format=format) as reply:
            assert ("Content-Length" in reply.headers) == (format == "flac")
            return b"".join([chunk async for chunk in reply.iter_bytes()])

    async def speak_all():
        async with openai.AsyncOpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as client:
            return await asyncio.gather(*(speak(client, format) for format in FORMATS))

    assert list(map(said, asyncio.run(speak_all()), FORMATS)) == [f"{TEXT} {format}" for format in FORMATS]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
def test_stream_is_honoured(client, format, stream):
    reply = client.audio.speech.create(
        model="x", voice="a", input="Hi.", response_format=format, extra_body={"stream": stream}
    )
    assert ("Content-Length" in reply.response.headers, said(reply.content, format)) == (not stream, "Hi.")


@pytest.mark.parametrize(("format", "options"), [("flac", {}), ("wav", {"stream": False})])
def test_a_saved_file_has_its_length(client, format, options):
    reply = client.audio.speech.create(model="x", voice="a", input=TEXT, response_format=format, extra_body=options)
    samples, rate = soundfile.read(io.BytesIO(reply.content))
    assert len(samples) / rate == pytest.approx(float(reply.response.headers["X-Audio-Duration"]), abs=0.001)
    assert b"\xff\xff\xff\xff" not in reply.content[:44]


@pytest.mark.parametrize("fault", ["engine", "crashes", "loading"])
def test_the_sdk_sends_again_only_what_may_then_work(fault, monkeypatch):
    monkeypatch.setattr(openai.OpenAI, "_calculate_retry_timeout", lambda *_, **__: 0)
    sent = []
    with (
        Stage(warm=fault != "loading") as stage,
        openai.DefaultHttpxClient(event_hooks={"request": [sent.append]}) as http,
        ThreadPoolExecutor() as threads,
    ):
        client = openai.OpenAI(base_url=f"{stage.url}/v1", api_key="none", http_client=http, timeout=30)
        call = threads.submit(client.audio.speech.create, model="x", voice="alloy", input="Hi.")
        if fault == "engine":
            stage.say(Failed(stage.job().id, "It broke."))
        elif fault == "crashes":
            stage.say(Accepted(stage.job().id))
            stage.crash()
            stage.say(Accepted(stage.job().id))
            stage.crash()
        assert isinstance(call.exception(), openai.InternalServerError)
    assert len(sent) == (3 if fault == "loading" else 1)


def test_defaults_and_extras(client):
    reply = client.audio.speech.create(
        model="x", voice="a", input="Hi.", instructions="Whisper.", extra_body={"seed": 9, "stream": False, "mood": 1}
    )
    assert (reply.response.headers["Content-Type"], reply.response.headers["X-Seed"]) == ("audio/mpeg", "9")
    assert said(reply.content, "mp3") == "Hi."


def test_a_voice_by_id(client):
    reply = client.audio.speech.create(model="x", voice={"id": "c"}, input="Hi.", response_format="pcm")
    assert runs(reply.content) == [("c", "Hi.")]


@pytest.mark.parametrize(("limit", "text", "reason"), [(None, "Hello there.", "stop"), (0.8, "Hello", "length")])
def test_server_sent_events(client, limit, text, reason):
    create = client.audio.speech.with_streaming_response.create
    with create(
        model="x", voice="a", input="Hello there.", stream_format="sse", extra_body={"max_seconds": limit}
    ) as r:
        assert r.headers["Content-Type"] == "text/event-stream"
        *deltas, done = [json.loads(line.removeprefix("data: ")) for line in r.iter_lines() if line]
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    assert said(b"".join(base64.b64decode(delta["audio"]) for delta in deltas), "mp3") == text
    usage = done["usage"]
    assert (done["type"], done["finish_reason"], usage["output_tokens"]) == ("speech.audio.done", reason, len(text) + 1)
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"] > usage["output_tokens"]


@pytest.mark.parametrize(
    "mistake",
    [{"input": " \n"}, {"input": 5}, {"voice": "nobody"}, {"response_format": "ogg"}, {"stream_format": ["sse"]}],
    ids=str,
)
def test_a_mistake_names_openais_field(client, mistake):
    with pytest.raises(openai.BadRequestError) as raised:
        client.audio.speech.create(**{"model": "x", "voice": "a", "input": "Hi."} | mistake)
    assert [raised.value.param] == list(mistake)


def test_the_lists(client, daemon):
    assert [model.id for model in client.models.list()] == ["checkpoint"]
    assert daemon.call("/v1/audio/models").json == {"models": [{"id": "checkpoint"}]}
    assert {"id": "a", "name": "a"} in daemon.call("/v1/audio/voices").json["voices"]
