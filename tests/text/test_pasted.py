"""Scripts as other tools write them. Each must come out the same whole, by sentence and word by word."""

import itertools
import random

import pytest

from tests.text.test_incremental import CASES, alike, cut, spare, streamed, whole
from tests.text.test_script import merged, says, spoken
from workerpool.errors import InvalidRequest
from workerpool.text import Dialogue, SentenceStream, is_speakable, parse_script, silence_of
from workerpool.text.markup import MarkupStream, rewriting

NAMES, LIST = {"Mara": "a", "Finn": "b"}, ["a", "b"]


def by_sentence(pieces, voice):
    stream, dialogue = SentenceStream(voice), Dialogue(voice, spare)
    sentences = [sentence for piece in pieces for sentence in stream.feed(piece)] + stream.flush()
    dialogue.awaits_second_name(sentences)
    requests = [dialogue.options_for(sentence) for sentence in sentences if is_speakable(sentence, stream.voices)]
    return merged(turn for request in requests for turn in says(parse_script(**request)))


def by_word(pieces, voice):
    if isinstance(heard := streamed(pieces, voice), str):
        raise InvalidRequest(heard)
    return merged((who, text) for who, text, _ in heard[1:])


def at_once(text, voice):
    return merged(says(parse_script(text, voice)))


def check_streams(text, voice):
    for pieces in [text], text, cut(text, random.Random(0)):
        assert by_sentence(pieces, voice) == at_once(text, voice)
        assert alike(streamed(pieces, voice)) == alike(whole(text, voice))


@pytest.mark.parametrize("case", [case for case in CASES if "says" in case], ids=lambda case: case["name"])
def test_the_cases_by_sentence(case):
    assert by_sentence(case["text"], case["voice"]) == merged(case["says"])


WITH_COLONS = [
    *['"{}":', "“{}”:", "'{}':", "[{}]:", "({}):", "[{}:]", "<b>{}:</b>", "<p><strong>{}</strong>:", "<v {}>"],
    *["1. {}:", "12) **{}:**", "**3. {}:**", "[00:05] {}:", "(1:02:03) {}:", "00:05 - {}:", "**[00:05]** {}:"],
    *["[00:05 - 00:09] {}:", "10:30 PM {}:", "{} (00:05):", "{} [00:05]:", "🎙️ **{}:**", "{} 🎤:", "— {}:"],
    *["{} (excited):", "**{} (excited):**", "**{}** *(excited)*:", "**{}** *(excited):*", "{} [to the crowd]:"],
    *["{} (sighs. Then: loudly):", "(excited) {}:", "[laughs] {}:", "[{}] (excited):", "{}（笑）：", "{}&nbsp;:"],
    *['<span class="who">{}:</span>', "[pause 0s] {}:", ">> {}:", ">>{}:"],
]


@pytest.mark.parametrize(
    ("label", "voice"),
    [
        *itertools.product(WITH_COLONS, [NAMES, LIST]),
        *itertools.product(["[{}]", "**[{}]**", "【{}】", "[{} (excited)]", "<{}>", "Host ({}):"], [NAMES]),
    ],
)
def test_labels(label, voice):
    text = f"{label.format('Mara')} Out (at last).\n{label.format('Finn')} Go.\n{label.format('Mara')}\nNow."
    assert says(parse_script(text, voice)) == [("a", "Out (at last)."), ("b", "Go."), ("a", "Now.")]
    check_streams(text, voice)


@pytest.mark.parametrize(
    ("label", "names", "voice"),
    [
        *(
            (label, names, voice)
            for label in ["{}\n", "**{}**\n\n", "## {}\n", "    {} (V.O.)\r\n", "{} 0:05\n", "00:05 {}\n", "{} 0:05: "]
            for names, voice in [
                (["MARA", "FINN"], NAMES),
                (["Speaker 1", "Speaker 2"], LIST),
                (["Dr. Lee", "Ann Marie"], {"Dr. Lee": "a", "Ann Marie": "b"}),
            ]
        ),
        *itertools.product(["{}  00:05\n", "{}\t1:02:03\n"], [["Mara Lee", "Finn"]], [LIST]),
    ],
)
def test_a_name_above_its_speech(label, names, voice):
    first, second = map(label.format, names)
    text = f"{first}One.\n\n{second}Two.\n\n{first}Three."
    assert says(parse_script(text, voice)) == [("a", "One."), ("b", "Two."), ("a", "Three.")]
    check_streams(text, voice)


@pytest.mark.parametrize("voice", [NAMES, LIST, {"1": "a", "2": "b"}, "a"])
@pytest.mark.parametrize(
    "text",
    ["- Mara\n- Finn", "Who?\nFinn.\nGo.", "Ask\nFinn about it", "Who? Finn\nGo.", "Lunch 12:30\nTea 4:00\n2\nGo"],
)
def test_a_name_with_no_colon_is_otherwise_spoken(text, voice):
    assert at_once(text, voice) == merged([("a", text)])
    check_streams(text, voice)


@pytest.mark.parametrize(
    ("voice", "message"), [(LIST, "'MARA'.*'FINN'.*an object"), ({"Mara": "a", "Fin": "b"}, "'Fin'.*'FINN'")]
)
def test_a_screenplay_with_unmapped_names_is_refused(voice, message):
    with pytest.raises(InvalidRequest, match=message):
        parse_script("MARA\nOne.\n\nFINN\nTwo.\n\n" * 2, voice)


@pytest.mark.parametrize("voice", [NAMES, {"1": "a", "2": "b"}])
def test_numbers_that_the_mapping_misses_are_refused(voice):
    with pytest.raises(InvalidRequest, match=r"no line in the script.*'Speaker 0'"):
        parse_script("SPEAKER_00: One.\nSPEAKER_01: Two.", voice)


def test_a_lone_note_takes_no_voice_from_a_list():
    assert at_once("Mara: a.\nNote: b.", LIST) == [("a", "MaraaNoteb")]
    assert at_once("Mara: a.\nNote: b.\nFinn: c.", LIST) == [("a", "aNoteb"), ("b", "c")]


@pytest.mark.parametrize(
    ("text", "voice"),
    [
        ("[S1] One. [S2] Two.", LIST),
        ("**[S1]** One.**[S2]** Two.", LIST),
        ("[1]: One. [2]: Two.", LIST),
        ("1. [S1]\nOne.\n2. [S2]\nTwo.", LIST),
        ("[Speaker 1] One. [Speaker 2]: Two.", {"1": "a", "2": "b"}),
        ("<p><b>Mara:</b> One.</p><p><b>Finn:</b> Two.</p>", NAMES),
        ("Mara: One.<br>Finn: Two.", LIST),
        ("<mara>One.</mara> <finn>Two.</finn>", NAMES),
        ('<speak><voice name="Mara">One.</voice><voice name="Finn">Two.</voice></speak>', NAMES),
        ("Speaker 2 (Mara): One.\nSpeaker 1 (Finn): Two.", NAMES),
        ("Host (a): One.\nHost (b): Two.", {"Host (a)": "a", "Host (b)": "b"}),
        ('[\n  {\n    "text": "One.",\n    "speaker": 1\n  },\n  {"speaker": "2", "text": "Tw\\u006f."}\n]', LIST),
        (
            '```json\n[{"speaker": "Mara", "text": "One.", "mood": null}, {"speaker": "Finn", "text": "Two."}]\n```',
            NAMES,
        ),
        ('\ufeff{"speaker": "Mara", "text": "One."}\r\n{"speaker": "Finn", "text": "Two."}', LIST),
        ("WEBVTT\n\n00:01.000 --> 00:02.000\n<v Mara>One.</v>\n\n00:02.000 --> 00:03.000\n<v.loud Finn>Two.", LIST),
        (
            "1\r\n00:00:01,000 --> 00:00:02,000\r\nMARA: One."
            "\r\n\r\n2\r\n00:00:03,000 --> 00:00:04,000\r\n- FINN: Two.",
            NAMES,
        ),
    ],
)
def test_formats_with_two_speakers(text, voice):
    assert says(parse_script(text, voice)) == [("a", "One."), ("b", "Two.")]
    check_streams(text, voice)


@pytest.mark.parametrize(
    ("text", "voice"),
    [
        ("It is [S2] and [2]: so.", "a"),
        ("See [2], or if x[1]: so.", LIST),
        ("10:30 is late.", LIST),
        ("Note: the lid is hot.", LIST),
        ("Note: the lid is hot.", NAMES),
        ("I met her (Finn): she waved.", NAMES),
        ("Finn (the elder) waved.", NAMES),
        ("[Music] It begins.", NAMES),
    ],
)
def test_what_is_no_label_is_spoken(text, voice):
    assert says(parse_script(text, voice)) == [("a", text)]
    check_streams(text, voice)


@pytest.mark.parametrize("text", ["[Mara] One.\n[Finn] Two.", "Host (Mara): One.\nHost (Finn): Two."])
def test_names_that_only_a_whole_text_can_tell(text):
    assert says(parse_script(text, LIST)) == [("a", "One."), ("b", "Two.")]
    for read in by_sentence, by_word:
        with pytest.raises(InvalidRequest, match="Cannot tell which names"):
            read(text, LIST)


@pytest.mark.parametrize("read", [at_once, by_sentence, by_word])
@pytest.mark.parametrize(
    ("text", "voice", "message"),
    [
        ("Mara: a.\nSiobhan: b.", {"Mara": "a", "Siobahn": "b"}, "'Siobahn'.*'Siobhan'"),
        ("[Mara] a.\n[Siobhan] b.", {"Mara": "a", "Siobahn": "b"}, "'Siobahn'.*'Siobhan'"),
        ("Mara: a.\n**Fin (sadly):** b.", NAMES, "'Finn'.*'Fin'"),
        ("Mara: a.\n<v Fin>b.", NAMES, "'Finn'.*'Fin'"),
        ("Mara: a.\nThe old man: b.\nMara: c.\nThe old man: d.", NAMES, "'Finn'.*'The old man'"),
        ("Ann: a.\nBo: b.", {"1": "a", "2": "b"}, "'Speaker 1', 'Speaker 2'.*'Ann'"),
        ("Mara: a.\nFinn: b.\nAnn: c.", LIST, "'Mara'.*'Finn'.*'Ann'"),
    ],
)
def test_speakers_in_doubt_are_refused(read, text, voice, message):
    with pytest.raises(InvalidRequest, match=message):
        read(text, voice)


@pytest.mark.parametrize("read", [by_sentence, by_word])
def test_a_streams_names_take_a_lists_voices_in_order(read):
    assert read("Finn: a. Mara: b.\nDr. Lee: c.\nFinn: d.", LIST) == [("a", "aMarab"), ("b", "c"), ("a", "d")]
    assert read("Tides\nFinn: a.\nMara: b.\nFinn: c.", LIST) == [("a", "Tidesa"), ("b", "b"), ("a", "c")]
    for text in "Finn: a.\nThe old man: b.\nThe old man: c.", "Finn: a.\nSpeaker 2: b.":
        with pytest.raises(InvalidRequest, match="Cannot tell which names"):
            read(text, LIST)


def test_a_sentence_can_be_asked_for_again_while_a_spare_voice_is_fetched():
    answers = [TimeoutError(), "z"]

    def fetch(_):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    dialogue = Dialogue("a", fetch)
    dialogue.options_for("Speaker 1: One.")
    with pytest.raises(TimeoutError):
        dialogue.options_for("Two:\nSpeaker 2: Three.")
    assert says(parse_script(**dialogue.options_for("Two:\nSpeaker 2: Three."))) == [("a", "Two:"), ("z", "Three.")]


@pytest.mark.parametrize(
    "text",
    [
        '[{"speaker": "1", "text": "One."}, {"speaker": "2", "line": "Two."}]',
        '[{"speaker": "1", "text": "One."}, {"speaker": "2", "text": "Tw',
        "[{'speaker': '1', 'text': 'One.'}]",
    ],
)
def test_a_broken_json_script_is_refused(text):
    with pytest.raises(InvalidRequest, match="JSON script"):
        parse_script(text, LIST)


@pytest.mark.parametrize(
    ("text", "voice", "warned"),
    [
        ("Mara: a.\nFinn: b.\nNote: c.\nNote: d.", NAMES, []),
        ("Hello.", "a", []),
        ("Mara: a.\nMara: b.", "a", []),
        ("Mara: a.\nNote: b.", NAMES, ["'b' (for 'Finn') has no lines"]),
        ("Mara: a.\nFinn:", NAMES, ["'b' (for 'Finn') has no lines"]),
        ("Speaker 2: a.", ["a", "b", "c"], ["'a' has no lines", "'c' has no lines"]),
        ("Mara: a.\nFinn: b.\nAnn: c.\nAnn: d.", NAMES, ["'Ann' starts 2 lines"]),
        ("Mara: a.\nFin: b.\nFinn: c.", NAMES, ["'Fin' starts 1 line "]),
        ("Mara: a.\nFinn, laughing: b.\nFinn: c.", LIST, ["'Finn, laughing' starts"]),
        ("Speaker 1: a.\nSpeaker 2 - Finn: b.\nSpeaker 2: c.", LIST, ["'Speaker 2 - Finn' starts"]),
        ("Mara: a.\nSo here it is: b.\nFinn: c.", NAMES, []),
    ],
)
def test_warnings(text, voice, warned):
    warnings = parse_script(text, voice).warnings
    assert all(part in warning for part, warning in zip(warned, warnings, strict=True))


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("<H1>Tides</H1><ul><li>high</li><li>l<em>o</em>w</li></ul>", "Tides. high. low"),
        ('<a\n  href="/a?b=1. C">A map</a><img src=m.png alt="x"/>here<!-- No. Not\nthis -->.', "A map here."),
        ("<!DOCTYPE html>\n<html><head><style>p {a: b}</style></head>\n<body>Hi</body></html>", "Hi"),
        ("<table><tr><td>Tea</td><td>3</td></tr><tr><td>Jam</td><td>4</td></tr></table>", "Tea, 3. Jam, 4"),
        ("Use `<div>`, <code>ls</code>, H<sub>2</sub>O, 10<sup>3</sup>.<sup>[4]</sup>", "Use <div>, ls, H2O, 10^3."),
        ("&lt;b&gt; &amp;amp; &#x2019;&nbsp;&#128512;&eacute; &copyright;", "<b> &amp; ' é &copyright;"),
        ('<?xml version="1.0"?><speak><prosody rate="slow"><s>One.</s><s>Two.</s></prosody></speak>', "One. Two."),
        ("<say-as interpret-as='digits'>12</say-as> <mark name='m'/><sub alias='R &amp; D'>RD</sub>", "12 R & D"),
        (
            "1\n0:00:01,000 --> 0:00:02,000\n{\\an8}We went to\n\n"
            "2\n0:00:03,000 --> 0:00:04,000\n<i>Paris</i> in\n1984\n",
            "We went to Paris in 1984",
        ),
        (
            "WEBVTT - A\nKind: captions\n\nNOTE by\nAnn\n\n"
            "intro\n00:01.000 --> 00:02.000 align:start\nHi<00:01.500><c.red> there</c>",
            "Hi there",
        ),
        ("[00:00.000 --> 00:02.000] Hi there", "Hi there"),
        (
            "Old[^1] and tall.[^note] So.[2][3] Yes【4:0†source】.\n\n[^1]: From 1900.",
            "Old and tall. So. Yes. From 1900.",
        ),
        ('See [one][1] and [two][].\n\n[1]: https://a.example "A"\n[two]: ./two.md', "See one and two."),
        ("Run:\n~~~c++\nx\n~~~\n  ``` sh\ny\n```", "Run: x. y"),
        ("Fruit | Ripe\n:-- | --:\nPear | ✔️\nFig | ❌\nSo a | b", "Fruit, Ripe. Pear, yes. Fig, no. So a, b"),
        ("| ✅ | ✅ done | ✗ | a<br>b |", "yes, done, no, a b"),
        (
            "So $x^2 + 1$, $2$ and \\(y\\) give\n$$\n\\boxed{\\text{4 cm}}\n$$\nor \\[ z \\] for \\$5",
            "So x^2 + 1, 2 and y give. 4 cm. or z for $5",
        ),
        ("<tr><td> ✔️ </td><td class='x'>&#10007;</td><td>%</td><td>✅ so</td></tr>", "yes, no, %, so"),
        ("$2\\frac{1}{2}$, \\dfrac{a + b}{\\frac{c}{2}} or \\(\\frac{1}{2}3\\)", "2 1/2, (a + b)/(c/2) or 1/2 3"),
        ("3 ✖️ ➖4 ➕ 6 ➗ 2", "3 × −4 + 6 ÷ 2"),
        ("from the porch.* Then _She waves", "from the porch. Then She waves"),
        (
            "*She waves. He nods.* _So it goes. On and on._ ~~Not this. Nor that.~~",
            "She waves. He nods. So it goes. On and on. Not this. Nor that.",
        ),
        (
            '# Plan 😀\nWe go\non foot  \n\n**Gear**\nA (big) "tent"\n\nWhy?\n\nSo:\n- a\n- b',
            'Plan. We go on foot. Gear. A (big) "tent". Why? So: a. b',
        ),
        ("1. Call\n   Ann and\nthen Bo\n2) Go\nThat is all", "1. Call Ann and then Bo. 2) Go. That is all"),
        ("com- \n pletely ice\u00ad\nbound", "completely icebound"),
        (
            "well-\nknown, anti-\nNazi, mother-\nin-\nlaw, pre-\nand post-war, B-\n52 -\nso",
            "well-known, anti-Nazi, mother-in-law, pre- and post-war, B-52 - so",
        ),
        ("Wait… so – 3–4", "Wait... so - 3–4"),
    ],
)
def test_markup(text, result):
    assert spoken(text) == result
    check_streams(text, "a")


def test_a_named_reference_is_a_link_only_if_it_is_defined():
    assert spoken("[the map][M] [laughs][sighs]\r\n\r\n[m]: https://a.example\r\n") == "the map [laughs][sighs]"


def test_without_normalizing_only_labels_are_read():
    text = '[{"speaker": "1", "text": "<b>$x$</b> [pause] [S2] a-\\nb"}]'
    assert says(parse_script(text, LIST, normalize=False)) == [("a", "<b>$x$</b> [pause]"), ("b", "a-\nb")]


def test_a_pause_after_the_last_sentence_is_kept():
    stream = SentenceStream()
    assert list(map(silence_of, stream.feed("Bye. [pause 2s]\n[pause]") + stream.flush())) == [0, 3]


@pytest.mark.parametrize("start", ["<!--", '[{"text": "', "a|b\n-|-\n", '<a href="'])
def test_markup_in_doubt_is_read_a_bounded_number_of_times(start, monkeypatch):
    stream, reads, settled_end = MarkupStream([], normalize=True), [], rewriting.Rewriter._settled_end
    monkeypatch.setattr(rewriting, "LONG_DOUBT_CHARS", 20)
    monkeypatch.setattr(
        rewriting.Rewriter, "_settled_end", lambda self, *args: reads.append(self.held) or settled_end(self, *args)
    )
    for piece in [start, *["a | "] * 2000]:
        stream.feed(piece)
    assert stream.held > 8000
    assert sum(reads) < 20 * 8000
