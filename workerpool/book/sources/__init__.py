"""From a file to a `Book`, with no server."""

from pathlib import Path

import regex

from workerpool.book.document import Book
from workerpool.book.sources import markdown, xhtml
from workerpool.book.sources.archive import MAX_ARCHIVE_MIB, MAX_TEXT_MIB
from workerpool.book.sources.casting import with_names_as_labels
from workerpool.book.sources.chapters import make_chapters
from workerpool.book.sources.contents import remove_contents
from workerpool.book.sources.epub import read_epub
from workerpool.book.sources.gutenberg import remove_wrapper
from workerpool.book.sources.manuscript import Manuscript, Markup
from workerpool.book.sources.outline import with_chapters
from workerpool.book.sources.plain import read_plain
from workerpool.errors import InvalidRequest, TooLarge
from workerpool.text.cleaning import visible
from workerpool.text.decoding import decode_text
from workerpool.text.labels import Voices
from workerpool.text.markup import without_markup
from workerpool.text.script import VoiceOption, voices_of

__all__ = ["read_book"]

_OTHER_FORMATS = {
    rb"\s*%PDF-": "This is a PDF, which has no reliable order of words; use an EPUB or a text of the book.",
    rb"(?s).{60}(?:BOOKMOBI|TEXtREAd)|\xeaDRMION|CONT\x02\x00": "This is a Kindle book; convert it to EPUB.",
    rb"\xd0\xcf\x11\xe0": "This is a Word document; save it as EPUB or text.",
    rb"(?s).{0,99}<fulfillmentToken": "This is a ticket for a book with DRM, not the book; use a copy without DRM.",
    rb"(?s).{0,99}<FictionBook": "This is an FB2 book; convert it to EPUB.",
}
_HTML = regex.compile(r"\s*+(?:<\?xml[^<>]*+>\s*+)?<(?:!doctype html|html)", regex.IGNORECASE)
_JSON_OR_SUBTITLES = regex.compile(r"\s*+(?:\[\s*+\{|WEBVTT|\d++\s++[\d:,.]++ -->)")


def read_book(path: Path, voice: VoiceOption = None, *, encoding: str | None = None) -> Book:
    """`voice` is as in `Options`. Raises InvalidRequest, with one line that names the cause."""
    voices = voices_of(voice)
    try:
        book = _manuscript(path, voices, encoding)
        book.title = _one_line(book.title or path.stem)
        remove_wrapper(book)
        listed = remove_contents(book)
        book.blocks = with_chapters(with_names_as_labels(book.blocks, voices), listed)
        chapters, speakers = make_chapters(book, voices)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    except InvalidRequest as error:
        raise type(error)(f"{path}: {error.message}", param=error.param) from None
    author, language, skipped = _one_line(book.author), _one_line(book.language), list(book.skipped.values())
    return Book(book.title, author, language, book.cover, speakers, chapters, skipped, book.warnings)


def _manuscript(path: Path, voices: Voices, encoding: str | None) -> Manuscript:
    """The content tells the format, whatever the file is called."""
    if path.is_dir():
        raise InvalidRequest("This is a folder; give one file. An unpacked EPUB must be zipped first.")
    with path.open("rb") as file:
        start = file.read(1024)
        if start.startswith(b"PK\x03\x04"):
            if path.stat().st_size > MAX_ARCHIVE_MIB << 20:
                raise TooLarge(f"This archive is over {MAX_ARCHIVE_MIB:,} MiB, which is the limit.")
            return read_epub(file)
        for signature, refusal in _OTHER_FORMATS.items():
            if regex.match(signature, start):
                raise InvalidRequest(refusal)
        if path.suffix.lower() == ".epub":  # Often the error page of a download that failed.
            raise InvalidRequest("This is not an EPUB, or it is damaged; get another copy.")
        data = start + file.read(MAX_TEXT_MIB << 20)
    if len(data) > MAX_TEXT_MIB << 20:
        raise TooLarge(f"This text is over {MAX_TEXT_MIB} MiB, which is the limit; split the book.")
    text, warnings = decode_text(data, encoding)
    book = _from_text(text, path.suffix.lower(), voices)
    book.warnings += warnings
    return book


def _from_text(text: str, suffix: str, voices: Voices) -> Manuscript:
    if suffix in (".html", ".htm", ".xhtml") or _HTML.match(text):
        page = xhtml.parse(text)
        book = Manuscript(Markup.NONE, title=page.title.get_text() if page.title else "")
        xhtml.read_page(book, page, {})
        return book
    if _JSON_OR_SUBTITLES.match(text):
        return read_plain(without_markup(text, voices, normalize=True))
    if suffix in (".md", ".markdown") or markdown.HEADING.match(text.lstrip()) or text.count("\n\n## ") > 1:
        return markdown.read_markdown(text, voices)
    return read_plain(text)


def _one_line(text: str) -> str:
    return " ".join(visible(text).split())
