"""Seeded books whose words are all different, so that a lost, repeated or moved one shows."""

import html
import itertools
import random
import re
import textwrap

import pytest

from tests.book.sources.making import pieces, read, read_epub, texts, titles
from workerpool.text import parse_script
from workerpool.text.breaks import MAX_TURN_CHARS

WORD = re.compile(r"[Ww]\d+x")
FORMS = ["{}"] * 12 + ["{},", "{}.", "{}!", "“{}”", "({})", "_{}_", "*{}*", "{}:", "{}--", "[{}]", "{} &", "{};"]


def made_up(seed):
    """Chapters, each a list of paragraphs."""
    rng, numbers = random.Random(seed), itertools.count()

    def paragraph():
        words = (f"{rng.choice('wwwW')}{next(numbers)}x" for _ in range(rng.choice([1, 3, 20, 200])))
        return " ".join(rng.choice(FORMS).format(word) for word in words) + "."

    return [[paragraph() for _ in range(rng.randint(1, 5))] for _ in range(rng.randint(2, 5))]


def as_text(chapters, width):
    names = [f"CHAPTER {number}." for number in range(1, len(chapters) + 1)]
    blocks = ["Contents", "\n".join(names)]
    for name, paragraphs in zip(names, chapters, strict=True):
        blocks += [name, *(textwrap.fill(text, width, break_on_hyphens=False) for text in paragraphs)]
    return read("\n\n".join(blocks))


def as_markdown(chapters):
    parts = (f"## Chapter {number}\n" + "\n\n".join(paragraphs) for number, paragraphs in enumerate(chapters, 1))
    return read("\n\n".join(parts), name="book.md")


def as_epub(chapters):
    """Its files end anywhere, whatever the chapters do."""
    elements = []
    for number, paragraphs in enumerate(chapters, 1):
        elements += [(number, f'<h2 id="c{number}">Chapter {number}</h2>')]
        elements += [(0, f"<p>{html.escape(text)}</p>") for text in paragraphs]
    pages, contents = {}, []
    for place, (number, element) in enumerate(elements):
        name = f"{99 - place // 3}.xhtml"
        pages[name] = pages.get(name, "") + element
        contents += [(f"Chapter {number}", f"{name}#c{number}")] if number else []
    return read_epub(pages, contents, version=2 + len(chapters) % 2)


FORMATS = {
    "wrapped": lambda chapters: as_text(chapters, 70),
    "unwrapped": lambda chapters: as_text(chapters, 9999),
    "markdown": as_markdown,
    "epub": as_epub,
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_word_is_said_once_in_order_in_its_chapter(form):
    for seed in range(40):
        chapters = made_up(seed)
        book = FORMATS[form](chapters)
        assert titles(book) == [f"Chapter {number}" for number in range(1, len(chapters) + 1)], seed
        for chapter, paragraphs in zip(book.chapters, chapters, strict=True):
            said = " ".join(piece.text for piece in chapter.pieces)
            assert WORD.findall(said) == WORD.findall(" ".join(paragraphs)), seed
        assert max(map(len, texts(book))) <= MAX_TURN_CHARS


@pytest.mark.parametrize("form", FORMATS)
def test_an_edit_changes_only_the_pieces_of_its_paragraph(form):
    for seed in range(15):
        chapters = made_up(seed)
        before = texts(FORMATS[form](chapters))
        own = {*WORD.findall(chapters[0][-1]), "w99999x"}
        chapters[0][-1] = "So w99999x came in, and " + chapters[0][-1]
        changed = set(before) ^ set(texts(FORMATS[form](chapters)))
        assert changed
        assert all(set(WORD.findall(text)) <= own for text in changed), seed


def test_the_server_takes_each_piece_as_it_is_in_one_voice():
    bits = [
        *("Speaker 2:", "[Speaker 3]", "[S1]", "<v Mara>", "speaker 1 (sad):", "**Speaker 4:**", "[2]:", "Note:", "- "),
        *(
            "[pause 99s]",
            '[{"speaker": "2", "text": "Hi."}]',
            '[{"speaker":',
            "Voice input:",
            "word",
            "Go.",
            "a " * 240,
        ),
    ]
    rng = random.Random(0)
    paragraphs = [" ".join(rng.choices(bits, k=rng.randint(1, 6))) for _ in range(400)]
    book = read_epub({"a.xhtml": "".join(f"<p>She read.</p><p>{html.escape(text)}</p>" for text in paragraphs)})
    assert len(book.speakers) == 1
    for piece in pieces(book):
        script = parse_script(piece.text, "a", normalize=False)
        assert [speaker.voice for speaker in script.speakers] == ["a"]
        assert [turn.text for passage in script.passages for turn in passage.turns] == [piece.text]
