"""Markdown as blocks. The marks inside a paragraph stay for `text.cleaning`, which drops no word."""

import regex

from workerpool.book.sources.manuscript import Block, Kind, Manuscript, Markup, Reason
from workerpool.text.cleaning import has_words
from workerpool.text.labels import Voices, label_of
from workerpool.text.markup import without_markup

HEADING = regex.compile(r"^ {0,3}(?P<marks>#{1,6})[ \t]++(?P<text>.*)", regex.MULTILINE)

_FRONT_MATTER = regex.compile(
    r"---[ ]*\n(?=[a-z][\w-]*:|Title:)(?:(?:[\w-]+:|[ #]|- ).*\n|\n){1,200}?(?:---|\.\.\.)[ ]*\n"
)
_FIELD = regex.compile(r"^(title|author|lang)(?:uage)?:(?:[ ]*\n[ ]*-)?[ ]*(.+)", regex.MULTILINE | regex.IGNORECASE)
_UNDERLINE = regex.compile(r" {0,3}(?:={3,}|-{3,})\s*")
_RULE = regex.compile(r"\s*+(?:[-*_#~⁂•]\s*+){3,}+|\s*+[#⁂]\s*+")
_FENCE = regex.compile(r"^ {0,3}(```|~~~).*\n(?:.*\n)*? {0,3}\1.*", regex.MULTILINE)
_LINK_LINES = regex.compile(r"(?:\s*+(?:[-*+]|\d+[.)])?\s*+\[[^\[\]]++\]\(#[^()]*+\)\s*+)++")
_ANCHOR = regex.compile(r"\s\{#[\w:-]++[^{}]{0,99}\}\s*$|\s#++\s*$")
_UNSPOKEN = {
    Reason.HIDDEN: r"(?s)<!--(?:(?!<!--).)*?-->",
    Reason.PICTURE: r"!\[[^\[\]]*+\](?:\((?:[^()\n]|\([^()\n]*+\))*+\)|\[[^\[\]\n]*+\])|<img\s[^<>]*+>",
    Reason.NOTE_MARK: r"(?m)^\[\^[\w-]{1,40}\]:|\[\^\d{1,4}\]|(?<=[\w.,;:!?\"”)])\[\^\w{1,40}\]",
}
_ADDRESS = regex.compile(r"(?<=\]\()(?:\w{2,20}://|[#/])[^\s()]*+|(?<=^\[[^\[\]\n]{1,60}\]: )\w{2,20}://\S++", regex.M)


def read_markdown(text: str, voices: Voices) -> Manuscript:
    book = Manuscript(Markup.MARKDOWN)
    if front := _FRONT_MATTER.match(text):
        fields = {name.lower(): value.strip(" \"'[]") for name, value in _FIELD.findall(front[0])}
        book.title, book.author, book.language = (fields.get(name, "") for name in ("title", "author", "lang"))
        book.skip(Reason.HIDDEN, front[0].strip("-.\n "))
        text = text[front.end() :]
    text = _FENCE.sub(_as_indented, text)
    for reason, pattern in _UNSPOKEN.items():
        text = book.without(reason, regex.compile(pattern), text)
    for address in _ADDRESS.findall(text):
        book.skip(Reason.ADDRESS, address)

    lines: list[str] = []
    for line in [*without_markup(text, voices, normalize=True).split("\n"), ""]:
        block = None
        if len(lines) == 1 and _UNDERLINE.fullmatch(line) and _may_be_heading(lines[0], voices):
            block = Block(Kind.HEADING, lines.pop(), level=1 if "=" in line else 2)
        elif _RULE.fullmatch(line):
            block = Block(Kind.SCENE_BREAK)
        elif (heading := HEADING.match(line)) and not label_of(line, voices):
            block = Block(Kind.HEADING, _ANCHOR.sub("", heading["text"]), level=len(heading["marks"]))
        elif line.strip(" \t>"):
            lines.append(line)
            continue
        if paragraph := "\n".join(lines):
            kind = Kind.PARAGRAPH if has_words(paragraph) else Kind.SCENE_BREAK
            book.blocks.append(Block(kind, paragraph, is_link=_LINK_LINES.fullmatch(paragraph) is not None))
        book.blocks += [block] if block else []
        lines = []
    tops = [block for block in book.blocks if block.level == 1]
    if len(tops) == 1 and tops[0] is book.blocks[0]:
        book.title = book.title or tops[0].text.strip(" *_")
    return book


def _as_indented(code: regex.Match[str]) -> str:
    """Indented, a comment in the code is no heading."""
    return "\n" + "".join(f"    {line}\n" for line in code[0].split("\n")[1:-1])


def _may_be_heading(line: str, voices: Voices) -> bool:
    """People also put `---` straight under a paragraph, as a scene break."""
    return len(line) < 100 and not line.rstrip().endswith((".", '"', "”")) and not label_of(line, voices)
