import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import FIXTURES
from workerpool.errors import InvalidRequest
from workerpool.messages import Turn
from workerpool.text import is_speakable, parse_script
from workerpool.text.breaks import MAX_TURN_CHARS
from workerpool.text.markup import without_markup
from workerpool.text.script import Passage

CASES = [case for name in ("scripts.json", "pasted.json") for case in json.loads((FIXTURES / name).read_text())]


def letters(text):
    return "".join(filter(str.isalnum, text))


def says(script):
    return [(script.speakers[t.speaker].voice, t.text) for passage in script.passages for t in passage.turns]


def merged(turns):
    groups = itertools.groupby(turns, key=lambda turn: turn[0])
    return [(voice, letters("".join(text for _, text in group))) for voice, group in groups]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    if "status" in case:
        with pytest.raises(InvalidRequest) as refusal:
            parse_script(case["text"], case["voice"])
        assert refusal.value.status == case["status"]
        return
    script = parse_script(case["text"], case["voice"])
    assert merged(says(script)) == merged(case["says"])
    prompt = "\n".join(text for _, text in says(script))
    assert all(wanted in prompt for wanted in case.get("has", []))
    assert not any(unwanted in prompt for unwanted in case.get("never", []))
    if "silence" in case:
        assert sum(passage.pause for passage in script.passages) == case["silence"]


def spoken(text, voice="a", **options):
    return " ".join(text for _, text in says(parse_script(text, voice, **options)))


@pytest.mark.parametrize(
    "label",
    [
        *["Speaker 2:", "speaker2 :", "\t SPEAKER   2：", "**Speaker 2:**", "**Speaker 2**:", "__Speaker 2:__"],
        *["Speaker\u00a02:", "\u200eSpeaker ２：", "- Speaker 2:", "### Speaker 2:", "Speaker #2:", "SPEAKER_02:"],
        *["[2]", "[S2]", "[s2]:", "**[2]**", "[Speaker 2]", "[Speaker 2]:", "\x1b[1;32mSpeaker 2:"],
        *["🎙️ **Speaker 2:**", "`Speaker 2`:", "Speaker 2 (Finn):", "Finn (Speaker 2):", "[00:09] [S2]", "3. [2]:"],
        *["[S2] (slowly):", "[Speaker 2:]", "<v Speaker 2>"],
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\u2028"])
@pytest.mark.parametrize("normalize", [True, False])
def test_label_spellings(label, line_end, normalize):
    script = parse_script(f"Speaker 1: One.{line_end}{label} Two.", ["a", "b"], normalize=normalize)
    assert says(script) == [("a", "One."), ("b", "Two.")]


@pytest.mark.parametrize(
    ("text", "voice", "speakers"),
    [
        ("Hello.", None, [("Speaker 1", None)]),
        ("Hello.", ["a", "b"], [("Speaker 1", "a")]),
        ("Hello.", {"Host": "b"}, [("Speaker 1", "b")]),
        ("Speaker 3: x", "a", [("Speaker 3", "a")]),
        ("Speaker 2: x\nSpeaker 1: y", "a", [("Speaker 1", "a"), ("Speaker 2", None)]),
        ("Speaker 3: x\nSpeaker 1: y", ["a", "b", "c"], [("Speaker 1", "a"), ("Speaker 3", "c")]),
        ("Speaker 10: x\nSpeaker 9: y", ["a", "b"], [("Speaker 9", "a"), ("Speaker 10", "b")]),
        ("Speaker 0:\nSpeaker 1: y", ["a", "b"], [("Speaker 1", "b")]),
        ("Title\nSpeaker 2: x", ["a", "b"], [("Speaker 2", "b")]),
        ("Speaker 1: x\nSpeaker 2: y", {"2": "a", "speaker 1": "b"}, [("Speaker 1", "b"), ("Speaker 2", "a")]),
        ("Host: x\nSpeaker 2: y", {"Host": "a"}, [("Speaker 2", None), ("Host", "a")]),
        ("**HOST:** x\nhost: y", {"Host:": "a"}, [("HOST", "a")]),
        ("Zoe\u0308: x", {"Zoë": "a"}, [("Zoe\u0308", "a")]),
        ("主持人：你好\n嘉宾：好", ["a", "b"], [("主持人", "a"), ("嘉宾", "b")]),
        ("राम: एक\nसीता: दो", ["a", "b"], [("राम", "a"), ("सीता", "b")]),
        ("Dr. Lee: x\nMary-Ann O’Neil: y", ["a", "b"], [("Dr. Lee", "a"), ("Mary-Ann O’Neil", "b")]),
        ("Host: x\nAt 9:15 then\nhttps://a.example\nGuest: y", ["a", "b"], [("Host", "a"), ("Guest", "b")]),
        ("Host: ...\nGuest: y", ["a", "b"], [("Guest", "b")]),
        ("Note: x\nNote: y", ["a", "b"], [("Speaker 1", "a")]),
        ("Speaker 1: x\nHost: y\nGuest: z", ["a", "b"], [("Speaker 1", "a")]),
    ],
)
def test_casting(text, voice, speakers):
    assert [(speaker.label, speaker.voice) for speaker in parse_script(text, voice).speakers] == speakers


@pytest.mark.parametrize(
    ("text", "voice", "param", "message"),
    [
        ("", "a", "text", "nothing to say"),
        ("😀 \u200b\u3164\n---", "a", "text", "nothing to say"),
        ("Speaker 1:\nSpeaker 2: [pause 1s]", "a", "text", "nothing to say"),
        ("A: a\nB: b\nC: c\nD: d\nE: e", list("abcde"), "text", "5 speakers"),
        ("Host: x\nGuest: y", ["a", "b", "c"], "voice", "'Host'.*'Guest'"),
        ("Host: x\nHost: x\nGuest: y\nCaller: z", ["a", "b"], "voice", "'Guest'.*'Caller'"),
        ("x", {"1": "a", "Speaker 1": "b"}, "voice", "two voices"),
        ("x", {" ": "a"}, "voice", "cannot be a label"),
        ("x [pause 30.5s]", "a", "text", "0 to 30 s"),
        ("x [pause 31]", "a", "text", "0 to 30 s"),
        ("x [pause:99]", "a", "text", "0 to 30 s"),
        ("x [pause 100s]", "a", "text", "0 to 30 s"),
        ("x [pause 30001]", "a", "text", "0 to 30 s"),
        ("x [pause -1s]", "a", "text", "0 to 30 s"),
        pytest.param(f"x [pause {'9' * 5000}ms]", "a", "text", "0 to 30 s", id="endless pause"),
        pytest.param("x" + "[pause 30s]" * 1441, "a", "text", "12 hours", id="too many pauses"),
    ],
)
def test_refusals(text, voice, param, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        parse_script(text, voice)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    "text",
    [
        *["2*3*4 and (a+b)**2 and x**2 + y**2 and 2**(n)", "rm *.txt *.md", "f*** it", "5* hotel, 4* food"],
        *["snake_case_name and _private", "#1 in C# and F#", "-5 degrees", ">5 is more", "~5 or ~6", "a | b"],
        *["1. First", "<name> and <your name>", "[2] is a note", "[laughs](quietly)", "handlers[0](event.name)"],
        *["[pause for effect]", "See https://a.example/x_y_z", "Acme™ © 2020, A♠ ↔ ½", "don`t"],
        *["می\u200cخواهم", "क्\u200dष", "the speaker 3:30 slot", "Speakers: two"],
        *[
            "a < b and c > d",
            "if a<b and c>d",
            "cp <source> <dest>",
            "Enter <code> in <table> now",
            "List<U> or Box<T>",
        ],
        *["<https://a.example/>", "<ann@a.example>", "I <3 it", "$5 and $10", "$5-$10", "from $5 to 10$", "5$ or 6$"],
        *["$HOME/$USER and $PATH", "US$5, A$7", "It is $$ and that is $$$", "It is $$, not $$.", "costs $5,$6"],
        *["10:30 is late", "[00:05] is when", "Note: hot", "x[1] and m[i][2]", "[laughs][sighs]", "[1][2]", "[^a-z]"],
        *["AT&T; R&D; a &b c", "A* search", "C:\\text\\new", "Go 1 --> 2", "NOTE this", '{"a": 1, "b": 2}', "42"],
        *["Finn (quietly) left", "com- pletely", "[1]: see above"],
    ],
)
def test_text_stays_text(text):
    assert spoken(text) == text


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("*a* **b** ***c*** _d_ __e__ ~~f~~ `g`", "a b c d e f g"),
        ("**a *b* c** *a **b** c* **a *b*** ***a** b*", "a b c a b c a b a b"),
        ("_over two\nlines_ and _max_size_", "over two lines and max_size"),
        ("**Speaker 1: All bold.**", "All bold."),
        ("这是**重点**内容", "这是重点内容"),
        ("# One #\nTwo\n===\n> - three\n>\n* [x] four\n2. five\n\n    six\n***", "One. Two. three. four. 2. five. six"),
        ("| Item | Cost |\n|:--|--:|\n| Tea | 3 |", "Item, Cost. Tea, 3"),
        ("```python\nprint(1)\n```", "print(1)"),
        ("[a](https://x.example/A_(b)) ![b](img/c.png) [![c](d.svg)](/e) [d](#f)", "a b c d"),
        ("Look![here](https://x.example)", "Look!here"),
        ("请看[地图](docs/map.md)。", "请看地图."),
        ("good👩🏽‍🚀bye 🇫🇷 ❤️ 1️⃣ 🤷‍♂️", "good bye 1"),
        ("soft\u00adly\u200b\x00 \u202eso\u200dft\U000e0041", "softly soft"),
        ("\x1b[31mred\x1b[0m", "red"),
        ("5 \\* 3", "5 * 3"),
        ("他说：“好！”（１２：３０）再见。", '他说: "好!"(１２:３０)再见.'),
    ],
)
def test_cleaning(text, result):
    assert spoken(text) == result


@pytest.mark.parametrize(
    "text",
    [
        "Speaker 1: Speaker 2: x",
        "~~Speaker 2~~: x",
        "a\nSpeaker 2&#58; x",
        "a [pause 1s] speaker 2: x",
        "I told Speaker 2：x",
    ],
)
def test_text_never_reads_as_a_label(text):
    assert spoken(text).lower().endswith("speaker 2, x")


@pytest.mark.parametrize(
    ("tag", "seconds"),
    [
        *[("[pause 1.5s]", 1.5), ("[PAUSE: 2 seconds]", 2), ("[pause 250ms]", 0.25), ("[pause 0,5 s]", 0.5)],
        *[('<break time="500ms"/>', 0.5), ("<break  time=“3s” />", 3), ("**[pause 30s]** [pause 30s]", 60)],
        *[("[pause]", 1), ("[Pause]", 1), ("[pause:800]", 0.8), ("[pause 100]", 0.1), ("[pause 30]", 30)],
        *[("<break/>", 0.5), ("<break strength='x-strong'></break>", 1), ('<break strength="weak" time="2s"/>', 2)],
    ],
)
def test_pauses(tag, seconds):
    assert parse_script(f"{tag}Speak{tag}up.\nSpeaker 1: Bye.\n{tag}", "a").passages == [
        Passage([], seconds),
        Passage([Turn(0, "Speak")], seconds),
        Passage([Turn(0, "up."), Turn(0, "Bye.")], seconds),
    ]


def test_without_normalizing_turns_are_as_typed():
    typed = "**“Wait”**  [pause 99s] 😀 " + "on and " * 200 + "on"
    script = parse_script(f"Speaker 1: {typed}\n\n  # More\nSpeaker 2:\nSpeaker 2: ...", ["a", "b"], normalize=False)
    assert script.passages == [Passage([Turn(0, f"{typed}\n\n  # More"), Turn(1, "...")])]


@pytest.mark.parametrize(
    ("unit", "ending"),
    [
        ("Then Dr. Lee paid 3.50, and left. ", "left."),
        ("今天下雨，记得带伞。", "伞."),
        ('उसने कहा, "आप कैसे हैं।" ', '।"'),
        ("over the hill, ", "hill,"),
        ("wandering ", "wandering"),
        ("ne\u0301\u0316", ("n", "\u0316")),
    ],
)
def test_long_turns_are_cut_at_the_best_break(unit, ending):
    turns = [text for _, text in says(parse_script(unit * 400, "a"))]
    assert all(MAX_TURN_CHARS - 50 < len(text) <= MAX_TURN_CHARS for text in turns[:-1])
    assert all(text.endswith(ending) for text in turns)
    assert letters("".join(turns)) == letters(unit * 400)


# Pieces of a text, each with what is spoken of it.
NOISE = st.text('ax1 .,:!?*_`~#|<>-$&\\"“。😀\u200b\u200d\u0301é好न\t\n\r', max_size=12) | st.text(max_size=4)
PIECES = st.lists(
    NOISE.map(lambda text: text.replace("[", "").replace("\u3164", "")).map(lambda text: (text, text))
    | st.sampled_from(["a < b", "<your name>", "$5 and $10", "x[1]", "well-\nknown"]).map(
        lambda text: (f" {text} ", text)
    )
    | st.sampled_from(["word " * 60, "x" * 300, "A sentence, Dr. Lee. " * 20]).map(lambda text: (text, text))
    | st.sampled_from(
        [
            ("\nSpeaker 1: ", ""),
            ("\r\n**speaker 2：**", ""),
            (" so Speaker 2: ", "so Speaker 2"),
            (" [pause 1s] ", ""),
            (" [a link](https://x.example/1) ", "a link"),
            ("\n[00:05] **Speaker 1 (slowly):** ", ""),
            ('\n[{"speaker": 2, "text": "Any \\"post\\"?"}]\n', "Any post"),
            (' <p class="x">one <b>two</b></p> ', "one two"),
            (' <sub alias="Shivawn">Siobhan</sub> <break/> ', "Shivawn"),
            (" caf&eacute; &amp; it&#39;s ", "café its"),
            ("\n\n7\n00:00:01,000 --> 00:00:02,500\n", ""),
            (" noted[^1] [the guide][2] ", "noted the guide"),
            ("\n[2]: https://x.example/2\n", ""),
            ("\n```python\nprint(1)\n```\n", "print 1"),
            ("\n\nFruit | Ripe\n--- | ---\nPear | ✅\n\n", "Fruit Ripe Pear yes"),
            (" $n_1$ is \\(\\boxed{42}\\) ", "n1 is 42"),
            ("\n## Heading\n- com-\npletely ➖4 [pause] ", "Heading completely 4"),
        ]
    ),
    max_size=20,
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(PIECES, st.sampled_from([None, "a"]))
def test_every_letter_and_digit_is_kept_in_order(pieces, voice):
    text, expected = "".join(typed for typed, _ in pieces), letters("".join(said for _, said in pieces))
    assert is_speakable(without_markup(text, [], normalize=True)) == bool(expected)
    if expected:
        turns = [text for _, text in says(parse_script(text, voice))]
        assert letters("".join(turns)) == expected
        assert all(turn.splitlines() == [turn] and len(turn) <= MAX_TURN_CHARS for turn in turns)
        assert not any("Speaker 2:" in turn for turn in turns)
