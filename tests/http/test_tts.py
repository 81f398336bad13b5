"""POST /tts on the real engine."""

import base64
import io
import json
import wave
from urllib.parse import quote, urlencode

import numpy as np
import pytest
import regex

from tests.http.sound import decoded, said
from tests.http.stage import multipart, problem
from tests.support import FIXTURES, heard, until

CASES = [case for name in ("scripts.json", "pasted.json") for case in json.loads((FIXTURES / name).read_text())]
TEXT = "Café & 50% more, to the end."


def words(text):
    return regex.findall(r"[\p{L}\p{M}\p{N}]+", text)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_script_cases(daemon, case):
    reply = daemon.tts(case["text"], voice=case["voice"])
    if "status" in case:
        problem(reply, case["status"])
        return
    assert reply.headers["X-Finish-Reason"] == "stop"
    spoken = heard(reply.body)
    assert [(voice, words(text)) for voice, text in spoken] == [(voice, words(text)) for voice, text in case["says"]]
    whole = " ".join(text for _, text in spoken)
    assert all(piece in whole for piece in case.get("has", []))
    assert not any(piece in whole for piece in case.get("never", []))
    if "silence" in case:
        sounding = np.flatnonzero(decoded(reply.body, "wav")[0])
        assert np.diff(sounding).max() / 24000 == pytest.approx(case["silence"], abs=0.05)


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/tts?" + urlencode({"text": TEXT, "voice": "b"}), None, {}),
        ("/tts", urlencode({"text": TEXT, "voice": "b"}).encode(), {}),
        ("/tts", json.dumps({"text": TEXT, "voice": "b"}).encode(), {}),  # As `curl -d` labels it.
        ("/tts", *multipart(text=TEXT.encode(), voice=b"b")),
        ("/tts?voice=b", {"text": TEXT}, {}),
        ("/tts?voice=b", TEXT.encode(), {"Content-Type": "text/plain"}),
        ("/tts?voice=b", TEXT.encode("utf-16"), {"Content-Type": "text/plain"}),
        ("/tts?voice=b", TEXT.encode("latin-1"), {"Content-Type": "text/plain; charset=iso-8859-1"}),
    ],
    ids=["query", "form", "json as form", "multipart", "json and query", "text", "utf-16", "charset"],
)
def test_options_come_from_anywhere(daemon, path, body, headers):
    assert heard(daemon.call(path, body, headers, "POST").body) == [("b", TEXT)]


def test_a_repeated_voice_is_a_list(daemon):
    reply = daemon.call("/tts?voice=c&voice=b&text=" + quote("Speaker 1: Hi.\nSpeaker 2: Yo."), method="POST")
    assert heard(reply.body) == [("c", "Hi."), ("b", "Yo.")]


def test_a_whole_reply_has_its_true_length_and_its_figures(daemon):
    # More audio than the worker's pipe holds, so the front cannot hear of its start and its end at once.
    reply = daemon.tts("Hello, for longer than a pipe.", seed=7)
    with wave.open(io.BytesIO(reply.body)) as file:
        assert file.getparams()[:4] == (1, 2, 24000, 31 * 3200)
    headers = reply.headers
    assert (headers["Content-Type"], int(headers["Content-Length"])) == ("audio/wav", len(reply.body))
    assert (headers["X-Seed"], headers["X-Audio-Duration"]) == ("7", "4.133")
    assert 0 <= int(headers["X-Queue-Ms"]) + int(headers["X-Prefill-Ms"]) <= int(headers["X-TTFB-Ms"]) + 1
    assert float(headers["X-Gen-Time"]) > 0
    assert daemon.log.count(f"request={headers['X-Request-Id']} outcome=done") == 1


def test_streamed_pcm_equals_whole_pcm(daemon):
    whole, streamed = (daemon.tts(TEXT, format="pcm", stream=stream) for stream in (False, True))
    assert said(whole.body, "pcm") == TEXT
    assert streamed.body == whole.body
    assert {"X-Request-Id", "X-Seed", "X-TTFB-Ms", "X-Queue-Ms", "X-Prefill-Ms"} <= set(streamed.headers)


def test_a_streamed_wav_opens_with_the_wave_module(daemon):
    body = daemon.tts("Hi.", stream=True).body
    assert body[4:8] == body[40:44] == b"\xff" * 4
    with wave.open(io.BytesIO(body)) as file:
        assert said(file.readframes(10**6), "pcm") == "Hi."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", ["wav", "mp3", "opus", "aac", "flac", "mulaw"])
def test_every_format_reads_back(daemon, format, stream):
    assert said(daemon.tts(TEXT, format=format, stream=stream).body, format) == TEXT


@pytest.mark.parametrize("stream", [False, True])
def test_rate_and_speed(daemon, stream):
    samples, rate = decoded(daemon.tts("Twelve bytes", sample_rate=16000, speed=2, stream=stream).body, "wav")
    assert (rate, len(samples) / rate) == (16000, pytest.approx(13 / 7.5 / 2, abs=0.03))


@pytest.mark.parametrize("stream", [False, True])
def test_the_callers_own_limit_ends_cleanly(daemon, stream):
    reply = daemon.tts("Hello there.", max_seconds=0.8, stream=stream)
    assert said(reply.body) == "Hello"
    assert reply.headers["X-Finish-Reason"] == (None if stream else "length")


def test_takes_as_json(daemon):
    script, voice = 'Ann: Say {"audio":"x"}.\nBob: No.', {"Ann": "a", "Bob": "b"}
    reply = daemon.tts(script, voice=voice, n=3, seed=2**32 - 2, response="json")
    body = reply.json
    assert body["request_id"] == reply.headers["X-Request-Id"]
    assert [take["seed"] for take in body["takes"]] == [2**32 - 2, 2**32 - 1, 0]
    assert body["stats"]["audio_duration"] == pytest.approx(sum(take["duration"] for take in body["takes"]))
    assert len({take["audio"] for take in body["takes"]}) == 3
    for take in body["takes"]:
        assert heard(base64.b64decode(take["audio"], validate=True)) == [("a", 'Say {"audio":"x"}.'), ("b", "No.")]
        assert take["finish_reason"] == "stop"
        assert [(s["speaker"], s["text"]) for s in take["segments"]] == [("Ann", 'Say {"audio":"x"}.'), ("Bob", "No.")]
        assert take["segments"][-1]["end"] == pytest.approx(take["duration"])


def test_a_drawn_seed_can_be_used_again(daemon):
    drawn = daemon.tts("Hi.", seed=-1)
    assert daemon.tts("Hi.", seed=int(drawn.headers["X-Seed"])).body == drawn.body


def test_users_text_is_never_logged(daemon):
    secret = "Zanzibar"
    replies = [
        daemon.call(f"/tts?text={secret}", method="POST"),
        daemon.call(f"/tts?text=x&{secret}=1", method="POST"),
        daemon.tts(f"{secret}: a\nB: b\nC: c", voice="a,b"),
        daemon.call(f"/{secret}"),
    ]
    assert [reply.status for reply in replies] == [200, 400, 400, 404]
    problem(daemon.call("/tts?text=" + secret * 40_000, method="POST"), 413)
    until(lambda: all(daemon.log.count(reply.headers["X-Request-Id"]) == 1 for reply in replies))
    assert secret not in daemon.log


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("more", "count"), [("", "0"), ("\nZoë: So.", "1")])
def test_an_audio_reply_counts_its_warnings(daemon, stream, more, count):
    reply = daemon.tts(f"Ann: Hi.\nBo: No.{more}", voice={"Ann": "a", "Bo": "b"}, stream=stream)
    assert reply.headers["X-Warning-Count"] == count
