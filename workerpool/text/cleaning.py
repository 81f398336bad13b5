"""Takes out what is not meant to be heard. When in doubt, a character is text.

Every repeat here is bounded, or possessive and unable to pass the next place where its pattern could start.
That keeps the time linear.
"""

import html
from collections.abc import Callable, Iterable
from html.entities import html5

import regex

_WORD = regex.compile(r"(?V1)[[\p{L}\p{N}]--\p{Default_Ignorable_Code_Point}]")

# Pictographs that are also ordinary signs (copyright, arrows, card suits) stay, as does the digit of a keycap.
_PICTURE = r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}--[\p{L}©®™‼⁉↔-↙♀♂♠♣♥♦]]"
_EMOJI = regex.compile(rf"(?V1){_PICTURE}++|[↔-↙♀♂♠♣♥♦]\ufe0f|\u200d[♀♂↔↕]")
_SIGNS = str.maketrans("\u2796\u2716\u2795\u2797\U0001f7f0", "\u2212\u00d7+\u00f7=")  # Emoji that are arithmetic.
CELL_WORDS = dict.fromkeys("✓✔✅☑🗸", "yes") | dict.fromkeys("✗✘❌❎☒✕✖", "no")
# Between letters, a joiner or non-joiner is spelling: Persian and the Indic scripts need them.
_INVISIBLE = regex.compile(
    r"(?V1)\x1b\[[0-9;]{0,40}+[mK]"  # A terminal's colour code.
    r"|[\p{Cc}\p{Default_Ignorable_Code_Point}\u20e3\ufff9-\ufffc--\s]"
    r"(?<![\p{L}\p{M}--[\p{Latin}\p{Variation_Selector}]][\u200c\u200d])"
)

_RULE = regex.compile(r"[-*_=~`|:+\u2212\s]{3,}+")
_LINE_MARKS = regex.compile(r"(?:(?:>++|[-*+•◦‣\u2013](?:\s++\[[ xX]\](?!\S))?)(?:\s++|$)){0,8}+(?P<heading>#{1,6}\s)?")
_ITEM = regex.compile(r"[>\s]{0,20}+(?:[-*+•◦‣\u2013]|\d{1,2}[.)])\s++\S")
_BOLD_LINE = regex.compile(r"\*\*[^*]++\*\*")

# A mark that touches one of these on its outer side is arithmetic or part of a name: 2*3*4, (a+b)**2.
_SOLID = r"[\p{L}\p{N}--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]]"
_OPENS = rf"(?<!{_SOLID}|[*)\]\\])"
_CLOSES = rf"(?<=[^\s*\\])%s(?!{_SOLID}|[*(]|-\d)"
_URL = r"(?:[a-zA-Z]{2,20}://|mailto:|tel:|data:|www\.)"
_ADDRESS = r"(?:[^\s()\[\]]++|\([^\s()]*+\)|\[[^\s()\[\]]*+\](?!\())++"
_CAPTION = r"\[((?:[^\[\]]++|\[[^\[\]]*+\])*+)\]"
_LINK = (
    # `[laughs](quietly)` and `handlers[0](event.name)` are not links.
    rf"(?:(?<!{_SOLID})!)?(?|{_CAPTION}\((?=<?{_URL})|(?<!{_SOLID}){_CAPTION}\((?=[#/]|[^\s()]{{0,200}}?[./]\p{{L}}))"
    rf"{_ADDRESS}( \"[^\"]{{0,200}}+\")?\)"
)


def _character(entity: regex.Match[str]) -> str:
    is_known = entity[0][1] == "#" or entity[0][1:] in html5
    return visible(without_emoji(html.unescape(entity[0]))) if is_known else entity[0]


_Kept = str | Callable[[regex.Match[str]], str]
# Each is tried only on text that holds its first item.
_INLINE_MARKS: list[tuple[str, str, _Kept]] = [
    ("](", _LINK, r"\1\2"),
    ("](", _LINK, r"\1\2"),  # Again, for an image that is the caption of a link.
    ("`", rf"(?<!{_SOLID})`++|`++(?!{_SOLID})", ""),
    ("***", rf"{_OPENS}\*\*\*(?=\S)([^*]{{1,999}}+){_CLOSES % '[*]{3}'}", r"\1"),
    # Bold needs no partner, which may have gone with a label or with another sentence of a stream.
    ("**", rf"{_OPENS}\*\*(?=[^\s*]|\*\w)|{_CLOSES % '[*]{2}'}", ""),
    ("*", rf"{_OPENS}\*(?=\S)([^*]{{1,999}}+){_CLOSES % '[*]{1,3}'}", r"\1"),
    ("_", r"(?<![\w\\])(_{1,3}+)(?=\S)((?:[^_]|(?<=\w)_(?=[^\W_])){1,999}+)(?<=\S)\1(?!\w)", r"\2"),
    ("~~", r"~~(?=\S)([^~]{1,999}+)(?<=\S)~~", r"\1"),
    # Emphasis that opens in one request and closes in the next. Not `A*`, `5*`, `*.txt` or `_private`.
    ("*", r"""(?<![^\s"“(])\*(?=["“]?\p{L})|\*(?<=\p{L}{2}[.,!?…"”]{0,4}\*)(?![^\s.,!?"”)])""", ""),
    ("_", r"""(?<![^\s"“(])__?(?=\p{Lu}\p{Ll}*+(?![^\s,'\u2019]))|(?<=\p{L}[.,!?…]["”]?)__?(?!\S)""", ""),
    ("~~", r"(?<!\S)~~(?=\p{L})|(?<=\p{L}[.,!?…]?)~~(?![^\s.,!?])", ""),
    ("\\", r"\\([*_#$%&])", r"\1"),
    ("&", r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});", _character),
]
INLINE_MARKS = [(sign, regex.compile(pattern, regex.V1), kept) for sign, pattern, kept in _INLINE_MARKS]

_FULL_WIDTH = {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F) if not chr(code).isalnum()}
_PLAIN = (
    _FULL_WIDTH
    | dict.fromkeys("\u2018\u2019\u201a\u201b", "'")
    | dict.fromkeys("“”„‟「」『』《》", '"')
    | {"。": ".", "｡": ".", "、": ",", "､": ",", "【": "[", "】": "]", "‼": "!!", "⁉": "!?", "…": "..."}
)
_NOT_PLAIN = regex.compile(f"[{''.join(_PLAIN)}]")
_SPACED_DASH = regex.compile(r"\u2013(?<!\S.)(?!\S)")  # A word processor makes it of a hyphen.
# A full-width stop includes the space after it, unless it stands inside a number.
_WIDE_STOP = regex.compile(
    r"[。｡、､\uff01\uff1f\uff1b][”\u2019」』\uff09]{0,3}+\K(?=[\w“「『])"
    r"|[\uff0c\uff0e\uff1a](?!(?<=\d.)\d)[”\u2019」』\uff09]{0,3}+\K(?=[\w“「『])"
)


def has_words(text: str) -> bool:
    return _WORD.search(text) is not None


def visible(text: str) -> str:
    return text if text.isascii() and text.isprintable() else _INVISIBLE.sub("", text)


def without_emoji(text: str) -> str:
    return text if text.isascii() else _EMOJI.sub(" ", text.translate(_SIGNS))


class Paragraphs:
    """Follows a turn's lines, to tell which of them start a new paragraph without a blank line."""

    def __init__(self) -> None:
        self._after_heading = self._in_item = False

    def gap_before(self, start: str) -> str:
        """`start` is a line, or its first words."""
        bare = start if start[:1].isalpha() else _bare(start)
        is_item = _ITEM.match(bare) is not None
        goes_on_item = self._in_item and (start[:1].isspace() or bare[:1].islower())
        is_new = is_item or self._after_heading or (self._in_item and not goes_on_item) or _stands_alone(bare)
        self._in_item = bool(bare) and (is_item or goes_on_item)
        return "\n " if is_new else " "

    def end_line(self, line: str) -> None:
        bare = "" if line[:1].isalpha() else _bare(line)
        self._after_heading = _stands_alone(bare) or _BOLD_LINE.fullmatch(bare) is not None


def clean(lines: Iterable[str]) -> str:
    """The lines of one turn without markdown, emoji and invisible characters. A blank line ends each paragraph."""
    paragraphs, parts = Paragraphs(), []
    for line in lines:
        parts += [paragraphs.gap_before(line), clean_line(line), "\n"]
        paragraphs.end_line(line)
    text = "".join(parts)
    for sign, pattern, kept in INLINE_MARKS:
        if sign in text:
            text = pattern.sub(kept, text)
    return plain_lines(text).strip()


def plain(text: str) -> str:
    """With plain quotes and punctuation, and single spaces."""
    if not text.isascii():
        text = _NOT_PLAIN.sub(lambda mark: _PLAIN[mark[0]], _WIDE_STOP.sub(" ", _SPACED_DASH.sub("-", text)))
    return " ".join(text.split())


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def clean_line(line: str) -> str:
    """Without emoji, invisible characters and the marks that belong to a whole line."""
    if line.endswith("\u00ad") and line[-2:-1].isalpha():  # A soft hyphen shows where it breaks a word.
        line = line[:-1] + "-"
    bare = _bare(line)
    if not bare or bare[0].isalnum():
        return bare
    text = bare
    if marks := _LINE_MARKS.match(bare):
        text = bare[marks.end() :]
        if marks["heading"] and text.rstrip("#").endswith(" "):
            text = text.rstrip("#")
    if text.startswith("|") and text.endswith("|"):
        text = row_text(line[line.index("|") :])
    return "" if _RULE.fullmatch(bare) and not has_words(text) else text


def row_text(row: str) -> str:
    """A table's cells, with commas between them."""
    cells = (CELL_WORDS.get(visible(cell).strip(" *")) or _bare(cell) for cell in row.split("|"))
    return ", ".join(filter(None, cells))


def is_heading(line: str) -> bool:
    marks = _LINE_MARKS.match(_bare(line))
    return bool(marks and marks["heading"])


def _stands_alone(bare: str) -> bool:
    """A heading, or a table's row."""
    return bare[:1] in ("#", ">", "|") and (bare[0] == "|" or is_heading(bare))


def _bare(line: str) -> str:
    return visible(without_emoji(line)).strip()
