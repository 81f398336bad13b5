"""The pool on real workers of the Realtime model, whose jobs have one turn each."""

import io
from pathlib import Path

import pysubs2
import pytest

from tests.http.sound import runs
from tests.pool.test_processes import pool_of
from tests.support import REALTIME_READBACK, REALTIME_VOICES
from workerpool.cli import main
from workerpool.messages import Turn
from workerpool.options import Options
from workerpool.text.script import Passage

VOICES = ["hz200", "hz400"]


@pytest.fixture(scope="module")
def pool():
    with pool_of(REALTIME_VOICES, model=REALTIME_READBACK, prefill_workers=1, batch_per_worker=4) as running:
        yield running


def submit(pool, text, final=True, **options):
    options = Options.checked({"text": text, "voice": VOICES, "format": "pcm", **options})
    return pool.submit(pool.prepare(options), final=final)[0]


def test_a_dialogue_has_a_caption_for_each_turn(pool):
    request = submit(pool, "Speaker 1: Are we on? [pause 1s]\nSpeaker 2: We are.\nSpeaker 1: Good.")
    assert request.ended.wait(300)
    seconds = request.save(file := io.BytesIO())
    assert runs(file.getvalue()) == [("a", "Are we on?"), ("b", "We are."), ("a", "Good.")]
    one, two, three = request.captions
    assert [(caption.speaker[-1], caption.text) for caption in request.captions] == [
        *(("1", "Are we on?"), ("2", "We are."), ("1", "Good."))
    ]
    assert [one.start, one.end + 1, two.end, three.end] == pytest.approx([0, two.start, three.start, seconds])


def test_text_in_pieces_gives_the_audio_of_the_whole_text(pool):
    whole = b"".join(submit(pool, "Speaker 1: It comes a word at a time.\nSpeaker 2: So it does.", stream=True))
    request, voices = submit(pool, "It comes a", final=False, stream=True), list(map(pool.library.get, VOICES))
    chunks = iter(request)
    first = next(chunks)  # Audio comes before the rest of the text.
    for speaker, text, continues in (0, "word at", True), (0, "a time.", True), (1, "So", False), (1, "it does.", True):
        request.append([Passage([Turn(speaker, text)])], voices, continues=continues, final=text == "it does.")
    pieces = first + b"".join(chunks)
    assert runs(pieces) == runs(whole) == [("a", "It comes a word at a time."), ("b", "So it does.")]
    assert len(pieces) == len(whole)


def test_say_cuts_a_long_turns_subtitles_into_cues(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    long = " ".join(["One of many sentences."] * 23)
    flags = ["--model", REALTIME_READBACK, "--voices", REALTIME_VOICES, "--voice", ",".join(VOICES)]
    script = f"Speaker 1: {long}\nSpeaker 2: Done."
    assert main(["say", script, "-o", "out.pcm", "--subtitles", "out.srt", *map(str, flags)]) == 0
    assert runs(Path("out.pcm").read_bytes()) == [("a", long), ("b", "Done.")]
    cues = [cue.plaintext for cue in pysubs2.load("out.srt")]
    assert " ".join(cues).split() == script.split()
    assert max(len(line) for cue in cues for line in cue.splitlines()) <= 42
