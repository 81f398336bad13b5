"""The Realtime model through HTTP, on the checkpoint whose audio spells what was said."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.long_form import dialogue, script_of
from tests.support import REALTIME_READBACK, REALTIME_VOICES, TONES, Daemon, heard

VOICES = {name: f"hz{hz}" for name, hz in TONES.items()}


@pytest.fixture(scope="module")
def realtime():
    with Daemon("--voices", REALTIME_VOICES, model=REALTIME_READBACK) as running:
        yield running


def test_32_callers_at_once_each_get_their_own_words_and_voice(realtime):
    def call(number):
        text, voice = f"Caller {number} says {'ha' * (number % 7)}.", "abcd"[number % 4]
        reply = realtime.tts(text, voice=VOICES[voice], ddpm_steps=1 + number % 6, seed=number, stream=number % 3 == 0)
        return heard(reply.body), [(voice, text)]

    with ThreadPoolExecutor(32) as threads:
        for got, wanted in threads.map(call, range(32)):
            assert got == wanted


@pytest.mark.parametrize("stream", [False, True])
def test_a_dialogue_of_four_reads_back_in_order(realtime, stream):
    turns = dialogue(500)
    assert {voice for voice, _ in turns} == set(TONES)
    assert heard(realtime.tts(script_of(turns), voice=list(VOICES.values()), stream=stream).body) == turns


def test_a_text_past_the_context_is_cut_between_sentences_and_reads_back_whole(realtime):
    text = " ".join(text for _, text in dialogue(3_900))
    assert len(text.encode()) > 3_713  # All that the context holds.
    [take] = realtime.tts(text, voice=VOICES["c"], ddpm_steps=1, response="json").json["takes"]
    assert (take["finish_reason"], heard(base64.b64decode(take["audio"]))) == ("stop", [("c", text)])
    said = [segment["text"] for segment in take["segments"]]
    assert (len(said), " ".join(said), said[0][-1]) == (2, text, ".")


def test_openais_route_speaks_with_the_models_own_defaults(realtime):
    body = {"input": "Hello there.", "voice": VOICES["b"], "response_format": "pcm"}
    stated = realtime.tts("Hello there.", voice=VOICES["b"], format="pcm", ddpm_steps=5, cfg_scale=1.5)
    assert realtime.call("/v1/audio/speech", body).body == stated.body
