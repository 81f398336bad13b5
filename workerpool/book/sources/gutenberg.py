"""Project Gutenberg's wrapper: the header and the licence around a book."""

import regex

from workerpool.book.sources.manuscript import Block, Kind, Manuscript, Reason

_FLAGS = regex.IGNORECASE | regex.MULTILINE
_START = regex.compile(
    r"\*{3} ?START OF (?:THE|THIS) (?:COPYRIGHTED )?PROJECT GUTENBERG(?:[^*]{0,300}\*{3,}|.*)"
    r"|^\*END\* ?THE SMALL PRINT.*",
    _FLAGS,
)
_END = regex.compile(
    r"\*{3} ?END OF (?:THE|THIS) (?:COPYRIGHTED )?PROJECT GUTENBERG"
    r"|^ {0,9}(?-i:End|END) of (?:the |this )?Project Gutenberg(?:['\u2019]s| e-?book| e-?text)",
    _FLAGS,
)
_CREDIT = regex.compile(r"\s*(?:Produced|(?:This )?e-?(?:text|book) (?:was )?(?:prepared|produced)) by\s", _FLAGS)
_FIELD = regex.compile(r"^(Title|Author|Language): *(.+(?:\n +\S.*)*)", regex.MULTILINE)
_LANGUAGES = {"English": "en", "French": "fr", "German": "de", "Spanish": "es", "Italian": "it", "Chinese": "zh"}


def remove_wrapper(book: Manuscript) -> None:
    """A file may hold several books, each in its own wrapper."""
    kept: list[Block] = []
    outside: list[Block] = []
    has_started = is_at_top = False
    for block in book.blocks:
        if start := _START.search(block.text):
            if not has_started and not outside:  # All so far was the header.
                outside, kept = kept, []
            book.skip_blocks(Reason.LICENCE, [*outside, block._replace(text=block.text[: start.end()])])
            block = block._replace(text=block.text[start.end() :].strip())
            outside, has_started, is_at_top = [], True, True
            if not block.text:
                continue
        if not outside and (end := _END.search(block.text)):
            if before := block.text[: end.start()].strip():
                kept.append(block._replace(text=before))
            outside = [block._replace(text=block.text[end.start() :])]
        elif outside:
            outside.append(block)
        elif is_at_top and _CREDIT.match(block.text):
            book.skip(Reason.LICENCE, block.text)
        else:
            kept.append(block)
        is_at_top = is_at_top and block.kind is not Kind.PARAGRAPH
    book.skip_blocks(Reason.LICENCE, outside)
    book.blocks = kept


def read_header(book: Manuscript, text: str) -> None:
    """Take the title, author and language of a plain text."""
    if start := _START.search(text):
        fields = {name: " ".join(value.split()) for name, value in _FIELD.findall(text[: start.start()])}
        book.title, book.author = fields.get("Title", ""), fields.get("Author", "")
        book.language = _LANGUAGES.get(fields.get("Language", ""), "")
