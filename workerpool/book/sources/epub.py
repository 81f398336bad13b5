"""EPUB 2 and 3: the files in spine order, with chapters from the table of contents."""

import base64
import binascii
import posixpath
import re
from typing import IO, NamedTuple
from urllib.parse import unquote

from bs4 import BeautifulSoup, Tag

from workerpool.book.document import Cover
from workerpool.book.sources.archive import CONTAINER, MAX_TEXT_MIB, Archive
from workerpool.book.sources.headings import is_chapter, title_key
from workerpool.book.sources.manuscript import Block, Kind, Manuscript, Markup, Reason
from workerpool.book.sources.xhtml import attribute, meanings, parse, read_page
from workerpool.errors import InvalidRequest
from workerpool.text.decoding import decode_text

_ENCRYPTION = "META-INF/encryption.xml"
_FONT_OBFUSCATION = {"http://www.idpf.org/2008/embedding", "http://ns.adobe.com/pdf/enc#RC"}
_PICTURE_TYPES = {b"\xff\xd8\xff": "image/jpeg", b"\x89PNG": "image/png"}
_WHOLE_PAGES = Reason.LICENCE, Reason.CONTENTS
_SECTION_NUMBER = re.compile(r"\d+\.\d")
_COPYRIGHT_TITLES = {"copyright", "copyrightpage", "copyrightnotice", "imprint", "colophon"}
_COPYRIGHT_WORDS = re.compile(r"©|\bISBN\b|rights\s+reserved", re.IGNORECASE)
_MAX_COPYRIGHT_CHARS = 4000


class _Entry(NamedTuple):
    file: str
    anchor: str
    title: str
    is_chapter: bool  # The sections of a chapter are not.


class _Item(NamedTuple):
    file: str
    media_type: str
    properties: list[str]


def read_epub(file: IO[bytes]) -> Manuscript:
    archive = Archive(file)
    _refuse_drm(archive)
    roots = _all(_document(archive, CONTAINER), "rootfile")
    package_file = unquote(attribute(roots[0], "full-path")) if roots else "content.opf"
    package = _document(archive, package_file)
    items = {
        attribute(tag, "id"): _Item(
            _target(package_file, attribute(tag, "href"))[0],
            attribute(tag, "media-type"),
            attribute(tag, "properties").split(),
        )
        for tag in _all(package, "item")
    }
    book = Manuscript(Markup.NONE, _first(package, "title"), _authors(package), _first(package, "language"))
    spine = _spine(package, items)
    archive.check_room(sum(archive.size(item.file) or 0 for item in spine if not _is_picture(item)))
    book.cover = _cover(archive, package, items, book.warnings)
    entries: dict[str, list[_Entry]] = {}
    for entry in _contents(archive, items):
        entries.setdefault(entry.file.casefold(), []).append(entry)
    has_contents = sum(len(entries.get(item.file.casefold(), ())) for item in spine) > 1
    for item in spine:
        if _is_picture(item):
            book.skip(Reason.PICTURE, "")
        elif has_contents:
            _read_listed(book, _document(archive, item.file), entries.get(item.file.casefold(), []))
        else:
            read_page(book, _document(archive, item.file), {})
    return book


def _read_listed(book: Manuscript, page: BeautifulSoup, entries: list[_Entry]) -> None:
    anchors = {attribute(tag, name) for tag in page.find_all(True) for name in ("id", "name")} - {""}
    chapters = [entry for entry in entries if entry.is_chapter]
    lost = [entry for entry in chapters if entry.anchor not in anchors]
    at_top = [entry for entry in lost if not entry.anchor or entry is chapters[0]]
    top, skipped = len(book.blocks), [book.skipped.get(reason) for reason in _WHOLE_PAGES]
    book.blocks += (Block(Kind.CHAPTER, entry.title) for entry in at_top)
    start = len(book.blocks)
    read_page(book, page, {entry.anchor: entry.title for entry in chapters})
    if len(entries) == len(at_top) == 1 and _is_copyright_page(entries[0].title, book.blocks[start:]):
        book.skip_blocks(Reason.LICENCE, book.blocks[start:])
        del book.blocks[start:]
    has_text = any(block.kind is not Kind.CHAPTER for block in book.blocks[top:])
    if not has_text and skipped != [book.skipped.get(reason) for reason in _WHOLE_PAGES]:
        del book.blocks[top:]  # Or the next file would be the chapter "Imprint".
        return
    for entry in (entry for entry in lost if entry not in at_top):
        titles = [title_key(block.text) for block in book.blocks[start:]]
        if title_key(entry.title) in titles:
            book.blocks.insert(start + titles.index(title_key(entry.title)), Block(Kind.CHAPTER, entry.title))
        else:
            book.warnings.append(f"The contents list {entry.title[:60]!r} at no place, so it joins the chapter before.")
    # A file that the contents leave out goes on with the chapter before, unless it has a main heading of its own.
    opens_chapter = start > 0 and book.blocks[start - 1].kind is Kind.CHAPTER
    if not entries and not opens_chapter and start < len(book.blocks) and book.blocks[start].level in (1, 2):
        book.blocks.insert(start, Block(Kind.CHAPTER, book.blocks[start].text))


def _is_copyright_page(title: str, blocks: list[Block]) -> bool:
    """Most books mark it only by its name in the contents. A chapter about copyright is longer."""
    if title_key(title) not in _COPYRIGHT_TITLES:
        return False
    text = " ".join(block.text for block in blocks)
    return len(text) <= _MAX_COPYRIGHT_CHARS and _COPYRIGHT_WORDS.search(text) is not None


def _refuse_drm(archive: Archive) -> None:
    if archive.size(_ENCRYPTION):
        methods = _all(parse(decode_text(archive.read(_ENCRYPTION))[0]), "encryptionmethod")
        if {attribute(method, "algorithm") for method in methods} - _FONT_OBFUSCATION:
            raise InvalidRequest("This EPUB is locked with DRM; use a copy without it.")


def _document(archive: Archive, name: str) -> BeautifulSoup:
    data = archive.read(name)
    try:
        text = decode_text(data, default="utf-8")[0].lstrip()
    except InvalidRequest:
        text = "?"
    if text and not text.startswith("<"):
        raise InvalidRequest(f"{name[:100]!r} in this EPUB is damaged, or locked with DRM; get another copy.")
    return parse(text)


def _spine(package: Tag, items: dict[str, _Item]) -> list[_Item]:
    names = [attribute(tag, "idref") for tag in _all(package, "itemref")]
    if not names or not all(name in items for name in names):
        raise InvalidRequest("This EPUB is damaged: its list of files is empty or broken. Get another copy.")
    return list({items[name].file: items[name] for name in names}.values())


def _contents(archive: Archive, items: dict[str, _Item]) -> list[_Entry]:
    """From EPUB 3's navigation document, or else from EPUB 2's NCX."""
    present = [item for item in items.values() if archive.size(item.file)]
    entries: list[_Entry] = []
    for item in (item for item in present if "nav" in item.properties):
        navs = _all(_document(archive, item.file), "nav")
        for nav in [nav for nav in navs if "toc" in meanings(nav)][:1] or navs[:1]:
            entries += (_entry(item.file, tag, "a", "href", "a|span") for tag in _all(nav, "li"))
    for item in (item for item in present if item.media_type == "application/x-dtbncx+xml" and not entries):
        points = _all(_document(archive, item.file), "navpoint")
        entries = [_entry(item.file, tag, "content", "src", "text") for tag in points]
    return entries


def _entry(base: str, tag: Tag, link_tag: str, link_attribute: str, label_tag: str) -> _Entry:
    link, title, above = tag.find(_named(link_tag)), _first(tag, label_tag), tag.find_parent(tag.name)
    is_section = above is not None and (is_chapter(_first(above, label_tag)) or bool(_SECTION_NUMBER.match(title)))
    return _Entry(*_target(base, attribute(link, link_attribute) if link else ""), title, not is_section)


def _authors(package: Tag) -> str:
    creators = [tag for tag in _all(package, "creator") if attribute(tag, "opf:role") in ("", "aut")]
    return ", ".join(" ".join(tag.get_text().split()) for tag in creators)


def _cover(archive: Archive, package: Tag, items: dict[str, _Item], warnings: list[str]) -> Cover | None:
    named = [attribute(tag, "content") for tag in _all(package, "meta") if attribute(tag, "name") == "cover"]
    covers = [item for name, item in items.items() if "cover-image" in item.properties or name in named]
    for item in covers:
        data = _picture(archive, item.file)
        if item.media_type == "image/svg+xml":
            data = _picture_inside(archive, item.file, data)
        for start, media_type in _PICTURE_TYPES.items():
            if data.startswith(start):
                return Cover(data, media_type)
    if covers:
        warnings.append("The cover is left out: it is missing, too large, or not a JPEG or PNG picture.")
    return None


def _picture(archive: Archive, name: str) -> bytes:
    return archive.read(name, is_text=False) if 0 < (archive.size(name) or 0) <= MAX_TEXT_MIB << 20 else b""


def _picture_inside(archive: Archive, name: str, svg: bytes) -> bytes:
    """Players show no SVG, but an SVG cover is mostly a frame around a picture."""
    images = _all(parse(svg.decode(errors="replace")), "image")
    source = attribute(images[0], "xlink:href") or attribute(images[0], "href") if images else ""
    if not source.startswith("data:"):
        return _picture(archive, _target(name, source)[0])
    try:
        return base64.b64decode(source.partition(",")[2].encode())
    except binascii.Error:
        return b""


def _is_picture(item: _Item) -> bool:
    return item.media_type.startswith("image/")


def _target(base: str, href: str) -> tuple[str, str]:
    """The file and the anchor that a link in the file `base` leads to."""
    file, _, anchor = href.partition("#")
    path = posixpath.join(posixpath.dirname(base), unquote(file)) if file else base
    return posixpath.normpath(path).lstrip("/"), unquote(anchor)


def _named(name: str) -> re.Pattern[str]:
    """With any namespace prefix."""
    return re.compile(rf"^(?:\w+:)?(?:{name})$")


def _all(parent: Tag, name: str) -> list[Tag]:
    return list(parent.find_all(_named(name)))


def _first(parent: Tag, name: str) -> str:
    tag = parent.find(_named(name))
    return " ".join(tag.get_text().split()) if tag else ""
