"""Takes out what is not meant to be heard. When in doubt, a character is text.

Every repeat here is bounded, or possessive and unable to pass the next place where its pattern could start.
That keeps the time linear.
"""

from collections.abc import Iterable

import regex

_WORD = regex.compile(r"(?V1)[[\p{L}\p{N}]--\p{Default_Ignorable_Code_Point}]")

# Pictographs that are also ordinary signs (copyright, arrows, card suits) stay, as does the digit of a keycap.
_PICTURE = r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}--[\p{L}©®™‼⁉↔-↙♀♂♠♣♥♦]]"
_EMOJI = regex.compile(rf"(?V1){_PICTURE}++|[↔-↙♀♂♠♣♥♦]\ufe0f|\u200d[♀♂↔↕]")
# Between letters, a joiner or non-joiner is spelling: Persian and the Indic scripts need them.
_INVISIBLE = regex.compile(
    r"(?V1)\x1b\[[0-9;]{0,40}+[mK]"  # A terminal's colour code.
    r"|[\p{Cc}\p{Default_Ignorable_Code_Point}\u20e3\ufff9-\ufffc--\s]"
    r"(?<![\p{L}\p{M}--[\p{Latin}\p{Variation_Selector}]][\u200c\u200d])"
)

_RULE = regex.compile(r"[-*_=~`|:+\s]{3,}+")
_LINE_MARKS = regex.compile(r"(?:(?:>++|[-*+•](?:\s++\[[ xX]\](?!\S))?)(?:\s++|$)){0,8}+(?P<heading>#{1,6}\s)?")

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
# Each is tried only on text that holds its first item.
INLINE_MARKS = [
    (sign, regex.compile(pattern, regex.V1), kept)
    for sign, pattern, kept in [
        ("](", _LINK, r"\1\2"),
        ("](", _LINK, r"\1\2"),  # Again, for an image that is the caption of a link.
        ("`", rf"(?<!{_SOLID})`++|`++(?!{_SOLID})", ""),
        ("***", rf"{_OPENS}\*\*\*(?=\S)([^*]{{1,999}}+){_CLOSES % '[*]{3}'}", r"\1"),
        # Bold needs no partner, which may have gone with a label or with another sentence of a stream.
        ("**", rf"{_OPENS}\*\*(?=[^\s*]|\*\w)|{_CLOSES % '[*]{2}'}", ""),
        ("*", rf"{_OPENS}\*(?=\S)([^*]{{1,999}}+){_CLOSES % '[*]{1,3}'}", r"\1"),
        ("_", r"(?<![\w\\])(_{1,3}+)(?=\S)((?:[^_]|(?<=\w)_(?=[^\W_])){1,999}+)(?<=\S)\1(?!\w)", r"\2"),
        ("~~", r"~~(?=\S)([^~]{1,999}+)(?<=\S)~~", r"\1"),
        ("\\", r"\\([*_#])", r"\1"),
    ]
]

_FULL_WIDTH = {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F) if not chr(code).isalnum()}
_PLAIN = (
    _FULL_WIDTH
    | dict.fromkeys("\u2018\u2019\u201a\u201b", "'")
    | dict.fromkeys("“”„‟「」『』《》", '"')
    | {"。": ".", "｡": ".", "、": ",", "､": ",", "【": "[", "】": "]", "‼": "!!", "⁉": "!?"}
)
_NOT_PLAIN = regex.compile(f"[{''.join(_PLAIN)}]")
# A full-width stop includes the space after it, unless it stands inside a number.
_WIDE_STOP = regex.compile(
    r"[。｡、､\uff01\uff1f\uff1b][”\u2019」』\uff09]{0,3}+\K(?=[\w“「『])"
    r"|[\uff0c\uff0e\uff1a](?!(?<=\d.)\d)[”\u2019」』\uff09]{0,3}+\K(?=[\w“「『])"
)


def has_words(text: str) -> bool:
    return _WORD.search(text) is not None


def visible(text: str) -> str:
    return text if text.isascii() and text.isprintable() else _INVISIBLE.sub("", text)


def clean(lines: Iterable[str]) -> str:
    """The lines of one turn as a single line, without markdown, emoji and invisible characters."""
    text = " ".join(clean_line(line) for line in lines if line)
    for sign, pattern, kept in INLINE_MARKS:
        if sign in text:
            text = pattern.sub(kept, text)
    return plain(text)


def plain(text: str) -> str:
    """With plain quotes and punctuation, and single spaces."""
    if not text.isascii():
        text = _NOT_PLAIN.sub(lambda mark: _PLAIN[mark[0]], _WIDE_STOP.sub(" ", text))
    return " ".join(text.split())


def clean_line(line: str) -> str:
    """Without emoji, invisible characters and the marks that belong to a whole line."""
    line = _bare(line)
    if line[:1].isalnum():
        return line
    if _RULE.fullmatch(line):
        return ""
    if marks := _LINE_MARKS.match(line):
        line = line[marks.end() :]
        if marks["heading"] and line.rstrip("#").endswith(" "):
            line = line.rstrip("#")
    if line.startswith("|") and line.endswith("|"):
        return ", ".join(filter(None, map(str.strip, line.split("|"))))
    return line


def is_heading(line: str) -> bool:
    marks = _LINE_MARKS.match(_bare(line))
    return bool(marks and marks["heading"])


def _bare(line: str) -> str:
    return visible(line if line.isascii() else _EMOJI.sub(" ", line)).strip()
