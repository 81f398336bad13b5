"""One HTML document as blocks."""

import warnings
from collections.abc import Iterator, Mapping

import regex
from bs4 import BeautifulSoup, ParserRejectedMarkup, Tag, UnusualUsageWarning
from bs4.element import CData, NavigableString

from workerpool.book.sources.headings import numbered
from workerpool.book.sources.manuscript import Block, Kind, Manuscript, Reason
from workerpool.errors import InvalidRequest
from workerpool.text.cleaning import has_words, visible

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BLOCKS = regex.compile(
    r"h[1-6r]|p|div|li|[uod]l|d[td]|tr|table|caption|pre|blockquote|section|article|aside|header|footer|hgroup|nav"
    r"|main|body|figure|figcaption|address|center|details|summary"
)
_NOT_TEXT = {"title", "style", "script", "template", "rp", "annotation", "annotation-xml"}
_STANZA = {"stanza", "linegroup", "lg", "verse-group"}
_SCENE_BREAK = {"scenebreak", "scene-break", "space-break", "spacebreak", "section-break"}
_BY_MEANING = dict.fromkeys(("imprint", "colophon", "copyright-page"), Reason.LICENCE)
_BY_MEANING |= dict.fromkeys(("toc", "landmarks", "page-list", "pagelist", "loi", "lot"), Reason.CONTENTS)
# These count only on an element of a few characters, since some books wrap whole paragraphs in them.
_MARKS = dict.fromkeys(("pagebreak", "pagenum", "pageno", "page-number", "x-ebookmaker-pageno"), Reason.PAGE_NUMBER)
_MARKS |= dict.fromkeys(("lnum", "linenum", "lineno", "line-number"), Reason.LINE_NUMBER)
_MARKS |= dict.fromkeys(("noteref", "backlink", "fnanchor", "footnote-ref", "footnote-back"), Reason.NOTE_MARK)
_MARK = regex.compile(r"\W*+(?:(?i:p|pg|page|note)\W*+)?(?:\d{1,5}[a-z]?|(?i:[ivxlc]{1,7})|\p{L})?[\W\ufe0e]*+")
_SIGN = regex.compile(r"\[\w{1,3}\]|[*†‡§↩↑\ufe0e\ufe0f]{1,4}")
_NUMBER = regex.compile(r"[\[(]?\d{1,3}[\])]?")
_TITLE_START = regex.compile(r"(?![IVXLC]+$)\p{Lu}")
_SPACES = regex.compile(r"\s+")
_FIRST_LETTER = regex.compile(r"\W?\p{Lu}")
_DROP_CAP_CLASS = regex.compile(r"drop|initial|first-?letter|lettrine", regex.IGNORECASE)
_SAYS_NOTHING = regex.compile(
    r"(?:image|img|picture|illustration|ornament|decoration|logo)[\W\d_]*|.*\.(?:png|jpe?g|gif|svg)",
    regex.IGNORECASE,
)
_NOT_DISPLAYED = regex.compile(r"display\s*:\s*none")


def parse(markup: str) -> BeautifulSoup:
    """This parser takes `<a id="x"/>` as XML does, and loses no text to a missing end tag or a stray `&`."""
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        try:
            return BeautifulSoup(markup, "html.parser", multi_valued_attributes=None)
        except ParserRejectedMarkup:
            raise InvalidRequest("Its markup is damaged; get another copy.") from None


def attribute(tag: Tag, name: str) -> str:
    return str(tag.get(name) or "")


def meanings(tag: Tag) -> set[str]:
    """What EPUB's or ARIA's vocabulary says that an element is."""
    return {word.removeprefix("doc-") for word in f"{attribute(tag, 'epub:type')} {attribute(tag, 'role')}".split()}


def read_page(book: Manuscript, page: BeautifulSoup, chapters: Mapping[str, str]) -> None:
    """Add the page's blocks to the book. `chapters` has the title of each anchor at which one starts."""
    start = len(book.blocks)
    _PageReader(book, chapters).read(page)
    if start < len(book.blocks):
        book.blocks[start] = book.blocks[start]._replace(opens_file=True)


class _PageReader:
    def __init__(self, book: Manuscript, chapters: Mapping[str, str]) -> None:
        self._book, self._chapters = book, dict(chapters)
        self._parts: list[str] = []
        self._heading_pictures: list[str] = []  # The alt text of each.
        self._lone_letter: tuple[Block, Tag] | None = None  # A `div` that may be a drop cap.
        self._linked_chars = 0
        self._level = self._links = self._stanzas = self._preformatted = 0

    def read(self, page: BeautifulSoup) -> None:
        # No recursion: tags that are never closed nest without limit.
        open_tags: list[tuple[Tag, Iterator[object]]] = [(page, iter(page.contents))]
        while open_tags:
            node = next(open_tags[-1][1], None)
            if node is None:
                self._cross(open_tags.pop()[0], -1)
            elif isinstance(node, Tag):
                if self._enter(node):
                    open_tags.append((node, iter(node.contents)))
            elif type(node) in (NavigableString, CData):
                self._add_text(str(node))
        self._end_block()

    def _enter(self, tag: Tag) -> bool:
        """Whether what the tag holds is to be read."""
        if tag.name in _NOT_TEXT:
            return False
        self._mark_chapter(tag)
        alt = attribute(tag, "alt").strip()
        if tag.name == "img" and _FIRST_LETTER.fullmatch(alt):  # A drawn first letter.
            self._parts.append(alt)
        elif tag.name == "img" and self._level and has_words(alt) and not _SAYS_NOTHING.fullmatch(alt):
            self._heading_pictures.append(alt)
        elif reason := self._reason_to_skip(tag):
            self._skip(tag, reason)
        else:
            self._cross(tag, 1)
            return True
        return False

    def _skip(self, tag: Tag, reason: Reason) -> None:
        self._book.skip(reason, tag.get_text(" ") or attribute(tag, "alt"))
        if reason in (Reason.LICENCE, Reason.CONTENTS):
            self._end_block()
        else:
            for inner in tag.find_all(True):
                self._mark_chapter(inner)

    def _mark_chapter(self, tag: Tag) -> None:
        for anchor in attribute(tag, "id"), attribute(tag, "name"):
            if anchor and anchor in self._chapters:
                if not self._level:  # An anchor inside a heading stands for all of it.
                    self._end_block()
                self._book.blocks.append(Block(Kind.CHAPTER, self._chapters.pop(anchor)))

    def _reason_to_skip(self, tag: Tag) -> Reason | None:
        if tag.name in ("img", "svg", "audio", "video"):
            return Reason.PICTURE
        if tag.name == "rt":  # It repeats the word below it.
            return Reason.HIDDEN
        if not tag.attrs and tag.name != "sup":
            return None
        meant, classes = meanings(tag), _classes(tag)
        if "pg-boilerplate" in classes:
            return Reason.LICENCE
        for name in sorted(meant & _BY_MEANING.keys()):
            return _BY_MEANING[name]
        for name in sorted((meant | classes) & _MARKS.keys()):
            if _MARK.fullmatch(text := tag.get_text()) and (text.strip() or name in meant):
                return _MARKS[name]
        if tag.has_attr("hidden") or _NOT_DISPLAYED.search(attribute(tag, "style")):
            return Reason.HIDDEN
        return Reason.NOTE_MARK if self._is_note_mark(tag) else None

    def _is_note_mark(self, tag: Tag) -> bool:
        if tag.name != "sup" and not _is_inner_link(tag):
            return False
        text = tag.get_text().strip()
        if _SIGN.fullmatch(text):
            return True
        if not _NUMBER.fullmatch(text):
            return False
        if tag.name == "a":
            return tag.sup is not None
        return self._links > 0 or tag.a is not None or self._last_character() in set('.,;:!?"”\u2019')

    def _cross(self, tag: Tag, step: int) -> None:
        """Pass a start tag, with a `step` of 1, or an end tag, with -1."""
        name, opens = tag.name, step > 0
        if _BLOCKS.fullmatch(name):
            classes = _classes(tag)
            is_stanza = bool(classes & _STANZA)
            if name == "div" and self._stanzas and not is_stanza:
                self._parts.append("\n")
            elif name == "div" and not opens and _FIRST_LETTER.fullmatch("".join(self._parts).strip()):
                self._end_block()
                self._lone_letter = self._book.blocks[-1], tag
            else:
                self._end_block()
            self._stanzas += step * is_stanza
            self._preformatted += step * (name == "pre")
            if name in _HEADINGS or name == "p":
                self._level = _HEADINGS.get(name, 0) if opens else 0
            if opens and (name == "hr" or classes & _SCENE_BREAK):
                self._book.blocks.append(Block(Kind.SCENE_BREAK))
        elif _is_inner_link(tag):
            self._links += step
        elif opens and (name == "br" or (name == "span" and self._level and self._starts_a_line(tag))):
            self._parts.append("\n")
        elif opens and name in ("td", "th"):
            self._parts.append(", " if self._last_character().isalnum() else " ")
        elif opens and name == "sup" and self._last_character().isdigit() and tag.get_text()[-1:].isdigit():
            self._parts.append("^")  # Ten cubed is not 103.

    def _starts_a_line(self, span: Tag) -> bool:
        """In a heading, a style sheet often puts the number and the title on two lines, with no space between them."""
        before = "".join(self._parts).lstrip()
        number = numbered(before) if before[-1:].isalnum() else None
        # A lone `I` or `C` may be a large first letter.
        is_whole = number is not None and not number.title and (len(before) > 1 or before.isdigit())
        return is_whole and _TITLE_START.match(span.get_text()) is not None

    def _add_text(self, text: str) -> None:
        self._parts.append(text if self._preformatted else _SPACES.sub(" ", text))
        if self._links:
            self._linked_chars += len(text.strip())

    def _last_character(self) -> str:
        return next((part.rstrip()[-1] for part in reversed(self._parts) if part.strip()), "")

    def _with_drop_cap(self, text: str) -> str:
        """A first letter in a `div` of its own goes back into its word."""
        if not self._lone_letter or not has_words(text):
            return text
        (block, div), self._lone_letter = self._lone_letter, None
        letter, rest = block.text[-1], text.lstrip()
        # A letter may also head a section, or the words of an index that start with it.
        goes_on = rest[0].islower() and rest[0] != letter.lower()
        if self._book.blocks[-1] is not block or not (goes_on or _DROP_CAP_CLASS.search(attribute(div, "class"))):
            return text
        self._book.blocks.pop()
        return block.text + (text if letter in "AIO" else rest)  # These may be whole words, with a space after them.

    def _with_pictures(self, text: str) -> str:
        """A heading that is only a picture says its alt text."""
        pictures, self._heading_pictures = self._heading_pictures, []
        if pictures and not has_words(text):
            return "\n".join(_SPACES.sub(" ", alt) for alt in pictures)
        for alt in pictures:
            self._book.skip(Reason.PICTURE, alt)
        return text

    def _end_block(self) -> None:
        text = self._with_drop_cap(self._with_pictures("".join(self._parts)))
        text = regex.sub(r"(?<! ) ++(?=, )", "", visible(text))
        # Two line breaks in a row stand for a paragraph's end.
        for paragraph in [text] if self._level or self._stanzas else regex.split(r"\n\s*\n", text):
            lines = "\n".join(filter(None, map(str.strip, paragraph.split("\n"))))
            if has_words(lines):
                kind = Kind.HEADING if self._level else Kind.PARAGRAPH
                is_link = not self._level and 2 * self._linked_chars > len(text.strip())
                self._book.blocks.append(Block(kind, lines, self._level, is_link))
            elif lines:
                self._book.blocks.append(Block(Kind.SCENE_BREAK))
        self._parts, self._linked_chars = [], 0


def _classes(tag: Tag) -> set[str]:
    return set(attribute(tag, "class").lower().split())


def _is_inner_link(tag: Tag) -> bool:
    return tag.name == "a" and tag.has_attr("href") and ":" not in attribute(tag, "href")
