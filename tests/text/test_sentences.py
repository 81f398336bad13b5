import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workerpool.text import SentenceStream, is_speakable, split_sentences
from workerpool.text.sentences import MAX_BUFFER_CHARS


def streamed(pieces, voice=None):
    stream = SentenceStream(voice)
    return [sentence for piece in pieces for sentence in stream.feed(piece)] + stream.flush()


def letters(text):
    return "".join(filter(str.isalnum, text))


@pytest.mark.parametrize(
    "marked",
    [
        "It costs 3.50. |Ask Dr. Lee! |Why? |so it goes.",
        "J. K. Rowling met the U.S. Army, e.g. Capt. Day. |So did I. |Fine.",
        "Pens, ink, etc. are at No. 5 until 9 p.m. |Then we go... or not... |Yes.",
        '"Stop!" she said. |"Why?" |He left. |(Really.) |**Bold.** |End',
        "今天下雨。|记得带伞！|他说：“好。”|再见",
        "आप कैसे हैं। |मैं ठीक हूँ॥ |ठीक",
        "كيف حالك؟ |بخير",
        "# Plan\n|1. Buy milk\r\n|2. Go home\n\n|- Rest",
        "See [St. Ives. A map](https://x.example/a.b?c). |Then go.",
        '看[地图。好](https://x.example/好。a "A. Map. Here")。|好',
        'Wait. |[pause 1. 5s] Now. |<break time="1s"/>\nGo.',
        "Speaker 1:\nHello.\n|Host:\n\nHi. |...",
    ],
)
def test_sentences(marked):
    text, expected = marked.replace("|", ""), [sentence.strip() for sentence in marked.split("|")]
    assert split_sentences(text) == streamed(text) == expected


@pytest.mark.parametrize("text", ["Hello there. ", "Really?\n", "你好。", "“你好。”", "नमस्ते।", "A heading\n"])
def test_a_sentence_is_released_by_the_character_that_completes_it(text):
    stream = SentenceStream()
    assert stream.feed(text[:-1]) == []
    assert stream.feed(text[-1]) == [text.strip()]
    assert stream.flush() == []


def test_a_cut_makes_no_label():
    text = "Ask. Speaker 2: no. [2] agrees.\nSpeaker 2: Yes."
    assert streamed(text, ["a", "b"]) == ["Ask.", "Speaker 2, no.", "(2) agrees.", "Speaker 2: Yes."]
    assert streamed("Ask. Ann: no. Bo: so.\nAnn: Yes.", {"Ann": "a"}) == ["Ask.", "Ann, no.", "Bo: so.", "Ann: Yes."]


@pytest.mark.parametrize("unit", ["word ", "and [pause 1s] ", "a [long link](https://x.example) ", "你好，"])
def test_a_run_on_is_cut_between_words_and_outside_tags(unit):
    sentences = split_sentences(unit * 400)
    assert max(map(len, sentences)) < 550
    assert " ".join(sentences).split() == (unit * 400).split() or all(s.endswith("，") for s in sentences)
    assert all(s.count("[") == s.count("]") and s.count("(") == s.count(")") for s in sentences)


@pytest.mark.parametrize("unit", ["x", "e\u0301", "\u0301", ". ", "[ ", "\n-"])
def test_the_buffer_is_bounded(unit):
    text = unit * 10_000
    released = SentenceStream().feed(text)
    assert len("".join(text.split())) - len("".join("".join(released).split())) <= 2 * MAX_BUFFER_CHARS
    assert max(map(len, released)) <= 2 * MAX_BUFFER_CHARS


def test_flush_starts_afresh():
    stream = SentenceStream()
    assert stream.feed("One. Two") + stream.flush() == ["One.", "Two"]
    assert stream.feed("Speaker 2: Three") + stream.flush() == ["Speaker 2: Three"]


@pytest.mark.parametrize("text", ["", " ...", "😀", "Speaker 1:", "[pause 99s]", "- [x] ", "[](https://x.example)"])
def test_unspeakable(text):
    assert not is_speakable(text)
    assert is_speakable(text + " 7")


TOKENS = [
    *' \n\r.!?…。।，:"“”[]()*3aB好',
    "Dr",
    "etc",
    "Speaker 2",
    "[pause 1s]",
    "<break",
    "](http://a.b",
    ". ",
    "。”",
]
TEXTS = st.lists(st.sampled_from([*TOKENS, "word " * 99, "x" * 1990]), max_size=40).map("".join)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TEXTS, st.lists(st.integers(1, 30), min_size=1, max_size=5))
def test_cuts_make_no_difference_and_nothing_is_lost(text, sizes):
    cuts = itertools.takewhile(lambda at: at < len(text), itertools.accumulate(itertools.cycle(sizes)))
    sentences = streamed(text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)]))
    assert sentences == streamed([text])
    assert letters("".join(sentences)) == letters(text)
    assert all(sentence and sentence == sentence.strip() for sentence in sentences)
