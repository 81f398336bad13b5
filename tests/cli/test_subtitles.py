import io

import av
import pytest

from workerpool.cli.say.subtitles import cues, render
from workerpool.pool.jobs import Caption
from workerpool.text import parse_script

SCRIPT = parse_script("Speaker 1: Yes.\nSpeaker 2: Maybe so.\nSpeaker 1: Yes.\nSpeaker 2: Fine.", None)
LINES = [("Speaker 1", "Yes."), ("Speaker 2", "Maybe so."), ("Speaker 1", "Yes."), ("Speaker 2", "Fine.")]


def known(start, end, turn):
    return Caption(start, end, *LINES[turn])


def unknown(start, end):
    return Caption(start, end, None, None)


@pytest.mark.parametrize(
    ("captions", "times"),
    [
        ([known(0, 1, 0), known(1, 2, 1), known(2, 3, 2), known(5, 6, 3)], [0, 1, 1, 2, 2, 3, 5, 6]),
        ([unknown(0, 26)], [0, 5, 5, 15, 15, 20, 20, 26]),
        ([unknown(1, 16), unknown(30, 41)], [1, 6, 6, 16, 30, 35, 35, 41]),
        ([known(0, 1, 0), unknown(1, 16), known(16, 17, 3)], [0, 1, 1, 11, 11, 16, 16, 17]),
        ([unknown(0, 3), known(3, 4, 2), unknown(4, 9)], [0, 1, 1, 3, 3, 4, 4, 9]),
    ],
    ids=["marks", "no marks", "a pause", "between marks", "a repeated line"],
)
def test_every_turn_gets_one_cue(captions, times):
    result = cues(SCRIPT, captions, whole=True)
    assert [(cue.speaker, cue.text) for cue in result] == LINES
    assert [time for cue in result for time in (cue.start, cue.end)] == pytest.approx(times)


def test_turns_after_a_limit_get_no_cue():
    assert cues(SCRIPT, [known(0, 5, 0), unknown(5, 9)], whole=False) == [known(0, 5, 0), known(5, 9, 1)]
    assert cues(SCRIPT, [known(0, 5, 0)], whole=False) == [known(0, 5, 0)]


def test_a_caption_of_a_whole_long_turn_becomes_several_cues():
    text = " ".join(f"This is sentence {number}." for number in range(100, 160))
    script = parse_script(f"Speaker 1: {text}\nSpeaker 2: Fine.", None)
    result = cues(script, [Caption(0, 90, "Speaker 1", text), known(90, 91, 3)], whole=True)
    assert [cue.text for cue in result] == [turn.text for turn in script.passages[0].turns]
    times = [time for cue in result for time in (cue.start, cue.end)]
    assert times == pytest.approx([0, 33, 33, 66, 66, 90, 90, 91])


def test_after_a_job_that_ends_inside_a_line_the_estimate_goes_on_from_there():
    script = parse_script("One, two. Three, four.", None)
    first = Caption(0, 2, "Speaker 1", "One, two.")
    assert cues(script, [first, unknown(2, 3)], whole=False) == [first, Caption(2, 3, "Speaker 1", "Three, four.")]


def test_the_two_formats():
    both = [known(0, 119.9993, 0), known(7200, 7203, 1)]
    assert render(both, ".srt", speed=2) == (
        "1\n00:00:00,000 --> 00:01:00,000\nSpeaker 1: Yes.\n\n"
        "2\n01:00:00,000 --> 01:00:01,500\nSpeaker 2: Maybe so.\n\n"
    )
    assert render(both[:1], ".vtt", speed=1) == "WEBVTT\n\n00:00:00.000 --> 00:01:59.999\nYes.\n\n"
    assert "\n<v Speaker 2>Maybe so.\n" in render(both, ".vtt", speed=1)


@pytest.mark.parametrize("extension", [".srt", ".vtt"])
@pytest.mark.parametrize("text", ["Say <your name> & <b>this</b>.", "00:00:01,000 --> 00:00:02,000", "a {y:i} b"])
def test_a_player_shows_text_as_text(text, extension):
    with av.open(io.BytesIO(render([Caption(1, 2, "Speaker 1", text)], extension, speed=1).encode())) as file:
        [shown] = [part.ass.decode() for packet in file.demux() if packet.size for part in packet.decode()]
    assert shown.replace("\u2060", "").replace("\\{{}", "{").replace("\\", "").endswith(f",,{text}")


@pytest.mark.parametrize("extension", [".srt", ".vtt"])
@pytest.mark.parametrize("gap", ["\n\n", "\n" * 1200], ids=["a blank line", "many"])
@pytest.mark.parametrize("marked", [True, False])
def test_line_ends_in_a_typed_turn_stay_inside_its_cue(gap, marked, extension):
    script = parse_script(text := f"One{gap}two.", None, normalize=False)
    caption = Caption(1, 2, "Speaker 1", text) if marked else unknown(1, 2)
    wanted = render([Caption(1, 2, "Speaker 1", "One two.")], extension, speed=1)
    assert render(cues(script, [caption], whole=True), extension, speed=1) == wanted
