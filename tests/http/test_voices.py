import io
from urllib.parse import quote

import pytest
import soundfile

from tests.fixtures.readback.reader import voice_sample
from tests.http.stage import multipart, problem
from tests.support import TONES, heard


def upload(daemon, name, sample, consent="Mine."):
    return daemon.call(
        "/v1/audio/voices", *multipart(name=name.encode(), audio_sample=sample, consent=consent.encode())
    )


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


@pytest.mark.parametrize(
    ("name", "sample", "consent", "param"),
    [
        ("../out", recording("a"), "Mine.", "name"),
        ("new", recording("a"), " ", "consent"),
        ("new", b"Not audio.", "Mine.", "audio_sample"),
        ("new", b"", "Mine.", "audio_sample"),
    ],
    ids=["path", "no consent", "text", "empty"],
)
def test_a_bad_upload_changes_nothing(daemon, name, sample, consent, param):
    before = names(daemon)
    assert problem(upload(daemon, name, sample, consent), 400)["param"] == param
    assert names(daemon) == before


@pytest.mark.parametrize("name", ["nobody", "hazel", "a", "..%2Fb"])
def test_what_cannot_be_removed(daemon, name):
    assert problem(daemon.call(f"/v1/audio/voices/{name}", method="DELETE"), 400)["param"] == "name"
