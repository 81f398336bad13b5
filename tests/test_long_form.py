"""Scripts that are longer than the context, on a checkpoint whose context is small."""

import base64

import numpy as np
import pytest

from tests.http.sound import said
from tests.long_form import dialogue, script_of, with_context
from tests.support import TONES, Daemon, heard
from tools.parity_cases import snr

CONTEXT = 1_600
TURNS = dialogue(1_500)


@pytest.fixture(scope="module")
def cramped(tones, tmp_path_factory):
    model = with_context(CONTEXT, tmp_path_factory.mktemp("cramped") / "checkpoint")
    with Daemon("--voices", tones, "--batch_per_worker", 2, model=model) as running:
        yield running


def test_four_speakers_read_back_whole_over_several_generations(cramped):
    script = script_of(TURNS)
    assert len(script) > CONTEXT  # With its audio, it needs over two contexts.
    assert {voice for voice, _ in TURNS} == set(TONES)
    [take] = cramped.tts(script, voice=list(TONES), response="json").json["takes"]
    assert heard(base64.b64decode(take["audio"])) == TURNS
    assert take["finish_reason"] == "stop"
    segments = take["segments"]
    assert "\n".join(f"{segment['speaker']}: {segment['text']}" for segment in segments) == script
    times = [0, *(time for segment in segments for time in (segment["start"], segment["end"])), take["duration"]]
    assert times[::2] == pytest.approx(times[1::2])


def test_one_endless_turn_is_cut_and_keeps_its_voice(cramped):
    text = " ".join(f"word{letter}" for letter in "abcdefghij" * 14)
    assert 2 * len(text) > CONTEXT
    assert heard(cramped.tts(text, voice="c").body) == [("c", text)]


def test_a_limit_in_a_later_generation_is_reported(cramped):
    reply = cramped.tts("One. [pause 0.4s] Two and three.", voice="a", max_seconds=1.6)
    assert (reply.headers["X-Finish-Reason"], heard(reply.body)) == ("length", [("a", "One. Two")])


def test_a_turn_that_may_not_be_cut_and_cannot_fit_is_refused(cramped):
    reply = cramped.tts("word " * 300, normalize=False)
    assert (reply.status, "Split" in reply.json["error"]["message"]) == (400, True)


def test_a_pause_is_exact_silence_and_what_follows_has_another_seed(daemon):
    whole, stream = (daemon.tts("Go. [pause 1.5s] Go.", format="pcm", stream=stream).body for stream in (False, True))
    size = 4 * 6400
    first, silence, second = stream[:size], stream[size:-size], stream[-size:]
    assert (first, silence) == (daemon.tts("Go.", format="pcm").body, bytes(72_000))
    assert (said(second, "pcm"), second != first) == ("Go.", True)
    assert snr(np.frombuffer(stream, "<i2"), np.frombuffer(whole, "<i2")) > 60
