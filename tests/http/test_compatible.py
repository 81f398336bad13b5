"""The rules that OpenAI's route and ElevenLabs' share."""

import asyncio

import msgspec
import pytest

from tests.http.stage import UPGRADE, Stage, problem
from tests.pool.puppets import LONG_FORM
from workerpool.http.app import _application
from workerpool.http.front import Front
from workerpool.keys import Keyring
from workerpool.messages import Job

TUNED = msgspec.structs.replace(LONG_FORM, adapters=("pirate", "poet"), adapter_digests=("1", "2"))


@pytest.fixture(scope="module")
def stage():
    with Stage(prompted=False, capabilities=TUNED, model="some/base") as stage:
        yield stage


@pytest.fixture(params=["openai", "", "/stream"])
def speak(request, stage):
    def openai(text, model=None, **fields):
        body = {"input": text, "model": model, "voice": "ivy", "response_format": "pcm"}
        return stage.call("/v1/audio/speech", body | fields)

    def elevenlabs(text, model=None, **fields):
        path = f"/v1/text-to-speech/ivy{request.param}?output_format=pcm_24000"
        return stage.call(path, {"text": text, "model_id": model} | fields)

    return openai if request.param == "openai" else elevenlabs


def last_job(stage):
    return [command for command in stage.commands if isinstance(command, Job)][-1]


@pytest.mark.parametrize("text", ["😀", "* * *", "...", "---\n", "Speaker 1:", "<br>"])
def test_nothing_to_say_is_a_tenth_of_a_second_of_silence(speak, text):
    reply = speak(text)
    assert (reply.status, reply.body) == (200, bytes(4800))


def test_silence_keeps_its_length_at_any_speed_and_a_pause_its_own(speak):
    assert speak("😀", speed=2, voice_settings={"speed": 2}).body == bytes(4800)
    assert speak("[pause 0.5s]").body == bytes(24000)


@pytest.mark.parametrize("text", ["", " \n\t", "\u00a0"])
def test_blank_input_is_refused(speak, text):
    assert "nothing to say" in problem(speak(text), 400)["message"]


def test_silence_hides_no_other_mistake_and_our_own_route_has_none(speak, stage):
    assert problem(speak("😀", voice="nobody"), 400)["param"] == "voice"
    assert problem(speak("😀", lora="nobody"), 400)["param"] == "lora"
    assert problem(stage.tts("😀"), 400)["param"] == "text"


@pytest.mark.parametrize(
    "field",
    [{"ref_audio": "UklGRg=="}, {"references": [{"audio": "x"}]}, {"speaker_embedding": [0.1]}, {"voice_id": "oak"}],
    ids=str,
)
def test_a_field_that_supplies_another_voice_is_refused(speak, field):
    assert [problem(speak("Hi.", **field), 400)["param"]] == list(field)


def test_fields_that_supply_no_other_voice_are_accepted(speak, stage):
    harmless = {"instructions": "Whisper.", "voice_settings": {"stability": 0.5}, "ref_audio": None, "references": []}
    assert speak("Hi.", voice_id="ivy", **harmless).status == 200
    assert [voice.name for voice in last_job(stage).voices] == ["ivy"]


@pytest.mark.parametrize(
    ("model", "adapter"), [("poet", "poet"), ("tts-1", None), ("some/base", None), (None, None), (["poet"], None)]
)
def test_the_model_picks_an_adapter_or_else_the_base(speak, stage, model, adapter):
    assert speak("Hi.", model).status == 200
    assert last_job(stage).lora == adapter


def test_every_list_of_models_shows_the_adapters(stage):
    names = ["some/base", "pirate", "poet"]
    assert [model["id"] for model in stage.call("/v1/models").json["data"]] == names
    assert [model["id"] for model in stage.call("/v1/audio/models").json["models"]] == names
    assert [model["model_id"] for model in stage.call("/v1/models", headers={"xi-api-key": "x"}).json] == names


def test_every_route_is_described(stage):
    async def routed():
        front = Front(stage.pool, stage._http, Keyring(stage.pool, (), None))
        front.close()
        return {resource.canonical for resource in _application(front).router.resources()}

    served = {path for path in asyncio.run(routed()) if path != "/" and not path.startswith("/static")}
    assert served == set(stage.call("/openapi.json").json["paths"])


@pytest.mark.parametrize(
    ("query", "param"), [("voice=oak", "voice"), ("voice=ivy&voice=oak", "voice"), ("voice_id=oak", "voice_id")]
)
def test_a_voice_in_the_query_is_refused_where_it_would_be_ignored(stage, query, param):
    replies = [stage.call(f"/v1/audio/speech?{query}", {"input": "Hi."} | body) for body in ({}, {"voice": "ivy"})]
    replies += [stage.call(f"{path}?{query}", headers=UPGRADE) for path in ("/v1/audio/speech/stream", "/v1/realtime")]
    assert {problem(reply, 400)["param"] for reply in replies} == {param}


def test_a_query_may_repeat_the_voice_of_the_body(stage):
    assert stage.call("/v1/audio/speech?voice=ivy&api-version=1", {"input": "Hi.", "voice": "ivy"}).status == 200
    assert last_job(stage).voices[0].name == "ivy"
