import pytest
import soundfile

from tests.support import REALTIME_VOICES, heard
from workerpool.cli import main

CONSENT = "Zoë agreed in writing."


@pytest.fixture
def voices(capsys):
    def run(*words):
        status = main(["voices", *map(str, words)])
        out, err = capsys.readouterr()
        return status, (err if status else out).splitlines()

    return run


def test_a_folder(voices, tones, tmp_path):
    folder = tmp_path / "new"
    assert voices("add", "Zoë B", tones / "b.wav", "--consent", CONSENT, "--voices", folder)[0] == 0
    assert (folder / "Zoë B.consent.txt").read_text() == CONSENT
    assert voices("--voices", folder, "list") == (0, ["Zoë B", "hazel", "ivy", "oak", "rowan"])
    assert voices("remove", "Zoë B", "--voices", folder)[0] == 0
    assert voices("--voices", folder) == (0, ["hazel", "ivy", "oak", "rowan"])


def test_a_server(voices, daemon, tones):
    assert voices("add", "Zoë B", tones / "b.wav", "--consent", CONSENT, "--url", daemon.url)[0] == 0
    try:
        assert (tones / "Zoë B.consent.txt").read_text() == CONSENT
        assert "Zoë B" in voices("list", "--url", daemon.url)[1]
        assert heard(daemon.tts("Hi.", voice="Zoë B").body) == [("b", "Hi.")]
    finally:
        assert voices("remove", "Zoë B", "--url", daemon.url)[0] == 0
    assert "Zoë B" not in voices("list", "--url", daemon.url)[1]


@pytest.mark.parametrize("on_server", [False, True])
@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["add", "ann", __file__], "--consent"),
        (["add", "ann", "missing.wav", "--consent", CONSENT], "missing.wav"),
        (["add", "ann", __file__, "--consent", CONSENT], "audio"),
        (["add", "../ann", __file__, "--consent", CONSENT], "cannot name"),
        (["remove", "hazel"], "bundled"),
        (["remove", "a?x"], "Unknown voice"),
        (["rename"], "remove"),
    ],
)
def test_a_mistake_is_one_line(voices, daemon, tmp_path, words, hint, on_server):
    status, [line] = voices(*words, *(["--url", daemon.url] if on_server else ["--voices", tmp_path]))
    assert (status, hint in line) == (2, True)


@pytest.mark.parametrize("folder", [__file__, "x" * 5000])
def test_a_folder_that_cannot_be_read_does_not_pass_for_an_empty_one(voices, folder, caplog):
    assert voices("list", "--voices", folder) == (0, ["hazel", "ivy", "oak", "rowan"])
    assert "cannot read" in caplog.text


def test_consent_may_come_from_the_environment(voices, tones, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKERPOOL_CONSENT", CONSENT)
    assert voices("add", "ann", tones / "b.wav", "--voices", tmp_path)[0] == 0
    assert (tmp_path / "ann.consent.txt").read_text() == CONSENT


def test_a_name_with_both_kinds_of_file(voices, tones, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKERPOOL_VOICES", str(tmp_path))
    for name, file in ("ann", tones / "b.wav"), *((name, REALTIME_VOICES / "hz400.pt") for name in ("ann", "bo")):
        assert voices("add", name, file, "--consent", CONSENT)[0] == 0
    assert voices() == (0, ["ann", "bo", "hazel", "ivy", "oak", "rowan"])
    assert voices("list", "--kind", "recording") == (0, ["ann", "hazel", "ivy", "oak", "rowan"])
    assert voices("list", "--kind", "prompt")[1][:5] == ["ann", "bo", "de-Spk0_man", "de-Spk1_woman", "en-Carter_man"]
    status, [line] = voices("remove", "ann")
    assert (status, "--kind" in line) == (2, True)
    assert voices("remove", "ann", "--kind", "recording")[0] == voices("remove", "bo")[0] == 0
    assert sorted(file.name for file in tmp_path.glob("[a-z]*")) == ["ann.pt", "ann.pt-consent.txt"]


@pytest.mark.parametrize("on_server", [False, True])
def test_adding_a_voice_from_its_own_file_keeps_that_file(voices, daemon, tones, on_server):
    where = ["--url", daemon.url] if on_server else ["--voices", tones]
    soundfile.write(source := tones / "ann.flac", *soundfile.read(tones / "b.wav"))
    original = source.read_bytes()
    try:
        status, [line] = voices("add", "ann", source, "--consent", CONSENT, "--no_replace", *where)
        assert (status, "already" in line, source.exists()) == (2, True, True)
        status, lines = voices("add", "ann", source, "--consent", CONSENT, *where)
        [kept] = tones.glob("replaced/ann/*/ann.flac")
        assert (status, kept.read_bytes(), str(kept.parent.relative_to(tones)) in lines[-1]) == (0, original, True)
    finally:
        assert voices("remove", "ann", *where)[0] == 0
    assert not list(tones.rglob("ann*"))
