"""Whatever a route is sent, it answers: never with a 500, and never with a status that a client would retry."""

import contextlib
import http.client
import json
import socket
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.http.elevenlabs_client import CLOSE_SOCKET, talking
from tests.http.socket_client import CANCEL, DONE, config, converse, events, text
from tests.http.stage import UPGRADE, Stage, multipart, problem
from tests.http.test_voices import recording
from workerpool.http.elevenlabs.options import OUR_OPTIONS, OUTPUT_FORMATS
from workerpool.options import Options

fuzz = settings(max_examples=200, derandomize=True, deadline=None)

SPEECH = "/v1/text-to-speech/ivy"
SPEECH_ROUTES = ["", "/stream", "/with-timestamps", "/stream/with-timestamps"]
SOCKETS = ["/v1/audio/speech/stream", "/v1/realtime", f"{SPEECH}/stream-input", f"{SPEECH}/multi-stream-input"]
ROUTES = [
    *("/tts", "/v1/audio/speech", "/v1/audio/speech/stream", "/v1/audio/voices", "/v1/audio/voices/x"),
    *("/v1/models", "/v1/audio/models", "/health", "/ready", "/metrics", "/openapi.json", "/", "/static/x"),
    *("/v1/voices", "/v1/voices/", "/v2/voices?search=", "/v1/requests", "/v1/requests/x", "/v1/text-to-speech/"),
    *(SPEECH + route for route in SPEECH_ROUTES),
    *SOCKETS[1:],
]
characters = st.text(st.characters(exclude_categories=()) | st.sampled_from('a1 \n:[]{},"\0'), max_size=12)
scripts = st.lists(
    characters
    | st.sampled_from(["Speaker 1:", "\nSpeaker 0:", "\nAnn:", "\n[2]", "[pause 0.1s]", "<|endoftext|>", "Hi. "]),
    max_size=4,
).map("".join)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | characters,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(characters | st.just("id"), inner, max_size=3),
    max_leaves=4,
)
plausible = st.fixed_dictionaries(
    {"text": scripts},
    optional={
        "voice": st.sampled_from(["ivy", "", "ivy,oak", ["oak"], [], {}, {"Ann": "oak"}, {"id": "ivy"}]),
        "seed": st.integers(-1, 2**32 - 1),
        "cfg_scale": st.floats(0, 10),
        "ddpm_steps": st.integers(1, 3),
        "format": st.sampled_from(["wav", "pcm", "mp3", "opus", "aac", "flac", "mulaw", "alaw"]),
        "sample_rate": st.sampled_from([8000, 8001, 44100, 48000]),
        "stream": st.booleans(),
        "speed": st.floats(0.25, 4),
        "max_seconds": st.floats(0.134, 2),
        "normalize": st.booleans(),
        "response": st.sampled_from(["audio", "json"]),
    },
)
names = st.sampled_from([*Options.__struct_fields__, "input", "response_format", "stream_format", "session", "model"])
options = st.builds(dict.__or__, plausible, st.dictionaries(names | characters, anything, max_size=2))
header_values = st.text(st.characters(min_codepoint=32, max_codepoint=255, exclude_characters="\x7f"), max_size=12)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Stage(prompted=False, voices=tmp_path_factory.mktemp("fuzzed"), cors_origin=("*",)) as stage:
        yield stage


def check(reply):
    if reply.status not in (200, 204):
        assert reply.status in (400, 403, 404, 405, 413), reply.body
        problem(reply, reply.status)


def as_bytes(value):
    return (value if isinstance(value, str) else json.dumps(value)).encode(errors="surrogatepass")


@settings(fuzz, max_examples=40)
@given(plausible, st.sampled_from(ROUTES[:2]))
def test_odd_scripts_on_the_real_engine(daemon, values, path):
    check(daemon.call(path, values | {"max_seconds": values.get("max_seconds", 2)}))


@settings(fuzz, max_examples=400)
@given(options, st.sampled_from(["json", "openai", "query", "form", "multipart"]))
def test_any_options(stage, values, way):
    form = urlencode({as_bytes(name): as_bytes(value) for name, value in values.items()})
    fields = {quote(as_bytes(name)): as_bytes(value) for name, value in values.items()}
    arguments = {
        "json": ("/tts", values),
        "openai": ("/v1/audio/speech", values),
        "query": (f"/tts?{form}", b""),
        "form": ("/tts", form.encode()),
        "multipart": ("/tts", *multipart(**fields)),
    }
    check(stage.call(*arguments[way]))


@settings(fuzz, max_examples=500)
@given(
    st.sampled_from(ROUTES),
    st.sampled_from(["POST", "GET", "DELETE", "OPTIONS", "PUT"]),
    st.just(b"") | st.binary(max_size=6),
    st.lists(
        st.binary(max_size=8)
        | st.sampled_from(
            [b"--b\r\n", b"\r\n", b"\r\n--b--", b"Content-Disposition: form-data; name=text", b"{", b"="]
        ),
        max_size=8,
    ),
    st.sampled_from(["", "application/json", "text/plain; charset=", "multipart/form-data; boundary=b", "text/"]),
    st.dictionaries(
        st.sampled_from(
            [
                *("Content-Type", "Content-Encoding", "Origin", "Host", "Authorization", "Expect", "traceparent"),
                *("Upgrade", "xi-api-key", "Access-Control-Request-Method", "Access-Control-Request-Headers"),
            ]
        ),
        header_values,
        max_size=3,
    ),
)
def test_any_body_and_headers(stage, path, method, tail, body, kind, headers):
    headers["Content-Type"] = kind + headers.get("Content-Type", "")
    check(stage.call(path + quote(tail), b"".join(body), headers, method))


@settings(fuzz, max_examples=80)
@given(st.sampled_from(SOCKETS), st.sampled_from(list(UPGRADE)), header_values)
def test_any_handshake(stage, path, name, value):
    client = http.client.HTTPConnection("127.0.0.1", stage.port, timeout=60)
    with contextlib.closing(client):
        client.request("GET", path, headers=UPGRADE | {name: value})
        assert client.getresponse().status in (101, 400)


@settings(fuzz, max_examples=40)
@given(characters, characters, st.integers(0, 10**5) | st.none(), st.binary(max_size=4), st.integers(0, 44))
def test_any_upload(stage, name, consent, length, damage, at):
    sample = bytearray(recording("a")[:length])
    sample[at : at + len(damage)] = damage
    form = multipart(name=as_bytes(name), consent=as_bytes(consent), audio_sample=bytes(sample))
    check(stage.call("/v1/audio/voices", *form))
    check(stage.call(f"/v1/audio/voices/{quote(as_bytes(name), safe='')}", method="DELETE"))


@fuzz
@given(
    st.just({}) | options,
    st.lists(
        st.builds(text, scripts | anything)
        | st.just(CANCEL)
        | st.builds(lambda kind: {"type": kind}, anything)
        | st.builds(json.dumps, anything),
        max_size=6,
    ),
)
def test_any_conversation(stage, values, messages):
    items = converse(stage, values | config(), *messages, DONE)
    assert items[-1]["type"] in ("session.done", "error")
    assert {event["error"]["type"] for event in events(items, "error")} <= {"invalid_request_error"}


@fuzz
@given(
    st.sampled_from([b"", b"POST /tts?text=", b"GET /", b"GET http://", b"GET / HTTP/1.1\r\n"]), st.binary(max_size=12)
)
def test_any_bytes_on_the_socket(stage, start, junk):
    with socket.create_connection(("127.0.0.1", stage.port), timeout=60) as client:
        client.sendall(start + junk + b" HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert client.makefile("rb").read(12)[9:] in (b"200", b"400", b"404", b"405")


their_names = st.sampled_from(
    [
        *OUR_OPTIONS,
        *("text", "voice", "ref_audio", "model_id", "output_format", "voice_settings", "auto_mode", "sync_alignment"),
        *("context_id", "flush", "close_context", "close_socket"),
    ]
)
their_mistakes = st.just({}) | st.dictionaries(their_names, anything, max_size=2)
their_settings = st.fixed_dictionaries({}, optional={"speed": st.floats(0.25, 4) | anything})
their_formats = st.sampled_from(list(OUTPUT_FORMATS))


def query_of(values):
    return urlencode({name: as_bytes(value) for name, value in values.items()})


@fuzz
@given(st.sampled_from(SPEECH_ROUTES), their_formats, scripts, st.none() | their_settings, their_mistakes)
def test_any_elevenlabs_body(stage, route, output_format, script, voice_settings, mistakes):
    body = {"text": script, "voice_settings": voice_settings} | mistakes
    check(stage.call(f"{SPEECH}{route}?output_format={output_format}", body))


@fuzz
@given(st.just("ivy") | characters, st.sampled_from([*SPEECH_ROUTES, "/stream-input"]), their_mistakes)
def test_any_elevenlabs_address(stage, voice, route, query):
    path = f"/v1/text-to-speech/{quote(as_bytes(voice), safe='')}{route}?{query_of(query)}"
    check(stage.call(path, None if route == "/stream-input" else {"text": "Hi."}))


their_messages = st.fixed_dictionaries(
    {"context_id": st.sampled_from(["x", "y"])},
    optional={
        "text": st.sampled_from(["", " ", "Hi. "]) | scripts,
        "flush": st.booleans(),
        "close_context": st.booleans(),
        "voice_settings": st.sampled_from([None, {}, {"speed": 2}]),
    },
)


@settings(fuzz, max_examples=120)
@given(
    st.sampled_from(["stream-input", "multi-stream-input"]),
    st.fixed_dictionaries({"output_format": their_formats, "auto_mode": st.booleans()}),
    st.lists(their_messages, max_size=6),
    st.lists(their_mistakes | st.builds(json.dumps, anything) | st.binary(max_size=4), max_size=2),
)
def test_any_elevenlabs_conversation(stage, route, query, messages, odd_ones):
    with talking(stage, route, query=query_of(query)) as talk:
        talk.send(*messages[:3], *odd_ones, *messages[3:], CLOSE_SOCKET | {"text": ""})
        codes = {message["code"] for message in talk if "error" in message}
    assert codes <= {"invalid_request"}
    assert talk.socket.close_code in ((1000, 1008) if codes else (1000,))
