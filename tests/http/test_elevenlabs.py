"""ElevenLabs' HTTP routes through their own SDK, on both model families."""

import base64
import http.client
import io
import itertools
import json
import typing

import av
import numpy as np
import pytest
import soundfile
from elevenlabs import ElevenLabs, VoiceSettings
from elevenlabs.core import ApiError
from elevenlabs.text_to_speech.types import TextToSpeechConvertRequestOutputFormat
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.http.sound import decoded, runs, said
from tests.http.stage import Stage, ask, problem, reply_to
from tests.support import REALTIME_READBACK, REALTIME_VOICES, Daemon
from tools.readback import frames_of, text_of
from workerpool.messages import Failed, Finished, Segment
from workerpool.units import FRAME_SAMPLES, FRAME_SECONDS

GEORGE = "JBFqnCBsd6RMkjVDRZzb"
TEXT = "Dr. Lee is in. Go on!"
SDK_FORMATS = typing.get_args(typing.get_args(TextToSpeechConvertRequestOutputFormat)[0])
TIMED = ["/with-timestamps", "/stream/with-timestamps"]


@pytest.fixture(scope="module")
def realtime():
    with Daemon("--voices", REALTIME_VOICES, "--voice", "hz200", model=REALTIME_READBACK, compiled=False) as running:
        yield running


@pytest.fixture(params=["daemon", "realtime"])
def family(request):
    """A client, and the name of the voice that reads back as b."""
    return sdk(request.getfixturevalue(request.param)), {"daemon": "b", "realtime": "hz400"}[request.param]


@pytest.fixture(scope="module")
def stage():
    with Stage(prompted=False) as stage:
        yield stage


def sdk(server):
    return ElevenLabs(base_url=server.url, api_key="none")


def timed(pieces, which="alignment"):
    """(character, start, end) from the objects of either timed route."""
    keys = "characters", "character_start_times_seconds", "character_end_times_seconds"
    return [one for piece in pieces if piece[which] for one in zip(*map(piece[which].get, keys), strict=True)]


def objects(reply):
    assert reply.status == 200, reply.body
    if reply.headers["Content-Type"] == "application/json":
        return [reply.json]
    return [json.loads(line) for line in reply.body.decode().splitlines()]


def test_whole_and_streamed_speech(family):
    client, voice = family
    for speak in client.text_to_speech.convert, client.text_to_speech.stream:
        assert said(b"".join(speak(voice, text=TEXT, model_id="eleven_flash_v2_5")), "mp3") == TEXT
        assert runs(b"".join(speak(voice, text=TEXT, output_format="pcm_24000"))) == [("b", TEXT)]
        assert runs(b"".join(speak(GEORGE, text=TEXT, output_format="pcm_24000"))) == [("a", TEXT)]


def test_the_sdks_socket(family):
    client, voice = family
    speech = client.text_to_speech
    speech._ws_base_url = speech._ws_base_url.replace("wss:", "ws:")  # The SDK always asks for TLS.
    pieces = iter(["Dr. Lee i", "s in. Go", " on!"])
    assert runs(b"".join(speech.convert_realtime(voice, text=pieces, output_format="pcm_24000"))) == [("b", TEXT)]


@pytest.mark.parametrize("streamed", [False, True])
def test_each_sentence_is_timed_by_the_model(family, streamed):
    (client, voice), text = family, "**Dr. Lee** is in. [pause 1s] Go on! 😀 Yes"
    speech, arguments = client.text_to_speech, {"voice_id": voice, "text": text, "output_format": "pcm_24000"}
    replies = speech.stream_with_timestamps(**arguments) if streamed else [speech.convert_with_timestamps(**arguments)]
    pieces = [reply.dict() for reply in replies]
    pcm = b"".join(base64.b64decode(piece["audio_base64"]) for piece in pieces)
    assert runs(pcm) == [("b", "Dr. Lee is in. Go on! Yes")]
    sent, cleaned = timed(pieces), timed(pieces, "normalized_alignment")
    assert "".join(one[0] for one in sent) == text
    assert "".join(one[0] for one in cleaned) == "Dr. Lee is in. Go on! Yes"
    heard = {chr(frame.byte): frame.start / 24000 for frame in frames_of(*decoded(pcm, "pcm"))}
    for characters, letter in itertools.product((sent, cleaned), "DLGY"):
        start = next(start for character, start, _ in characters if character == letter)
        assert -0.01 < heard[letter] - start < 2.1 * FRAME_SECONDS  # The checkpoints begin with a frame or two of lead.
    assert sent[-1][2] == cleaned[-1][2] == pytest.approx(len(pcm) / 48000, abs=0.001)


@pytest.mark.parametrize("output_format", [*SDK_FORMATS, "mp3_44100"])
def test_every_output_format(daemon, output_format):
    kind, rate, *kilobits = output_format.split("_")
    data = b"".join(sdk(daemon).text_to_speech.stream("a", text="Last word", output_format=output_format))
    samples, found = (
        (np.frombuffer(data, "<i2"), int(rate)) if kind == "pcm" else decoded(data, kind.replace("ulaw", "mulaw"))
    )
    assert (text_of(samples, found), found) == ("Last word", int(rate))
    if kilobits and kind == "mp3":
        with av.open(io.BytesIO(data)) as container:
            assert container.streams.audio[0].bit_rate == 1000 * int(kilobits[0])


def test_opus_follows_its_bit_rate_and_a_whole_wav_has_its_length(daemon):
    def speak(output_format):
        return b"".join(sdk(daemon).text_to_speech.convert("a", text=TEXT, output_format=output_format))

    assert len(speak("opus_48000_128")) > 2 * len(speak("opus_48000_32"))
    wav = speak("wav_16000")
    assert soundfile.info(io.BytesIO(wav)).frames == int.from_bytes(wav[40:44], "little") // 2


def test_speed_and_seed(daemon):
    reply = sdk(daemon).text_to_speech.with_raw_response.convert_with_timestamps(
        "a", text=TEXT, output_format="pcm_24000", seed=9, voice_settings=VoiceSettings(speed=2, stability=0.3)
    )
    seconds = (len(TEXT) + 1) * FRAME_SECONDS / 2
    assert reply.headers["x-seed"] == "9"
    assert len(base64.b64decode(reply.data.audio_base_64)) / 48000 == pytest.approx(seconds, abs=0.02)
    assert reply.data.alignment.character_end_times_seconds[-1] == pytest.approx(seconds, abs=0.001)


def test_the_lists(daemon):
    client = sdk(daemon)
    assert [(model.model_id, model.can_do_text_to_speech) for model in client.models.list()] == [("checkpoint", True)]
    assert [voice.voice_id for voice in client.voices.get_all().voices][:4] == ["a", "b", "c", "d"]
    found = client.voices.search(search="HAZ")
    assert ([voice.name for voice in found.voices], found.has_more, found.total_count) == (["hazel"], False, 1)
    assert (client.voices.get("c").name, client.voices.get(GEORGE).name) == ("c", "a")
    problem(daemon.call("/v1/voices/nobody"), 404)


@pytest.mark.parametrize("voice", ["nobody", "JBFqnCBsd6RMkjVDRZzc", " ", "ivy,oak", "[]"])
def test_any_other_voice_is_refused(stage, voice):
    with pytest.raises(ApiError) as raised:
        list(sdk(stage).text_to_speech.convert(voice, text="Hi."))
    assert (raised.value.status_code, raised.value.body["error"]["param"]) == (400, "voice")


def test_a_voice_of_the_library_wins_over_a_stock_id(tones, tmp_path):
    (tmp_path / f"{GEORGE}.wav").write_bytes((tones / "c.wav").read_bytes())
    with Stage(voices=tmp_path) as stage:
        waiting = ask(stage, f"/v1/text-to-speech/{GEORGE}", text="Hi.")
        assert [voice.name for voice in stage.job().voices] == [GEORGE]
        waiting.close()


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("?output_format=mp3_8000", {"text": "Hi."}, 400, "output_format"),
        ("?ref_audio=x", {"text": "Hi.", "ref_audio": None}, 400, "ref_audio"),
        ("", {"text": "Hi.", "voice": "oak"}, 400, "voice"),
        ("", {"text": 5}, 400, "text"),
        ("", {"text": "Hi.", "voice_settings": {"speed": 9}}, 400, "speed"),
        ("/with-timestamps", {"text": "Hi. " * 10_001}, 413, "text"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_names_its_field(stage, path, body, status, param):
    assert problem(stage.call(f"/v1/text-to-speech/ivy{path}", body), status)["param"] == param


@pytest.mark.parametrize("route", TIMED)
def test_a_sentence_keeps_its_time_when_the_models_marks_do_not_match(route):
    with Stage() as stage:
        waiting = ask(stage, f"/v1/text-to-speech/ivy{route}", text="Go. Go. Go. End")
        for frames, turns in (2, [None, None]), (4, [None, None]), (1, [0]), (2, [None, None]):
            job, size = stage.job(), frames * FRAME_SAMPLES // len(turns)
            stage.begin(job, frames)
            stage.say(Finished(job.id, "stop", [Segment(size * n, size * (n + 1), t) for n, t in enumerate(turns)]))
        characters = timed(objects(reply_to(waiting)))
    assert [round(start / FRAME_SECONDS, 1) for letter, start, _ in characters if letter.isupper()] == [0, 2, 6, 7]


def test_audio_leaves_before_its_times_and_a_failure_aborts_the_stream():
    with Stage() as stage:
        waiting = ask(stage, "/v1/text-to-speech/ivy/stream/with-timestamps?output_format=pcm_24000", text="Hi.")
        stage.begin(job := stage.job())
        line = json.loads((response := waiting.getresponse()).readline())
        assert (len(base64.b64decode(line["audio_base64"])), line["alignment"]) == (2 * FRAME_SAMPLES, None)
        stage.say(Failed(job.id, "It broke."))
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            response.read()


def test_no_line_is_too_long_for_pipecat(stage):
    body = {"text": "[pause 2s] Hi " + "😀" * 39_000, "voice_settings": {"speed": 0.25}}
    reply = stage.call("/v1/text-to-speech/ivy/stream/with-timestamps?output_format=pcm_48000", body)
    assert len(timed(objects(reply))) == len(body["text"])
    assert max(map(len, reply.body.splitlines())) < 2**18


PARTS = [
    "Go. ",
    "Go on! ",
    "\nSpeaker 2: ",
    "[a](http://x.example/go) ",
    "你好。",
    "ｆｕｌｌ ",
    "\u2028",
    "[pause 0.1s]",
    "😀",
]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=6).map("".join).filter(str.strip), st.sampled_from(TIMED))
def test_every_character_is_timed_once_and_in_order(daemon, text, route):
    characters = timed(objects(daemon.call(f"/v1/text-to-speech/a{route}?output_format=pcm_24000", {"text": text})))
    assert "".join(one[0] for one in characters) == text
    times = [time for one in characters for time in one[1:]]
    assert all(later >= earlier - 0.0011 for earlier, later in itertools.pairwise(times))
