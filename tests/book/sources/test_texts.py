import pytest

from tests.book.sources.making import outline, pieces, read, skipped, texts, titles
from workerpool.errors import InvalidRequest

GUTENBERG = """The Project Gutenberg eBook of Tide

Title: Tide, or
       The Sea

Author: Ann Lee

Language: English

*** START OF THE PROJECT GUTENBERG EBOOK TIDE,
OR THE SEA ***

Produced by Bo and friends

RAIN

CONTENTS

 CHAPTER                PAGE

 A Word First . . . . . . v
 I. Rain . . . . . . . . 1
 II. Of the Sun, and of All That It Shone Upon in
     Those Days . . . . 9


A WORD FIRST

Read on.


CHAPTER I.
Rain

It fell--and _how_ it fell*--on the 12 boats that lay in the
harbour,[1] and on the town. [Pg 2]

[Illustration: The boats,
at rest.]

*A note.

   *   *   *

Chapter 9. That was where she stopped reading.

BOOK I. (_Folio_), CHAPTER I. (_Boats_).--These are the largest of all
the boats that lay in the harbour in those days, and of all that have
lain there since.


CHAPTER II. Of the Sun, and of All That It Shone Upon in
Those Days

It shone.

End of Project Gutenberg's Tide, by Ann Lee

*** END OF THE PROJECT GUTENBERG EBOOK TIDE ***

Section 1. Terms of use.
"""
SUN = "Chapter 2. Of the Sun, and of All That It Shone Upon in Those Days"


def test_a_gutenberg_text():
    book = read(GUTENBERG)
    assert (book.title, book.author, book.language) == ("Tide, or The Sea", "Ann Lee", "en")
    assert outline(book) == {
        "A WORD FIRST": ["RAIN.", "A WORD FIRST.", "Read on."],
        "Chapter 1. Rain": [
            "Chapter 1. Rain.",
            "It fell—and how it fell—on the 12 boats that lay in the harbour, and on the town.",
            "A note.",
            "Chapter 9. That was where she stopped reading.",
            "BOOK I. (Folio), CHAPTER I. (Boats).—These are the largest of all the boats that lay in the harbour in "
            "those days, and of all that have lain there since.",
        ],
        SUN: [f"{SUN}.", "It shone."],
    }
    unsaid = {"licence and imprint": 3, "contents list": 1, "pictures": 1, "page numbers": 1, "note marks": 3}
    assert skipped(book) == unsaid
    assert [piece.pause for piece in book.chapters[1].pieces] == [1.2, 0.6, 2.0, 0.6, 2.5]


@pytest.mark.parametrize(
    "saved",
    [
        GUTENBERG.replace("\n", "\r\n").encode("utf-8-sig"),
        GUTENBERG.replace("\n", "\r").encode(),
        GUTENBERG.replace("\n", " \t\n").encode("utf-16"),
    ],
    ids=["windows", "mac", "trailing-spaces"],
)
def test_how_it_was_saved_makes_no_difference(saved):
    assert read(saved).chapters == read(GUTENBERG).chapters


def test_two_books_in_one_file_each_lose_their_wrapper():
    assert texts(read(GUTENBERG * 2)) == texts(read(GUTENBERG)) * 2


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("CHAPTER IV.", "chapter v", ["Chapter 4", "Chapter 5"]),
        ("Chapter Twenty", "CHAPTER TWENTY-ONE: Sun", ["Chapter Twenty", "Chapter TWENTY-ONE. Sun"]),
        ("CHAPTER 1\n\nRAIN", "CHAPTER 2\n\nThe Sun", ["Chapter 1. RAIN", "Chapter 2. The Sun"]),
        ("I", "II", ["Chapter 1", "Chapter 2"]),
        ("1", "2", ["1", "2"]),
        ("I. RAIN", "II. SUN", ["1. RAIN", "2. SUN"]),
        ("Prologue", "Epilogue", ["Prologue", "Epilogue"]),
        ("BOOK I\n\nCHAPTER I", "BOOK II\n\nCHAPTER I", ["Book 1: Chapter 1", "Book 2: Chapter 1"]),
        ("CHAPTER I\n\nI\n\nSo.\n\nII", "CHAPTER II", ["Chapter 1", "Chapter 2"]),
        ("THE RAIN", "\nTHE SUN", ["THE RAIN", "THE SUN"]),
        ("Chapitre I", "Chapitre II", ["Chapitre 1", "Chapitre 2"]),
        ("第一章 雨", "第二章 晴", ["第一章 雨", "第二章 晴"]),
        (
            "Chapter 1\nChapter 2\nChapter 3\n\nChapter 1\n\nSo.\n\nChapter 2",
            "Chapter 3",
            ["Chapter 1", "Chapter 2", "Chapter 3"],
        ),
        ("1. Eggs", "2. Milk", ["book"]),
        ("Chapter 3 was hard.", "Part one, she thought, was over.", ["book"]),
    ],
)
def test_headings(first, second, expected):
    assert titles(read(f"{first}\n\nIt fell.\n\n{second}\n\nIt shone.\n")) == expected


def test_a_text_with_no_blank_lines():
    long = "It fell on the town " + "and on the sea " * 8 + "all day."
    book = read(f"Chapter 1\n{long}\n“Go.”\n***\nHe went.\nChapter 2\nIt shone.")
    assert outline(book) == {
        "Chapter 1": ["Chapter 1.", long, '"Go."', "He went."],
        "Chapter 2": ["Chapter 2.", "It shone."],
    }


def test_page_numbers_inside_sentences_are_not_chapters():
    line = "and the rain fell on all of the boats that lay in the harbour"
    book = read(f"Then {line}\n\n1\n\n{line}\n\n2\n\n{line}.\n\n3\n\nIn 1851 it shone.")
    assert texts(book) == [f"Then {line} {line} {line}.", "In 1851 it shone."]
    assert skipped(book) == {"page numbers": 3}


def test_a_long_opening_is_a_chapter_of_its_own():
    assert titles(read("Words go on. " * 60 + "\n\nChapter 1\n\nSo.")) == ["book", "Chapter 1"]


def test_markdown():
    book = read(
        "---\ntitle: 'Tide'\nauthor: Ann Lee\n---\n# The Tide\n\n## Contents\n\n- [Rain](#rain)\n- [Sun](#sun)\n\n"
        "## Rain {#rain}\n\nIt **fell**[^1] on [the map](https://example.com).\n![A boat](boat.png)\n\n---\n\n"
        "### Later\n\n```sh\n# a comment\n```\n\n[pause 3s]\n\nSun\n---\n\n- one\n- two\n\n[^1]: A note.\n",
        name="a.md",
    )
    assert (book.title, book.author) == ("Tide", "Ann Lee")
    assert outline(book) == {
        "Rain": ["The Tide.", "Rain.", "It fell on the map.", "Later.", "a comment."],
        "Sun": ["Sun.", "one. two.", "A note."],
    }
    assert [piece.pause for piece in book.chapters[0].pieces] == [2.0, 1.2, 2.0, 1.2, 3.0]
    assert skipped(book) == {"hidden text": 1, "pictures": 1, "note marks": 2, "link addresses": 3, "contents list": 1}


def heard(book):
    return [(book.speakers[piece.speaker].voice, piece.text) for piece in pieces(book)]


@pytest.mark.parametrize(
    ("text", "voice"),
    [
        ("Speaker 1: Hi.\nSpeaker 2: Yes.\n\nNote: more.\nSpeaker 1: Bye.", ["a", "b"]),
        ("Speaker 2: Hi.\nSpeaker 1: Yes.\n\nNote: more.\nSpeaker 2: Bye.", ["b", "a"]),
        ("**Mara:** Hi.\n\n**Finn (sad):** Yes.\n\nNote: more.\n\n**Mara:** Bye.", ["a", "b"]),
        ("MARA\nHi.\n\nFINN\nYes.\n\nNote: more.\n\nMARA\nBye.", {"Finn": "b", "Mara": "a"}),
        ("## Mara\nHi.\n\n## Finn\nYes.\n\nNote: more.\n\n## Mara\nBye.", {"Finn": "b", "Mara": "a"}),
        (
            '[{"speaker": "1", "text": "Hi."}, {"speaker": "2", "text": "Yes.\\n\\nNote: more."},\n'
            '{"speaker": "1", "text": "Bye."}]',
            ["a", "b"],
        ),
    ],
)
def test_scripts(text, voice):
    assert heard(read(text, voice)) == [("a", "Hi."), ("b", "Yes."), ("b", "Note: more."), ("a", "Bye.")]


def test_a_speaker_keeps_the_voice_in_a_chapter_of_their_own():
    book = read("Chapter 1: Rain\n\nMara: Hi. [pause 5s] So.\nFinn: Yes.\n\nChapter 2: Sun\n\nFinn: Bye.", ["a", "b"])
    assert titles(book) == ["Chapter 1. Rain", "Chapter 2. Sun"]
    assert [voice for voice, _ in heard(book)] == ["a", "a", "a", "b", "a", "b"]
    assert (pieces(book)[1].text, pieces(book)[1].pause) == ("Hi.", 5)


def test_a_name_under_a_heading_is_a_label_and_not_its_title():
    book = read("SCENE I\n\nMARA\n\nHi.\n\nSCENE II\n\nFINN\n\nYes.\n\nSCENE III\nMara: so", {"Mara": "a", "Finn": "b"})
    assert titles(book) == ["Scene 1", "Scene 2", "Scene 3"]
    assert heard(book)[1::2] == [("a", "Hi."), ("b", "Yes."), ("a", "so.")]


def test_a_script_may_have_many_speakers_and_leave_them_without_voices():
    book = read("\n".join(f"Speaker {number}: Hi." for number in range(1, 7)), "a")
    assert [speaker.voice for speaker in book.speakers] == ["a", None, None, None, None, None]


def test_names_that_leave_the_voices_open_are_refused():
    with pytest.raises(InvalidRequest, match="Cannot tell which names"):
        read("Mara: Hi.\nFinn: Yes.\nJo: No.", ["a", "b"])


def test_a_mistyped_name_is_refused():
    with pytest.raises(InvalidRequest, match="'Fin'"):
        read("Mara: Hi.\nFinn: Yes.", {"Mara": "a", "Fin": "b"})


@pytest.mark.parametrize("voice", ["a", ["a", "b"]])
@pytest.mark.parametrize(
    ("quoted", "said"),
    [
        ("Speaker 2: Stop. [pause 5s] Now.", ["Speaker 2, Stop. [pause 5s] Now."]),
        (
            "Note: wet paint.\n\nWanted: a cook.\n\nReward: none.",
            ["Note: wet paint.", "Wanted: a cook.", "Reward: none."],
        ),
    ],
)
def test_a_label_quoted_in_prose_changes_no_voice(voice, quoted, said):
    book = read(f"She read it.\n\n{quoted}\n\nShe left.\n\nIt rained.", voice)
    assert heard(book) == [("a", text) for text in ["She read it.", *said, "She left.", "It rained."]]
    assert max(piece.pause for piece in pieces(book)) < 5


@pytest.mark.parametrize(
    ("headings", "wanted"),
    [
        (["One", "Two"], ["One", "Two"]),
        (["=== Chapter 1 ===", "=== Chapter 2 ==="], ["Chapter 1", "Chapter 2"]),
        (["Ch. 1 - Rain", "Ch. 2 - Sun"], ["Chapter 1. Rain", "Chapter 2. Sun"]),
        (
            ["Chapter One Hundred", "Chapter One Hundred and One"],
            ["Chapter One Hundred", "Chapter One Hundred and One"],
        ),
        (["One.", "Two."], ["book"]),
        (["One", "Seven"], ["book"]),
    ],
)
def test_headings_as_writers_type_them(headings, wanted):
    assert titles(read("".join(f"{heading}\n\nIt fell, and fell.\n\n" for heading in headings))) == wanted


def test_front_matter_may_have_capitals():
    book = read("---\nTitle: Tide\nAuthor: Ann\n---\n\nIt fell.", name="book.md")
    assert (book.title, book.author, texts(book)) == ("Tide", "Ann", ["It fell."])
