import io
from urllib.parse import quote

import pytest
import soundfile

from tests.audio.mirror import mirror  # noqa: F401 (a fixture)
from tests.audio.models import FOREIGN_PROMPT, REALTIME, prompt
from tests.http.stage import Stage, ask, multipart, problem
from tests.support import REALTIME_READBACK, TONES, Daemon, heard, until
from tools.readback import voice_sample


def upload(daemon, name, sample, consent="Mine.", query="", **more):
    form = multipart(name=name.encode(), audio_sample=sample, consent=consent.encode(), **more)
    return daemon.call(f"/v1/audio/voices{query}", *form)


def recording(tone, format="WAV", rate=24000):
    soundfile.write(file := io.BytesIO(), voice_sample(TONES[tone], 1.5, rate), rate, format=format)
    return file.getvalue()


def names(daemon):
    return {voice["id"] for voice in daemon.call("/v1/audio/voices").json["voices"]}


def test_add_use_replace_and_remove(daemon, tones):
    name, before = "Zoë K", names(daemon)
    for tone, format, rate in ("c", "WAV", 24000), ("b", "FLAC", 44100):
        assert upload(daemon, name, recording(tone, format, rate), f"Agreed to {tone}.").json["id"] == name
        assert names(daemon) == before | {name}
        assert heard(daemon.tts("Hi.", voice=name).body) == [(tone, "Hi.")]
        assert (tones / f"{name}.consent.txt").read_text() == f"Agreed to {tone}."
    assert daemon.call(f"/v1/audio/voices/{quote(name)}", method="DELETE").json == {"id": name, "deleted": True}
    assert names(daemon) == before
    problem(daemon.tts("Hi.", voice=name), 400)


def test_a_taken_name_is_refused_or_its_voice_is_kept(tmp_path):
    with Stage(voices=tmp_path) as stage:
        assert upload(stage, "ann", recording("a"), "First.", replace=b"false").json == {"id": "ann", "name": "ann"}
        before = {file.name: file.read_bytes() for file in tmp_path.glob("ann.*")}
        for refusal in {"replace": b"false"}, {"query": "?replace=false"}:
            assert problem(upload(stage, "ann", recording("b"), **refusal), 409)["code"] == "name_taken"
        assert problem(upload(stage, "ann", recording("b"), replace=b"never"), 400)["param"] == "replace"
        kept = tmp_path / upload(stage, "ann", recording("b"), "Second.").json["replaced"]
    assert {file.name: file.read_bytes() for file in kept.iterdir()} == before
    assert before["ann.consent.txt"] == b"First."


@pytest.mark.parametrize(
    ("name", "sample", "consent", "param"),
    [
        ("../out", recording("a"), "Mine.", "name"),
        ("new", recording("a"), " ", "consent"),
        ("new", b"Not audio.", "Mine.", "audio_sample"),
        ("new", b"", "Mine.", "audio_sample"),
        ("new", prompt(400), "Mine.", "audio_sample"),
    ],
    ids=["path", "no consent", "text", "empty", "prompt"],
)
def test_a_bad_upload_changes_nothing(daemon, name, sample, consent, param):
    before = names(daemon)
    assert problem(upload(daemon, name, sample, consent), 400)["param"] == param
    assert names(daemon) == before


@pytest.mark.parametrize("name", ["nobody", "hazel", "a", "..%2Fb"])
def test_what_cannot_be_removed(daemon, name):
    assert problem(daemon.call(f"/v1/audio/voices/{name}", method="DELETE"), 400)["param"] == "name"


def test_prompts_on_the_realtime_model(tmp_path):
    for name in "both", "heard":
        (tmp_path / f"{name}.wav").write_bytes(recording("d"))
    (tmp_path / "foreign.pt").symlink_to(FOREIGN_PROMPT)
    with Daemon("--voices", tmp_path, model=REALTIME_READBACK) as daemon:
        assert "Copy a NAME.pt" in problem(daemon.tts("Hi."), 400)["message"]
        for tone in "bc":
            assert upload(daemon, "both", prompt(TONES[tone])).status == 200
            assert heard(daemon.tts("Hi.", voice="both").body) == [(tone, "Hi.")]
        (tmp_path / "copied.pt").write_bytes(prompt(TONES["a"]))
        assert names(daemon) == {"both", "copied", "foreign"}
        assert heard(daemon.tts("Speaker 1: Hi.\nSpeaker 2: Ho.").body) == [("c", "Hi."), ("a", "Ho.")]
        for reply, hint in [
            (daemon.tts("Hi.", voice="heard"), "cannot clone"),
            (upload(daemon, "new", recording("a")), "cannot clone"),
            (daemon.tts("Hi.", voice="foreign"), "another model"),
            (upload(daemon, "new", FOREIGN_PROMPT.read_bytes()), "another model"),
            (upload(daemon, "new", prompt(400)[:-100]), "damaged"),
        ]:
            assert hint in problem(reply, 400)["message"]
        assert daemon.call("/v1/audio/voices/both", method="DELETE").status == 200
        assert names(daemon) == {"copied", "foreign"}
        assert (tmp_path / "both.wav").exists()


def test_a_recording_as_the_default_voice_stops_the_realtime_model(tones):
    with Daemon("--voices", tones, "--voice", "a", model=REALTIME_READBACK, wait=False) as daemon:
        assert daemon.process.wait(120) == 2
        assert "cannot clone" in daemon.log.splitlines()[-1]
        assert "Traceback" not in daemon.log


def test_requests_that_wait_for_a_download_hold_up_no_other(mirror, tmp_path):  # noqa: F811
    mirror.slow.add("en-Carter_man")
    with Stage(prompted=False, capabilities=REALTIME, voices=tmp_path) as stage:
        waiting = [ask(stage, text="Hi.") for _ in range(20)]
        until(lambda: mirror.asked)
        waiting.pop().close()
        assert stage.tts("Hi.", voice="nova").status == 200
        assert "status 404" in problem(stage.tts("Hi.", voice="en-Mike_man"), 503)["message"]
        assert stage.health()["total_processed"] == 1
        mirror.go_on.set()
        assert [connection.getresponse().status for connection in waiting] == [200] * 19
        assert mirror.asked == ["en-Carter_man", "en-Emma_woman", "en-Mike_man"]
