"""POST /v1/audio/script, and the same preview with no model."""

import base64

import msgspec
import pytest

from tests.http.stage import Stage, problem
from tests.support import heard
from workerpool.errors import InvalidRequest
from workerpool.options import Options
from workerpool.pool import Pool
from workerpool.settings import Settings

ROUTE = "/v1/audio/script"


def test_it_shows_what_tts_says(daemon):
    body = {"text": "**Ann:** I like *SQL*.\nBo: No.", "voice": "c,b", "lexicon": {"sql": "sequel"}}
    shown = daemon.call(ROUTE, body).json
    assert shown.keys() == {"turns", "warnings", "estimated_seconds", "model"}
    assert len({turn.pop("voice_digest") for turn in shown["turns"]}) == 2
    assert shown["turns"] == [
        {"speaker": "Ann", "voice": "c", "text": "I like sequel."},
        {"speaker": "Bo", "voice": "b", "text": "No."},
    ]
    assert heard(daemon.call("/tts", body).body) == [(turn["voice"], turn["text"]) for turn in shown["turns"]]


def test_a_voice_with_no_lines_is_a_warning_on_every_json_reply(daemon):
    options = {"voice": {"Ann": "a", "Finn": "b"}, "response": "json"}
    reply = daemon.tts("Ann: Hi.", **options).json
    [warning] = reply["warnings"]
    assert "Finn" in warning
    assert heard(base64.b64decode(reply["takes"][0]["audio"])) == [("a", "Hi.")]
    assert daemon.call(ROUTE, {"text": "Ann: Hi.", **options}).json["warnings"] == [warning]
    assert daemon.call("/v1/audio/speech", {"input": "Ann: Hi.", **options}).json["warnings"] == [warning]


@pytest.mark.parametrize(("options", "seconds"), [({}, 12), ({"speed": 2}, 6), ({"max_seconds": 4, "speed": 2}, 2)])
def test_the_estimate(daemon, options, seconds):
    body = {"text": "Fourteen long. [pause 10s] Fourteen more.", **options}
    assert daemon.call(ROUTE, body).json["estimated_seconds"] == seconds


@pytest.mark.parametrize(
    "options",
    [
        {"text": "..."},
        {"text": "x" * (2**20 + 1)},
        {"text": "x" * 40_000, "normalize": False, "lexicon": {"y": ""}},
        {"text": "x" * 70_000, "normalize": False},
        {"voice": "a,nobody"},
        {"vioce": "a"},
        {"format": "mp3", "sample_rate": 9000},
        {"n": 2},
    ],
    ids=range(8),
)
def test_it_has_the_errors_of_tts(daemon, options):
    spoken, shown = (daemon.call(route, {"text": "Hi."} | options) for route in ("/tts", ROUTE))
    assert spoken.status in (400, 413)
    assert problem(shown, spoken.status) == problem(spoken, spoken.status)


def test_it_has_the_guards_of_tts_and_makes_no_job():
    body, key = {"text": "Hi."}, {"Authorization": "Bearer k"}
    with Stage(warm=False, api_key="k") as stage:
        problem(stage.call(ROUTE, body, key), 503)
        stage.get_ready()
        assert stage.pool.wait_ready(60)
        problem(stage.call(ROUTE, body), 401)
        problem(stage.call(ROUTE, body, key | {"Origin": "https://other.example"}), 403)
        assert stage.call(ROUTE, body, key).status == 200
        assert stage.commands == []


def test_it_is_described(daemon):
    document = daemon.call("/openapi.json").json
    tts, script = (document["paths"][route]["post"] for route in ("/tts", ROUTE))
    assert (script["requestBody"], script["parameters"]) == (tts["requestBody"], tts["parameters"])
    schemas = document["components"]["schemas"]
    assert (
        schemas["Preview"]["properties"].keys() == daemon.call(ROUTE, {"text": "Speaker 1: Hi.\nBo: Yo."}).json.keys()
    )
    assert "lexicon" in schemas["Speech"]["properties"]


@pytest.mark.parametrize(
    ("text", "labels", "names"),
    [
        ("Hi.", None, None),
        ("**Ann (softly):** Hi.\nBo: Yo.\nNote: late.\n[Sighs] Well.\nann: No.", None, ["Ann", "Bo"]),
        ("speaker 2: Hi.\nMara: Yo.\n<v Finn>No.", ["Speaker 2", "Finn"], ["Mara"]),
        ("ANN\nHi.\n\nBO\nYo.\n\nANN\nSo.\n\nBO\nNo.", None, ["ANN", "BO"]),
    ],
)
def test_with_no_voice_it_lists_who_could_be_given_one(daemon, text, labels, names):
    reply = daemon.call(ROUTE, {"text": text}).json
    assert (reply.get("labels"), reply.get("names")) == (labels, names)


@pytest.mark.parametrize("voice", [None, "nova", "b,c,d"])
def test_a_pool_with_no_workers_shows_the_same(daemon, tones, voice):
    body = {"text": "Speaker 1: Hi.\nSpeaker 2: " + "On and on. " * 60, "voice": voice, "lexicon": {"hi": "ho"}}
    preview = Pool(Settings.checked(voices=tones, voice="a")).preview(Options.checked(body))
    loaded = daemon.call(ROUTE, body).json
    assert loaded.pop("model") and all(turn.pop("voice_digest") for turn in loaded["turns"])
    assert msgspec.json.decode(msgspec.json.encode(preview)) == loaded


def test_with_no_workers_it_does_not_guess_the_realtime_models_spare_voice():
    pool, script = Pool(Settings()), "Speaker 1: Hi.\nSpeaker 2: Yo."
    preview = pool.preview(Options(text=script, voice="en-Emma_woman"))
    assert [turn.voice for turn in preview.turns] == ["en-Emma_woman", None]
    with pytest.raises(InvalidRequest, match="nobody"):
        pool.preview(Options(text=script, voice=["en-Emma_woman", "nobody"]))
