"""From a manuscript's blocks to chapters of pieces, each with its speaker and its pause."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from workerpool.book.document import Chapter, Piece
from workerpool.book.sources.casting import Casting, cast_blocks
from workerpool.book.sources.headings import in_words, is_chapter, is_part, numbered, title_key
from workerpool.book.sources.manuscript import Block, Kind, Manuscript, Markup, Reason, ends_a_sentence
from workerpool.book.sources.wording import disarmed, spoken, with_stop
from workerpool.errors import InvalidRequest
from workerpool.text.breaks import split_turn
from workerpool.text.cleaning import has_words
from workerpool.text.labels import Voices, Who
from workerpool.text.pauses import PAUSE_TAG, pause_seconds
from workerpool.text.script import Speaker, cast_of

# Seconds of silence after each.
CLAUSE_PAUSE = 0.1
SENTENCE_PAUSE = 0.3
PARAGRAPH_PAUSE = 0.6
HEADING_PAUSE = 1.2
SCENE_PAUSE = 2.0
CHAPTER_PAUSE = 2.5

MAX_OPENING_WORDS = 150  # A title page up to this long is spoken at the start of the first chapter.
_TITLE_PAGES = {"", "title", "titlepage", "halftitle", "halftitlepage", "cover"}


@dataclass
class _Speech:
    who: Who
    text: str
    pause: float
    is_heading: bool
    is_tagged: bool = False  # A pause tag gave its pause.


@dataclass
class _Section:
    title: str
    speeches: list[_Speech] = field(default_factory=list)


def make_chapters(book: Manuscript, voices: Voices) -> tuple[list[Chapter], list[Speaker]]:
    casting = cast_blocks(book, voices)
    sections = _joined(_sections(book, casting), book.title)
    if not sections:
        has_pictures = Reason.PICTURE in book.skipped
        raise InvalidRequest("There is nothing to say in it." + " Pictures of pages need OCR first." * has_pictures)
    speaking = {speech.who for section in sections for speech in section.speeches}
    cast, unused = cast_of(casting.labelled, speaking, voices)
    book.warnings += unused
    places = {who: place for place, who in enumerate(cast)}
    chapters = []
    for section in sections:
        _pause_at_least(section, CHAPTER_PAUSE)
        pieces = [Piece(speech.text, places[speech.who], speech.pause) for speech in section.speeches]
        chapters.append(Chapter(section.title or book.title, pieces))
    return chapters, list(cast.values())


def _sections(book: Manuscript, casting: Casting) -> list[_Section]:
    numerals = _numerals(book.blocks)
    chapter_word = "Chapter" if book.language[:2].lower() in ("", "en") else ""
    sections = [_Section("")]
    for who, block in casting.parts:
        section = sections[-1]
        if block.kind is Kind.CHAPTER:
            sections.append(_Section(_heading(book, block.text, numerals, chapter_word)))
        elif block.kind is Kind.SCENE_BREAK:
            _pause_at_least(section, SCENE_PAUSE)
        elif block.kind is Kind.HEADING:
            _pause_at_least(section, HEADING_PAUSE)
            text = _heading(book, block.text, numerals, "" if section.speeches else chapter_word)
            section.speeches += _speeches(who, text, is_heading=True)
        else:
            _add_paragraph(book, section, who, block.text, casting.is_script)
    return sections


def _numerals(blocks: list[Block]) -> set[int]:
    """The Roman numerals that count headings: each has a neighbour."""
    headings = (numbered(block.text) for block in blocks if block.kind in (Kind.CHAPTER, Kind.HEADING))
    values = {heading.value for heading in headings if heading and heading.is_roman}
    return {value for value in values if {value - 1, value + 1} & values}


def _heading(book: Manuscript, text: str, numerals: set[int], bare_word: str) -> str:
    return spoken(book, in_words(text, numerals, bare_word))


def _add_paragraph(book: Manuscript, section: _Section, who: Who, text: str, is_script: bool) -> None:
    """In prose, a pause tag counts only as a paragraph of its own, since one in a sentence is being quoted."""
    text, start = spoken(book, text, is_script=is_script), 0
    takes_tags = is_script or (book.markup is not Markup.NONE and PAUSE_TAG.fullmatch(text))
    for tag in PAUSE_TAG.finditer(text) if takes_tags else ():
        section.speeches += _speeches(who, text[start : tag.start()].strip(), is_heading=False)
        start = tag.end()
        for last in section.speeches[-1:]:
            last.pause, last.is_tagged = last.pause * last.is_tagged + pause_seconds(tag), True
    section.speeches += _speeches(who, text[start:].strip(), is_heading=False)


def _speeches(who: Who, text: str, *, is_heading: bool) -> Iterator[_Speech]:
    parts = list(filter(has_words, split_turn(with_stop(text))))
    for place, part in enumerate(parts, 1):
        if place < len(parts):
            pause = SENTENCE_PAUSE if ends_a_sentence(part) else CLAUSE_PAUSE
        else:
            pause = HEADING_PAUSE if is_heading else PARAGRAPH_PAUSE
        yield _Speech(who, disarmed(part), pause, is_heading)


def _pause_at_least(section: _Section, seconds: float) -> None:
    for last in section.speeches[-1:]:
        last.pause = max(last.pause, seconds)


def _joined(sections: list[_Section], book_title: str) -> list[_Section]:
    """A title page, or a heading with no text of its own such as a part's, opens the chapter after it."""
    joined: list[_Section] = []
    held = _Section("")
    title_pages = _TITLE_PAGES | {title_key(book_title)}
    for section in sections:
        _pause_at_least(held, SCENE_PAUSE)
        speeches = held.speeches + section.speeches
        title = f"{held.title}: {section.title}" if is_part(held.title) else section.title
        is_title_page = not joined and _is_title_page(section, title_pages)
        if is_title_page or (all(speech.is_heading for speech in section.speeches) and not is_chapter(section.title)):
            held = _Section(title if is_part(section.title) or is_part(held.title) else section.title, speeches)
        elif section.speeches:
            joined.append(_Section(title, speeches))
            held = _Section("")
    if held.speeches and joined:
        _pause_at_least(joined[-1], SCENE_PAUSE)
        joined[-1].speeches += held.speeches
    return joined or ([held] if held.speeches else [])


def _is_title_page(section: _Section, titles: set[str]) -> bool:
    key = title_key(section.title)
    is_named_so = (key in titles or any(len(key) > 9 and key in title for title in titles)) and not numbered(
        section.title
    )
    return is_named_so and sum(len(speech.text.split()) for speech in section.speeches) <= MAX_OPENING_WORDS
