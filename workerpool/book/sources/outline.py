"""Finds the headings and chapters of a book that has no table of contents to give them."""

from collections import Counter

from workerpool.book.sources.headings import (
    Numbered,
    is_chapter,
    is_named_section,
    is_part,
    numbered,
    title_key,
)
from workerpool.book.sources.manuscript import Block, Kind, ends_a_sentence

_TITLE_CHARS = 80
_WRAPPED_TITLE_CHARS = 160


def with_chapters(blocks: list[Block], listed: Counter[str]) -> list[Block]:
    """`listed` has the keys of the titles in the book's contents list."""
    if any(block.kind is Kind.CHAPTER for block in blocks):
        return _with_opening_headings(blocks)
    starts = _by_level(blocks) or _by_wording(blocks, listed) or _by_layout(blocks)
    if not starts:
        return _by_file(blocks)
    marked: list[Block] = []
    subtitle = -1
    for at, block in enumerate(blocks):
        if at in starts:
            title = block.text
            if at + 1 < len(blocks) and at + 1 not in starts and _is_subtitle(block, blocks[at + 1], listed):
                subtitle, title = at + 1, f"{title}\n{blocks[at + 1].text}"
            marked.append(Block(Kind.CHAPTER, title))
        is_heading = at in starts or at == subtitle or _is_only_a_numeral(block)
        marked.append(block._replace(kind=Kind.HEADING) if is_heading else block)
    return marked


def _with_opening_headings(blocks: list[Block]) -> list[Block]:
    """Many books style a paragraph as the heading."""
    marked = blocks[:1]
    for block in blocks[1:]:
        above = marked[-1]
        if above.kind is Kind.CHAPTER and block.kind is Kind.PARAGRAPH and len(block.text) <= _WRAPPED_TITLE_CHARS:
            heading = numbered(block.text)
            if title_key(block.text) == title_key(above.text) or (heading and (heading.word or not heading.title)):
                block = block._replace(kind=Kind.HEADING)
        marked.append(block)
    return marked


def _by_level(blocks: list[Block]) -> set[int]:
    """The highest level that is used twice, since a lone top heading is the book's title. Parts take in the next."""
    headings = {at: block for at, block in enumerate(blocks) if block.kind is Kind.HEADING}
    counts = Counter(block.level for block in headings.values())
    named = [block.level for block in headings.values() if is_chapter(block.text)]
    parts = {block.level for block in headings.values() if is_part(block.text)}
    repeated = [level for level in sorted(counts) if counts[level] > 1]
    deepest = min(named, default=0) or next((level for level in repeated if level not in parts), max(parts, default=0))
    return {at for at, block in headings.items() if block.level <= deepest}


def _by_wording(blocks: list[Block], listed: Counter[str]) -> set[int]:
    short = {at: block for at, block in enumerate(blocks) if block.text and _is_short(block)}
    numbers = {at: heading for at, block in short.items() if (heading := numbered(block.text))}
    starts = _in_sequence({at: heading for at, heading in numbers.items() if heading.word})
    if all(numbers[at].is_part for at in starts):
        # Where chapters are so named, a bare number starts a section of one.
        bare = {at: heading for at, heading in numbers.items() if _may_be_bare_heading(heading, blocks, at, listed)}
        starts |= _in_sequence(bare) if len(bare) > 1 else set()
    subtitles = {at for at in short if at - 1 in starts and _is_subtitle(blocks[at - 1], blocks[at], listed)}
    keys = {at: title_key(numbers[at].title if at in numbers else block.text) for at, block in short.items()}
    # Each listed title starts one chapter, at the likeliest of the blocks that have its words.
    unmet = listed - Counter(keys[at] for at in starts | subtitles)
    for at in sorted(short.keys() - starts - subtitles, key=lambda at: (not blocks[at].is_set_apart, at)):
        if unmet[keys[at]] > 0 and blocks[at].text.lstrip()[:1] not in "\"'“\u2018":
            unmet[keys[at]] -= 1
            starts.add(at)
        elif is_named_section(blocks[at].text):
            starts.add(at)
    return starts


def _by_layout(blocks: list[Block]) -> set[int]:
    """Titles in capitals, each set apart and followed by text."""
    starts = {
        at
        for at, block in enumerate(blocks[:-1])
        if (block.is_set_apart or at == 0) and _is_like_a_title(block.text) and block.text.isupper()
    }
    return starts if len(starts) > 1 else set()


def _by_file(blocks: list[Block]) -> list[Block]:
    marked: list[Block] = []
    files = 0
    for block in blocks:
        files += block.opens_file
        marked += [Block(Kind.CHAPTER, f"Section {files}"), block] if block.opens_file else [block]
    return marked if files > 1 else blocks


def _in_sequence(headings: dict[int, Numbered]) -> set[int]:
    """Leave out `Chapter 9. That was where she stopped.` if the book has no chapter 8 or 10."""
    values = {(heading.word.casefold(), heading.value) for heading in headings.values()}
    return {
        at
        for at, heading in headings.items()
        if (heading.word and not (heading.value and ends_a_sentence(heading.title) and len(headings) > 1))
        or any((heading.word.casefold(), heading.value + step) in values for step in (-1, 1))
    }


def _may_be_bare_heading(heading: Numbered, blocks: list[Block], at: int, listed: Counter[str]) -> bool:
    """Unlike the item of a numbered list."""
    if heading.word or not heading.title:
        return not heading.word
    stands_out = blocks[at].is_set_apart or heading.title.isupper() or title_key(heading.title) in listed
    return stands_out or (heading.is_roman and _is_like_a_title(heading.title))


def _is_short(block: Block) -> bool:
    return block.is_set_apart or block.text.isupper() or len(block.text) <= _WRAPPED_TITLE_CHARS


def _is_subtitle(heading: Block, block: Block, listed: Counter[str]) -> bool:
    number = numbered(heading.text)
    if not number or number.title or not block.text or numbered(block.text):
        return False
    return title_key(block.text) in listed or _is_like_a_title(block.text)


def _is_like_a_title(text: str) -> bool:
    text = text.strip(" \n_*")
    if len(text) > _TITLE_CHARS or not text[:1].isalnum() or ":" in text:
        return False
    return text.isupper() or (text[-1].isalnum() and "\n" not in text)


def _is_only_a_numeral(block: Block) -> bool:
    heading = numbered(block.text) if block.kind is Kind.PARAGRAPH else None
    return heading is not None and heading.is_roman and not heading.title
