"""Plain text, with its lines wrapped or not, as blocks."""

from collections.abc import Iterator
from itertools import pairwise

import regex

from workerpool.book.sources import gutenberg
from workerpool.book.sources.headings import is_named_section, numbered
from workerpool.book.sources.manuscript import Block, Kind, Manuscript, Markup, Reason, ends_a_sentence
from workerpool.text.cleaning import has_words, visible

_WIDEST_WRAP = 120
_FULL_LINE = 55  # Text is seldom wrapped narrower.
_PARAGRAPH = regex.compile(r"(?P<gap>\n*+)(?P<lines>(?:[^\n]++\n?)++)")
_GOES_ON = regex.compile(r" *+\p{Ll}")
_PICTURE = regex.compile(r"\[(?:Illustration|Picture|Image)(?:[:.](?:[^\[\]]|\[[^\[\]]{0,99}\]){0,1500}+)?\]")
_PAGE_MARK = regex.compile(
    r"""\[(?:Pg|[Pp]age)\.?[ ]?(?:\d{1,4}|[ivxlc]{1,7})\]
      | ^[ ]*+ (?: -[ ]?\d{1,4}[ ]?- | Page[ ]\d{1,4}(?:[ ]of[ ]\d{1,4})? ) $\n?""",
    regex.VERBOSE | regex.MULTILINE,
)
_AT_A_PAGE_END = regex.compile(r"^[ ]*+\d{1,4}(?=[ ]*+\n{0,3}\f)|(?<=\f\n{0,3})[ ]*+\d{1,4}[ ]*+$", regex.MULTILINE)


def read_plain(text: str) -> Manuscript:
    book = Manuscript(Markup.TYPED)
    if "\f" in text:
        text = book.without(Reason.PAGE_NUMBER, _AT_A_PAGE_END, text)
    text = "\n".join(visible(line).expandtabs(4).rstrip() for line in text.splitlines())
    gutenberg.read_header(book, text)
    text = book.without(Reason.PAGE_NUMBER, _PAGE_MARK, book.without(Reason.PICTURE, _PICTURE, text))
    for paragraph in _PARAGRAPH.finditer(text):
        for place, lines in enumerate(_paragraphs(paragraph["lines"].rstrip("\n").split("\n"))):
            kind = Kind.PARAGRAPH if has_words(lines) else Kind.SCENE_BREAK
            if lines.strip():
                book.blocks.append(Block(kind, lines, is_set_apart=place == 0 and len(paragraph["gap"]) > 1))
    _remove_page_numbers(book)
    book.blocks = list(_rejoined(book.blocks))
    return book


def _paragraphs(lines: list[str]) -> Iterator[str]:
    """Lines with no blank one between them may be several paragraphs."""
    width = max(map(len, lines))
    start = 0
    for at, (line, following) in enumerate(pairwise(lines), 1):
        if _ends_a_paragraph(line, following, width, is_first=at == start + 1, is_last=at == len(lines) - 1):
            yield "\n".join(lines[start:at])
            start = at
    yield "\n".join(lines[start:])


def _ends_a_paragraph(line: str, following: str, width: int, *, is_first: bool, is_last: bool) -> bool:
    if not has_words(line) or not has_words(following):
        return True
    if following.lstrip()[:1].islower():
        return False
    if width > _WIDEST_WRAP:
        return True
    if is_first and _is_heading(line):
        # The last line may be the chapter's title, or the rest of it.
        is_title = is_last and not (_is_heading(following) or ends_a_sentence(following) or ":" in following)
        return len(line) < _FULL_LINE and not is_title
    if not ends_a_sentence(line):
        return False
    had_room = len(line) + len(following.split()[0]) < min(_FULL_LINE, 0.75 * width)
    return had_room or _indent(following) > _indent(line) or (len(following) < _FULL_LINE and _is_heading(following))


def _is_heading(line: str) -> bool:
    heading = numbered(line)
    return bool(heading.word or not heading.title) if heading else is_named_section(line)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _remove_page_numbers(book: Manuscript) -> None:
    """Numbers on their own lines count pages, not chapters, if several of them fall inside a sentence."""
    blocks = book.blocks
    numbers = {at for at, block in enumerate(blocks) if regex.fullmatch(r" *\d{1,4}", block.text)}
    inside = {at for at in numbers if 0 < at < len(blocks) - 1 and _GOES_ON.match(blocks[at + 1].text)}
    inside = {at for at in inside if not ends_a_sentence(blocks[at - 1].text)}
    if len(inside) < max(2, len(numbers) / 4):
        return
    for at in sorted(numbers):
        book.skip(Reason.PAGE_NUMBER, blocks[at].text)
    book.blocks = [block for at, block in enumerate(blocks) if at not in numbers]


def _rejoined(blocks: list[Block]) -> Iterator[Block]:
    """A page's end, a picture or double spacing may leave a blank line inside a sentence."""
    start = 0
    for at, (block, following) in enumerate(pairwise([*blocks, Block(Kind.SCENE_BREAK)]), 1):
        is_cut_short = len(block.text) > _FULL_LINE and not ends_a_sentence(block.text)
        if not (is_cut_short and block.kind is Kind.PARAGRAPH and _GOES_ON.match(following.text)):
            yield blocks[start]._replace(text="\n".join(part.text for part in blocks[start:at]))
            start = at
