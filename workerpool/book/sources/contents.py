"""Finds a contents list in the text. A line is an entry only if it is a link, or comes again later as a heading."""

from collections import Counter

import regex

from workerpool.book.sources.headings import MAX_HEADING_CHARS, is_chapter, is_part, numbered, title_key
from workerpool.book.sources.manuscript import Block, Kind, Manuscript, Reason

_TITLE = regex.compile(
    r"""[\W_]{0,40} (?: (?:table\s+of\s+)?contents | table\s+des\s+matières | sommaire | inhalt(?:sverzeichnis)?
                      | [ií]ndice | содержание | оглавление | 目\s*[录錄次] ) [ .:_*]{0,9} (?:\n|$)""",
    regex.VERBOSE | regex.IGNORECASE,
)
_PAGE = regex.compile(r"(?<=[^\s.])[\s.·…,]++(?:\d{1,4}|[ivxl]{1,6})\s*$")
_MAX_STRAYS = 2  # Short blocks in a row, such as `CHAPTER   PAGE`, that name no heading.
_STRAY_CHARS = 80
_OPENING_ENTRIES = 2
_COLUMN_HEADS = {"", "page", "chapter", "chapterpage", "chappage"}

_Key = str | tuple[bool, int]  # A title, or whether it is a part and its number.


def remove_contents(book: Manuscript) -> Counter[str]:
    """Gives the key of each title that was listed."""
    blocks = book.blocks
    last_seen = {key: at for at, block in enumerate(blocks) for key in _heading_keys(block)}
    kept: list[Block] = []
    listed: Counter[str] = Counter()
    at = 0
    while at < len(blocks):
        end, keys = _list_at(blocks, at, last_seen)
        if keys is None:
            kept += blocks[at:end]
            at = end
            continue
        if kept and kept[-1].kind is Kind.CHAPTER and _TITLE.fullmatch(kept[-1].text):
            kept.pop()
        book.skip_blocks(Reason.CONTENTS, blocks[at:end])
        listed.update(key for key in keys if isinstance(key, str))
        at = end
    book.blocks = kept
    return listed


def _list_at(blocks: list[Block], start: int, last_seen: dict[_Key, int]) -> tuple[int, list[_Key] | None]:
    """The end and the entries of a list that starts here. With no list, where to look next, and None."""
    title = _TITLE.match(blocks[start].text) if blocks[start].kind is not Kind.CHAPTER else None
    is_named_so = start > 0 and blocks[start - 1].kind is Kind.CHAPTER and _TITLE.fullmatch(blocks[start - 1].text)
    if is_named_so and blocks[start].is_link:  # An EPUB's own page of contents, with no heading in it.
        return next((at for at in range(start, len(blocks)) if not blocks[at].is_link), len(blocks)), []
    first_line = blocks[start].text.lstrip().partition("\n")[0]
    if not title and not (blocks[start].is_link or is_chapter(first_line) or is_part(first_line)):
        return start + 1, None
    end, entries, links = start, 0, 0
    keys: list[_Key] = []
    opening: set[_Key] = set()
    for at in range(start, len(blocks)):
        block = blocks[at]
        text = block.text[title.end() :] if title and at == start else block.text
        if block.kind is Kind.CHAPTER or (not block.is_link and opening & _heading_keys(block)):
            break  # The text has reached the first heading that the list names.
        found = _entries(text, at, last_seen)
        if found or (title and block.is_link):
            opening = opening or set(found[0] if found else ())
            if entries < _OPENING_ENTRIES:  # The text may lack the very first.
                opening |= {key for entry in found[:_OPENING_ENTRIES] for key in entry if isinstance(key, str)}
            keys += (key for entry in found for key in entry)
            end, entries, links = at + 1, entries + len(found), links + block.is_link * len(found)
        elif not title or len(text) > _STRAY_CHARS or at - max(end, start + 1) >= _MAX_STRAYS:
            break
    # With no title above them, `Book 1` and `Chapter 1` in a row are the real headings.
    is_list = (
        (title and (end > start + 2 or entries > 1))
        or links >= 3
        or (entries >= 3 and {(False, 1), (False, 2), (False, 3)} <= set(keys))
    )
    return (end, keys) if is_list else (max(end, start + 1), None)


def _entries(text: str, at: int, last_seen: dict[_Key, int]) -> list[set[_Key]]:
    """The keys of each entry in a block, or none if it is not mostly entries."""

    def later(entry: str) -> set[_Key]:
        keys = _keys(entry) | _keys(_PAGE.sub("", entry)) if len(entry) <= MAX_HEADING_CHARS else set()
        return {key for key in keys if last_seen.get(key, 0) > at}

    lines = [line for line in text.split("\n") if line.strip()]
    found = list(filter(None, map(later, lines)))
    if len(found) > 1:
        return found if 2 * len(found) >= len(lines) else []
    return [whole] if (whole := later(text)) else []


def _heading_keys(block: Block) -> set[_Key]:
    if len(block.text) > MAX_HEADING_CHARS or block.kind is Kind.CHAPTER:
        return set()
    return _keys(block.text)


def _keys(text: str) -> set[_Key]:
    heading = numbered(text)
    keys: set[_Key] = {title_key(heading.title if heading and heading.value else text)}
    if heading and heading.value:
        keys.add((heading.is_part, heading.value))
    return keys - _COLUMN_HEADS
