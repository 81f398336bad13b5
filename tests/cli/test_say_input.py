"""What `say` makes of a file and of voices' names, and what `--dry_run` shows of it."""

import json
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from tests.support import READBACK, heard
from workerpool.cli import main

SAY = [sys.executable, "-m", "workerpool", "say"]
DIALOGUE = "Zoé: It's the café's \"best\" crème...\nFinn: Déjà vu - see you\nthere.\n\nZoé: Très bien.\n"
VOICES = "--voice", '{"Zoé": "b", "Finn": "c"}'
SPOKEN = [("b", "It's the café's \"best\" crème..."), ("c", "Déjà vu - see you there."), ("b", "Très bien.")]
TYPESET = DIALOGUE.replace("'", "’").replace('"best"', "“best”").replace("...", "…").replace(" - ", " – ")
SAVED = {
    "Notepad": DIALOGUE.replace("\n", "\r\n").encode(),
    "Notepad, with a mark": DIALOGUE.replace("\n", "\r\n").encode("utf-8-sig"),
    "Notepad, ANSI": DIALOGUE.replace("\n", "\r\n").encode("cp1252"),
    "PowerShell": DIALOGUE.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + DIALOGUE).encode("utf-16-be"),
    "UTF-16, no mark": DIALOGUE.encode("utf-16-le"),
    "DOS end of file": DIALOGUE.encode() + b"\x1a",
    "two files joined": b"".join(line.encode("utf-8-sig") for line in DIALOGUE.splitlines(keepends=True)),
    "Mac, CR": DIALOGUE.replace("\n", "\r").encode(),
    "Mac, decomposed": unicodedata.normalize("NFD", DIALOGUE).encode(),
    "TextEdit": TYPESET.replace("\n", "\u2028").encode(),
    "Word": TYPESET.replace("\n", "\r\n").encode("cp1252"),
    "Word, French": TYPESET.replace(":", "\xa0:").encode("cp1252"),
    "Word, line and page breaks": TYPESET.replace("you\n", "you\v").replace("\n\n", "\n\f").encode(),
    "Word, tabs and soft hyphens": TYPESET.replace(": ", ":\t").replace("there", "th\xadere").encode("utf-16"),
    "blanks at the ends": ("\n" + DIALOGUE.replace("\n", " \n").rstrip()).encode(),
}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dry_run(capfd):
    """What it prints, and the lines on standard error."""

    def run(*words):
        status = main(["say", "--dry_run", *map(str, words)])
        printed = capfd.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out), printed.err.splitlines()

    return run


def turns(preview):
    return [(turn["voice"], turn["text"]) for turn in preview["turns"]]


@pytest.mark.parametrize("way", SAVED)
def test_a_dialogue_gives_the_same_speech_however_it_was_saved(daemon, way):
    Path("script.txt").write_bytes(SAVED[way])
    assert main(["say", "--file", "script.txt", *VOICES, "-o", "out.wav", "--url", daemon.url]) == 0
    assert heard(Path("out.wav").read_bytes()) == SPOKEN


def test_a_dry_run_is_the_same_here_and_on_a_server_and_writes_nothing(dry_run, daemon, tones):
    Path("script.txt").write_bytes(SAVED["Word"])
    words = "--file", "script.txt", "--voice", '{"Zoé": "b", "Finn": "c", "Ann": "d"}', "-o", "out.wav"
    preview, told = dry_run(*words, "--voices", tones, "--model", "/nowhere")
    servers, told_there = dry_run(*words, "--url", daemon.url)
    assert servers.pop("model") and all(turn.pop("voice_digest") for turn in servers["turns"])  # These need a model.
    assert (servers, told_there) == (preview, told)
    assert (turns(preview), [turn["speaker"] for turn in preview["turns"]]) == (SPOKEN, ["Zoé", "Finn", "Zoé"])
    guess, silent = preview["warnings"]
    assert ("cp1252" in guess, "Ann" in silent, preview["estimated_seconds"] > 1) == (True, True, True)
    assert told == [f"workerpool: {guess}", f"workerpool: {silent}"]
    assert not Path("out.wav").exists()


def test_a_run_prints_its_warnings(daemon, capfd):
    Path("script.txt").write_text("Speaker 1: It’s me.", "cp1252")
    assert main(["say", "--file", "script.txt", "--voice", "b,ivy", "-o", "out.wav", "--url", daemon.url]) == 0
    guess, silent, _ = capfd.readouterr().err.splitlines()
    assert ("cp1252" in guess, "ivy" in silent) == (True, True)


def test_a_named_encoding_is_obeyed(dry_run, tones):
    Path("script.txt").write_text(TYPESET, "mac-roman", newline="\r")
    preview, told = dry_run("--file", "script.txt", "--encoding", "macintosh", *VOICES, "--voices", tones)
    assert (turns(preview), told) == (SPOKEN, [])


def test_a_dry_run_whose_reader_has_left():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run([*SAY, "Hi.", "--dry_run"], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "workerpool: Cannot write to standard output: Broken pipe.\n")


@pytest.mark.parametrize(("encoding", "form"), [("utf-8-sig", "NFC"), ("utf-16", "NFC"), ("utf-8", "NFD")])
def test_a_lexicon_however_it_was_saved(dry_run, encoding, form):
    entries = unicodedata.normalize(form, '{\n  "café": "kaffé",\n  "déjà vu": "dayzha voo"\n}\n')
    Path("words.json").write_text(entries, encoding, newline="\r\n")
    assert turns(dry_run("Déjà vu at the café.", "--lexicon", "words.json")[0]) == [
        ("hazel", "dayzha voo at the kaffé.")
    ]


def test_a_lexicon_in_a_code_page_is_refused(capfd):
    Path("words.json").write_text('{"café": "kaffay"}', "cp1252")
    assert main(["say", "Hi.", "--dry_run", "--lexicon", "words.json"]) == 2
    assert "UTF-8" in capfd.readouterr().err


@pytest.mark.parametrize("here", [True, False], ids=["here", "on a server"])
def test_a_lexicon_changes_the_speech_and_not_the_subtitles(daemon, tones, here):
    where = ["--model", str(READBACK), "--voices", str(tones)] if here else ["--url", daemon.url]
    Path("words.json").write_text('{"SQL": "sequel"}')
    words = "Use SQL.", "--lexicon", "words.json", "--subtitles", "out.srt", "--voice", "b"
    assert main(["say", *words, "-o", "out.wav", *where]) == 0
    assert heard(Path("out.wav").read_bytes()) == [("b", "Use sequel.")]
    assert "Use SQL." in Path("out.srt").read_text()


@pytest.mark.parametrize(
    ("voice", "cast"),
    [
        ("Smith, Zoé", ["Smith, Zoé", "hazel"]),
        ("ivy, Smith, Zoé", ["ivy", "Smith, Zoé"]),
        ("./Doe, Jo.wav", ["Doe, Jo", "hazel"]),
    ],
)
def test_a_name_with_a_comma(dry_run, tones, voice, cast):
    Path("voices").mkdir()
    shutil.copy(tones / "b.wav", unicodedata.normalize("NFD", "voices/Smith, Zoé.wav"))
    shutil.copy(tones / "c.wav", "Doe, Jo.wav")
    preview, _ = dry_run("Speaker 1: Hi.\nSpeaker 2: Yes.", "--voice", voice, "--voices", "voices")
    assert turns(preview) == list(zip(cast, ["Hi.", "Yes."], strict=True))


def test_a_name_with_a_comma_on_a_server(daemon, tones):
    shutil.copy(tones / "d.wav", tones / "Smith, Jo.wav")
    try:
        words = "Speaker 1: Hi.\nSpeaker 2: Yes.", "--voice", "Smith, Jo,b", "-o", "out.wav"
        assert main(["say", *words, "--url", daemon.url]) == 0
    finally:
        assert main(["voices", "remove", "Smith, Jo", "--url", daemon.url]) == 0
    assert heard(Path("out.wav").read_bytes()) == [("d", "Hi."), ("b", "Yes.")]
