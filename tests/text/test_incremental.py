import itertools
import json
import random
import re

import pytest

from tests.support import FIXTURES
from workerpool.errors import InvalidRequest
from workerpool.text import Dialogue, ScriptStream, parse_script
from workerpool.text.incremental import script
from workerpool.text.incremental.patterns import whole_words
from workerpool.text.markup import MarkupStream

CASES = [case for name in ("scripts.json", "pasted.json") for case in json.loads((FIXTURES / name).read_text())]
CAST = {"1": "a", "2": "b", "Host": "c", "The old Fox": "d"}


def spare(taken):
    return next(name for name in "wxyz" if name not in taken)


def add(heard, passages, voices, continues=False):
    """`heard` is the opening pause, then [voice, text, pause] for each turn."""
    for number, passage in enumerate(passages):
        for index, turn in enumerate(passage.turns):
            if continues and number == index == 0:
                assert heard[-1][::2] == [voices[turn.speaker], 0]
                heard[-1][1] += " " + turn.text
            else:
                heard.append([voices[turn.speaker], turn.text, 0])
        heard[-1][2] = round(heard[-1][2] + passage.pause, 6)


def whole(text, voice, normalize=True):
    heard = [[None, "", 0]]
    try:
        parsed = parse_script(text, voice, normalize=normalize, split_turns=False)
    except InvalidRequest as error:
        return heard if "nothing to say" in error.message else error.message
    voices = [speaker.voice for speaker in parsed.speakers]
    add(heard, parsed.passages, voices)
    return heard


def streamed(pieces, voice, normalize=True, final=True):
    stream, dialogue, heard = ScriptStream(voice, normalize=normalize), Dialogue(voice, spare), [[None, "", 0]]
    try:
        for more in [*map(stream.feed, pieces), stream.feed("", final=final)]:
            voices = list(map(dialogue.voice_of, more.speakers))
            add(heard, more.passages, voices, more.continues)
    except InvalidRequest as error:
        return error.message
    return heard


def alike(heard):
    """A stop that ends a line may come after the space at which the line's last word went out."""
    return (
        heard
        if isinstance(heard, str)
        else [[who, re.sub(" +([.,])", r"\1", text), pause] for who, text, pause in heard]
    )


def cut(text, rng):
    ends = sorted(rng.sample(range(len(text) + 1), rng.randint(0, len(text) // rng.choice([1, 4, 20]))))
    return [text[start:end] for start, end in itertools.pairwise([0, *ends, None])]


@pytest.mark.parametrize("case", [case for case in CASES if "status" not in case], ids=lambda case: case["name"])
@pytest.mark.parametrize("normalize", [True, False])
def test_the_contracts_scripts(case, normalize):
    text, voice = case["text"], case["voice"]
    expected = alike(whole(text, voice, normalize))
    for pieces in [text], text, cut(text, random.Random(0)):
        assert alike(streamed(pieces, voice, normalize)) == expected


TOKENS = [
    *[" "] * 14,
    *["\n"] * 4,
    *"\r\t\u00a0\u2028\x1f*_`~#|>-+:.,!\"[]()<\\/12ax好。，：”😀\u200b\u200d\u0301",
    *["word", "two words", "**", "***", "__", "~~", " *a", "b* ", " _a", "b_ ", "\n# ", " #", "\n- ", "[x] ", "\n| "],
    *["\nSpeaker 1:", "\n**Speaker 2:**", "\n[2]", "\n[ s 1 ]", "\nHost:", "\nThe old", " Fox:", "\r\n"],
    *["Speaker", " 2", "speaker 1:", "Voice input:"],
    *["[pause 1.5s]", "[pause", " 0 ms ]", '<break time="1s"/>', "<break time", "= 2 >", "</break>"],
    *["[a map](https://x.example)", "![", "](http://a.b", "](地图。", "好.md)", ' "a title")'],
    *["\x1b[31m", "。好", "，好"],
    *["<b>", "</b>", "<p>", "<br>", "<i", " x=1>", "<!--", "-->", "&amp;", "&#10;", "$", "$$", "\\boxed{", "}", "\\("],
    *["\n1\n", "00:01.000 --> 00:02.000\n", "[^1]", "[1]", "]: http://a.b", "\n```", "\n--|--\n", "✅", "\n\n", "-\n"],
    *["[S2]", "\n1. ", "\n[00:05] ", " (slowly)", "\n[Host]", "\nHost", "[pause]", "<break/>", "\u00ad", "–", "…"],
    *['\n[{"speaker": 2, "text": "', '"}]', "\n<v Host>", "\\frac{1}{2}", "<td>", "</td>", "  0:05", "\nSpeaker 2"],
]  # fmt: skip
EVERYONE = "Host:\nThe old Fox:\nSpeaker 2:\nSpeaker 1:\n"


@pytest.mark.parametrize("normalize", [True, False])
def test_any_pieces_of_any_text_give_what_the_whole_text_gives(normalize):
    rng = random.Random(1)
    for _ in range(800):
        tokens = rng.sample(TOKENS, rng.choice([8, 20, len(TOKENS)]))
        text = "".join(rng.choices([*tokens, " ", "so"], k=rng.randint(1, 40)))
        text = EVERYONE + text  # With a mapped name yet to speak, a stream refuses any other name.
        expected = alike(whole(text, CAST, normalize))
        assert alike(streamed(text, CAST, normalize)) == expected, text
        assert alike(streamed(cut(text, rng), CAST, normalize)) == expected, text


def test_where_pieces_are_cut_changes_no_markup():
    rng = random.Random(3)
    for _ in range(500):
        text = "".join(rng.choices(rng.sample(TOKENS, 20), k=rng.randint(1, 40)))
        stream = MarkupStream(["a", "b"], normalize=True)
        at_once = stream.feed(text, final=True)
        for pieces in text, cut(text, rng):
            assert "".join(map(stream.feed, pieces)) + stream.feed("", final=True) == at_once, text


@pytest.mark.parametrize(
    "text",
    [
        "Then Dr. Lee paid *3.50*, and [left](https://x.example).\n" * 60,
        *(f"So {mark}a {'b ' * count}c{mark} d" for mark in ("*", "_", "~~") for count in range(496, 500)),
        f"See [{'a long caption, ' * 300}too](https://x.example) now. [pause 1s] Go.",
        "on and on—" * 120,
        f"At https://x.example/{'a' * 600} now",
        f"| {'cell | ' * 500}\nAfter.",
    ],
    ids=lambda text: f"{text[:5]} {len(text)}",
)
def test_long_turns_and_long_marks(text):
    assert streamed(cut(text, random.Random(2)), "a") == whole(text, "a")


@pytest.mark.parametrize(
    "marked",
    [
        *["Well, it is| ne", "Note: 2 * 3 is| si", "Use max_size or x**2| ", "As [1] says, a < b| ", "# A heading| #"],
        *[
            "See| *the ol",
            "See| _the old ",
            "See| ~~the old ",
            "So, see| [the old map](https://x",
            "So, wait| [pause 1",
        ],
        *[
            "So, wait| <break time=",
            "Go.|\nSpeaker ",
            "Go.|\nThe old ",
            "Go.\nThe old man| ",
            "Go.|\n- [x] ",
            "Go.|\n[2] ",
        ],
        *["|... ", "|[pause 1s] "],
        *[
            "It is $5 and a bit| m",
            "So, let| $n + ",
            "So, a| <b class=",
            "It was| com-\n",
            "Go.|\n12\n00:00",
            "Go.|\nAnn ",
        ],
    ],
)
def test_only_what_is_in_doubt_is_held_back(marked):
    settled, _, in_doubt = marked.partition("|")
    assert streamed(settled + in_doubt, CAST, final=False) == whole(settled, CAST)


@pytest.mark.parametrize(
    ("text", "released"),
    [("**Very *much* so** ", "Very much so"), ("A [map](https://x.example) ", "A map"), ("好。再", "好.")],
)
def test_a_closed_mark_is_released_at_the_next_gap(text, released):
    assert streamed(text, "a", final=False)[1:] == [["a", released, 0]]


@pytest.mark.parametrize("normalize", [True, False])
def test_prose_flows_word_by_word(normalize):
    stream, words = ScriptStream("a", normalize=normalize), ["It", "costs", "3.50,", "or", "so", "Dr.", "Lee", "says."]
    assert [stream.feed(word + " ").passages[0].turns[0].text for word in words] == words


def test_the_first_voice_speaks_until_there_is_a_label():
    assert streamed("Title\nSpeaker 2: Hi.", ["a", "b"])[1:] == [["a", "Title", 0], ["b", "Hi.", 0]]


@pytest.mark.parametrize("rest", ["Finn: No.", "Finn:No", "Mara: No.", "Speaker 1: No.", "No."])
def test_a_name_below_a_title_is_read_as_in_the_whole_text(rest):
    text = f"The tides of May.\nMara: Hi. So.\n{rest}"
    for pieces in [text], text, cut(text, random.Random(0)):
        assert by_voice(streamed(pieces, ["a", "b"])) == by_voice(whole(text, ["a", "b"]))


def by_voice(heard):
    return [(who, " ".join(turn[1] for turn in turns)) for who, turns in itertools.groupby(heard, lambda t: t[0])]


@pytest.mark.parametrize("numbers", list(itertools.permutations(range(4), 3)))
def test_numbers_get_the_voices_of_the_whole_text_or_an_error(numbers):
    text, voice = "".join(f"Speaker {number}: Hi.\n" for number in numbers), ["a", "b", "c"]
    heard = streamed(text, voice)
    assert heard == whole(text, voice) or (0 in numbers and "changes who gets" in heard)


def test_a_label_with_no_words_still_counts_for_the_voices():
    text = "Speaker 0:\nSpeaker 1: Hi."
    assert streamed(text, ["a", "b"]) == streamed([text], ["a", "b"]) == whole(text, ["a", "b"])


def test_a_bad_pause_is_refused_as_in_the_whole_text():
    assert "0 to 30 s" in streamed("Wait [pause 99s] now", "a", final=False) == whole("Wait [pause 99s]", "a")


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("start", "unit"), [("", "word "), ("[", "word "), ("| ", "a | "), ("", "x"), ("", "- ,\n")])
def test_text_is_read_a_bounded_number_of_times(start, unit, normalize, monkeypatch):
    stream, reads = ScriptStream(None, normalize=normalize), []
    monkeypatch.setattr(script, "LONG_DOUBT_CHARS", 20)
    monkeypatch.setattr(
        script, "whole_words", lambda text: reads.append(stream.held - stream._markup.held) or whole_words(text)
    )
    for piece in [start, *[unit] * 2000]:
        stream.feed(piece)
    assert reads
    assert sum(reads) < 12 * len(unit) * 2000
