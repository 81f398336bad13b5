import html
import io
import re

import av
import pysubs2
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from workerpool.cli.subtitles import render, timed_turns
from workerpool.cli.subtitles.layout import lay_out
from workerpool.pool import Caption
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
def test_every_turn_gets_its_time(captions, times):
    result = timed_turns(SCRIPT, captions, whole=True)
    assert [(cue.speaker, cue.text) for cue in result] == LINES
    assert [time for cue in result for time in (cue.start, cue.end)] == pytest.approx(times)


def test_turns_after_a_limit_get_no_cue():
    assert timed_turns(SCRIPT, [known(0, 5, 0), unknown(5, 9)], whole=False) == [known(0, 5, 0), known(5, 9, 1)]
    assert timed_turns(SCRIPT, [known(0, 5, 0)], whole=False) == [known(0, 5, 0)]


def test_after_a_job_that_ends_inside_a_line_the_estimate_goes_on_from_there():
    script = parse_script("One, two. Three, four.", None)
    first = Caption(0, 2, "Speaker 1", "One, two.")
    assert timed_turns(script, [first, unknown(2, 3)], whole=False) == [
        first,
        Caption(2, 3, "Speaker 1", "Three, four."),
    ]


def test_the_two_formats():
    both = [known(0, 119.9993, 0), known(7200, 7203, 1)]
    assert render(both, ".srt", speed=2) == (
        "1\n00:00:00,000 --> 00:01:00,000\nSpeaker 1: Yes.\n\n"
        "2\n01:00:00,000 --> 01:00:01,500\nSpeaker 2: Maybe so.\n\n"
    )
    assert render(both[:1], ".vtt", speed=1) == "WEBVTT\n\n1\n00:00:00.000 --> 00:01:59.999\nYes.\n\n"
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
    assert render(timed_turns(script, [caption], whole=True), extension, speed=1) == wanted


@pytest.mark.parametrize("extension", [".srt", ".vtt"])
@pytest.mark.parametrize("text", [r"Open C:\new\home\Notes.", r"Draw {\p1} a {set} of {\i1}them."])
def test_the_writer_obeys_no_escape_in_the_text(text, extension):
    assert render([Caption(1, 2, "Ann", text)], extension, speed=1).replace("\u2060", "").endswith(f"\n{text}\n\n")


@pytest.mark.parametrize(
    ("text", "cues"),
    [
        (
            "Welcome back to Slow Travel. Tonight, the sleeper to Venice.",
            [["Welcome back to Slow Travel.", "Tonight, the sleeper to Venice."]],
        ),
        (
            "We left at noon. Then Dr. Jones, who had never seen the sea before, asked for the window seat.",
            [
                ["We left at noon."],
                ["Then Dr. Jones, who had never seen the", "sea before, asked for the window seat."],
            ],
        ),
        (
            "When the train had crossed the long bridge at last, everybody stood up and reached for their bags.",
            [
                ["When the train had crossed", "the long bridge at last,"],
                ["everybody stood up and", "reached for their bags."],
            ],
        ),
        (
            "Well, nobody on the whole of that long and crowded train had thought of bringing any water.",
            [["Well, nobody on the whole of that long and"], ["crowded train had thought", "of bringing any water."]],
        ),
        ("雨" * 50 + "." + "風" * 40 + ".", [["雨" * 25, "雨" * 25 + "."], ["風" * 40 + "."]]),
    ],
    ids=["lines", "sentences", "clauses", "no lone word", "no spaces"],
)
def test_where_cues_and_lines_are_cut(text, cues):
    assert list(lay_out(text)) == cues


@given(st.lists(st.text("ab.,?雨\u0301—«:", min_size=1, max_size=100) | st.sampled_from(["word", "end."]), max_size=40))
def test_every_cue_fits_and_nothing_is_lost(words):
    cues = list(lay_out(" ".join(words)))
    assert all(len(cue) <= 2 and all(0 < len(line) <= 42 for line in cue) for cue in cues)
    assert "".join(line for cue in cues for line in cue).replace(" ", "") == "".join(words)


PIECES = [*"\\{}<>&-:/ hnNpi1", "-->", "&amp;", "<v ", "{\\p1}", "\n\n", "x" * 39]
TYPED = st.lists(st.sampled_from(PIECES), max_size=40).map(lambda pieces: "a" + "".join(pieces))


@given(TYPED, TYPED)
@example("Ann--", "Hi.")
def test_any_text_and_label_stay_inside_their_cues(label, text):
    turns = [Caption(0, 60, label, text), Caption(60, 61, "B", "End.")]
    for extension, wanted in (".srt", f"{label}:{text}B:End."), (".vtt", f"{text}End."):
        blocks = render(turns, extension, speed=1).removeprefix("WEBVTT\n\n").removesuffix("\n\n").split("\n\n")
        shown = [line for block in blocks for line in block.split("\n")[2:]]
        assert not any("-->" in line for line in shown)
        if extension == ".vtt":
            shown = [html.unescape(re.sub("<[^>]*>", "", line)) for line in shown]
        assert max(map(len, shown)) <= 42
        assert re.sub(r"[\s\u2060]", "", "".join(shown)) == "".join(wanted.split())


@pytest.mark.parametrize(("extension", "label"), [(".srt", "The Night Porter: "), (".vtt", "")])
def test_a_long_turn_becomes_cues_that_fit_and_share_its_time(extension, label):
    text = " ".join(f"This sentence, which is number {number}, fills a cue." for number in range(100, 160))
    turns = [Caption(0, 120, "The Night Porter", text), known(120, 121, 3)]
    *cues, _ = pysubs2.SSAFile.from_string(render(turns, extension, speed=1))
    lines = [line for cue in cues for line in cue.plaintext.splitlines()]
    assert (" ".join(lines), max(map(len, lines)) <= 42) == (label + text, True)
    assert [(cue.start, cue.end) for cue in cues] == [(start, start + 2000) for start in range(0, 120_000, 2000)]
