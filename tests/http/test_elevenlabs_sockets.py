"""ElevenLabs' sockets, in the ways that their SDK, LiveKit and Pipecat use them."""

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from tests.http.elevenlabs_client import CLOSE_SOCKET, audio, finals, talking
from tests.http.sound import decoded, runs, said
from tests.http.stage import Stage
from tests.http.test_compatible import TUNED, last_job
from workerpool.http.elevenlabs.sockets import MAX_CONTEXTS
from workerpool.messages import Audio, Failed
from workerpool.units import FRAME_SAMPLES

OPEN, FLUSH, CLOSE = {"text": " "}, {"flush": True}, {"close_context": True}
AUTO = "output_format=pcm_24000&auto_mode=true"


@pytest.fixture(scope="module")
def stage():
    with Stage(prompted=False, capabilities=TUNED) as stage:
        yield stage


@pytest.fixture
def prompted():
    with Stage() as stage:
        yield stage


@pytest.mark.parametrize(("name", "format"), [("mp3_22050_32", "mp3"), ("opus_48000_64", "opus"), ("wav_16000", "wav")])
def test_a_text_in_pieces_is_one_stream(daemon, name, format):
    with talking(daemon, "stream-input", "b", f"output_format={name}") as talk:
        talk.send(OPEN, {"text": "One is he"}, {"text": "re. Two "}, OPEN, {"text": "too"}, {"text": ""})
        messages = list(talk)
    assert (said(audio(messages), format), talk.socket.close_code) == ("One is here. Two too", 1000)
    assert (messages[-1]["isFinal"], messages[-1]["audio"], len(finals(messages))) == (True, None, 1)
    assert audio(messages).count(b"RIFF") + audio(messages).count(b"OpusHead") == (format != "mp3")


def test_contexts_speak_side_by_side(daemon):
    with talking(daemon, voice="c", query=AUTO) as talk:
        for context in "xy":
            talk.send(OPEN, {"text": f"I am {context}"}, {"text": ""}, {"text": "No space"}, context_id=context)
        talk.send({"text": ""})
        for context in "xy":
            talk.send(FLUSH, CLOSE, context_id=context)
        talk.send(CLOSE_SOCKET)
        messages = list(talk)
    assert [runs(audio(messages, name)) for name in "xy"] == [[("c", f"I am {name} No space")] for name in "xy"]
    assert (sorted(finals(messages)), talk.socket.close_code) == (["x", "y"], 1000)


@pytest.mark.parametrize(("sync", "second_start"), [("true", 133), ("false", 0)])
def test_times_count_from_the_context_or_from_the_last_message(stage, sync, second_start):
    with talking(stage, query=f"{AUTO}&sync_alignment={sync}") as talk:
        talk.send({"text": "Hi."}, {"text": "Go\ton."}, {"text": "😀"}, FLUSH, CLOSE)
        timed = [message for message in talk.until("isFinal") if message["alignment"]]
    assert all(message["alignment"] == message["normalizedAlignment"] for message in timed)
    alignments = [message["alignment"] for message in timed]
    assert ["".join(one["chars"]) for one in alignments] == ["Hi. ", "Go on. ", "😀 "]
    assert [sum(one["charDurationsMs"]) for one in alignments] == [133, 133, 100]
    assert [one["charStartTimesMs"][0] for one in alignments[:2]] == [0, second_start]


@pytest.mark.parametrize("ending", [[CLOSE], [FLUSH, CLOSE, CLOSE]], ids=["while writing", "after the text"])
def test_an_interruption_frees_the_worker_and_the_next_turn_is_spoken(prompted, ending):
    with talking(prompted, query="output_format=mp3_22050_32&auto_mode=true") as talk:
        talk.send({"text": "A long one."}, context_id="x")
        prompted.begin(job := prompted.job(), frames=3)
        talk.until("audio")
        talk.send(*ending, context_id="x")
        prompted.await_cancel(job)
        assert finals(talk.until("isFinal")) == ["x"]
        talk.send({"text": "Next."}, FLUSH, CLOSE, context_id="y")
        prompted.begin(job := prompted.job())
        prompted.end(job)
        assert audio(talk.until("isFinal"), "y") and job.turns[0].text == "Next."


def test_closing_speaks_only_what_was_flushed_and_an_id_can_be_used_again(daemon):
    with talking(daemon, voice="a") as talk:
        talk.send({"text": "Kept"}, FLUSH, {"text": "Dropped"}, CLOSE, {"text": "New"}, FLUSH, CLOSE, context_id="x")
        turns = [talk.until("isFinal") for _ in range(2)]
    assert [said(audio(turn, "x"), "pcm") for turn in turns] == ["Kept", "New"]


@pytest.mark.parametrize("name", ["mp3_22050_32", "mp3_44100_192", "opus_48000_32", "wav_8000"])
def test_a_flush_delivers_the_last_milliseconds(prompted, name):
    beep = (np.sin(np.arange(FRAME_SAMPLES) / 4) * 16000 * (np.arange(FRAME_SAMPLES) > 2900)).astype("<i2")
    with talking(prompted, "stream-input", query=f"output_format={name}") as talk:
        talk.send({"text": "Hi", "flush": True})
        prompted.begin(job := prompted.job(), frames=2)
        prompted.say(Audio(job.id, beep.tobytes()))
        prompted.end(job)
        messages = talk.until("alignment") + talk.until("audio")
    samples, _ = decoded(audio(messages), name.partition("_")[0])
    assert np.abs(samples).max() / (32768 if samples.dtype == np.int16 else 1) > 0.3


def test_the_model_and_the_settings_reach_the_job(stage):
    with talking(stage, query="model_id=poet&seed=7") as talk:
        talk.send(OPEN | {"voice_settings": {"speed": 1.2}}, {"text": "Hi."}, FLUSH, CLOSE)
        talk.until("isFinal")
        assert (last_job(stage).lora, last_job(stage).seed, last_job(stage).speed) == ("poet", 7, 1.2)
        talk.send({"text": "Hi."}, FLUSH, CLOSE)
        talk.until("isFinal")
        assert last_job(stage).speed == 1


@pytest.mark.parametrize("opening", [OPEN, {}], ids=["a space", "no text"])
def test_a_context_keeps_the_settings_that_a_later_message_leaves_out(stage, opening):
    with talking(stage) as talk:
        talk.send(opening | {"model_id": "poet"}, {"text": "Hi.", "voice_settings": {"speed": 1.2}}, FLUSH, CLOSE)
        talk.until("isFinal")
    assert (last_job(stage).lora, last_job(stage).speed) == ("poet", 1.2)


def test_another_voice_is_refused_in_a_message_with_no_text(stage):
    with talking(stage) as talk:
        talk.send({"voice_id": "oak"}, {"text": "Hi."}, FLUSH, CLOSE_SOCKET)
        assert ["voice_id" in message.get("error", "") for message in talk] == [True]


@pytest.mark.parametrize("route", ["stream-input", "multi-stream-input"])
def test_mistakes_are_refused_before_any_speech(stage, route):
    for mistake in {"voice": "nobody"}, {"query": "output_format=ogg"}, {"query": "ref_audio=x"}:
        with pytest.raises(InvalidStatus, match="400"), talking(stage, route, **mistake):
            pass
    with talking(stage, route) as talk:
        talk.send({"text": "Hi.", "flush": True, "ref_audio": "x"})
        [message] = talk
    assert "ref_audio" in message["error"] and talk.socket.close_code == 1008


def test_a_failure_is_never_a_normal_end_of_the_only_text(prompted):
    with talking(prompted, "stream-input") as talk:
        talk.send({"text": "One. Two."}, {"text": ""})
        prompted.say(Failed(prompted.job().id, "It broke."))
        assert [message.get("code") for message in talk] == ["engine_error"]
    assert talk.socket.close_code == 1011


def test_a_failure_silences_only_its_own_context(prompted):
    with talking(prompted) as talk:
        talk.send({"text": "One."}, FLUSH, {"text": "Two."}, FLUSH, context_id="x")
        prompted.say(Failed(prompted.job().id, "It broke."))
        assert [(one["contextId"], one["code"]) for one in talk.until("error")] == [("x", "engine_error")]
        talk.send({"text": "Three."}, FLUSH, CLOSE, context_id="x")
        assert finals(talk.until("isFinal")) == ["x"]
        talk.send({"text": "Four."}, FLUSH, context_id="y")
        assert prompted.job().turns[0].text == "Four."


def test_contexts_that_are_never_closed_make_room(stage):
    with talking(stage) as talk:
        for number in range(MAX_CONTEXTS + 2):
            talk.send({"text": "Hi."}, FLUSH, context_id=str(number))
            assert audio(talk.until("alignment"), str(number))


def test_too_many_busy_contexts_close_the_socket(stage):
    with talking(stage) as talk:
        talk.send(*({"text": "Unfinished", "context_id": str(number)} for number in range(MAX_CONTEXTS + 1)))
        assert [message["code"] for message in talk] == ["too_large"]


def test_a_drain_finishes_what_was_flushed(prompted):
    with talking(prompted) as talk:
        talk.send({"text": "Hi."}, FLUSH, CLOSE)
        prompted.begin(job := prompted.job())
        prompted.drain()
        prompted.end(job)
        messages = list(talk)
    assert (len(audio(messages)), finals(messages), talk.socket.close_code) == (2 * FRAME_SAMPLES, [None], 1001)
    assert prompted.drained() is None
