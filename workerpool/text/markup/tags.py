"""HTML and SSML tags. A word in angle brackets that may be a placeholder, such as `<name>`, is text."""

import functools
import html

import regex

from workerpool.text.cleaning import CELL_WORDS
from workerpool.text.labels import Voices, label_of
from workerpool.text.markup.rewriting import Rule, verbose

_PARAGRAPHS = "p|div|h[1-6]|li|ul|ol|dl|dt|dd|tr|hr|pre|blockquote|figcaption"
_SECTIONS = "html|head|body|title|main|header|footer|nav|section|article|aside|figure|table|caption|details|summary"
# These are tags wherever they stand. In capitals, one letter may be a type, as in `List<U>`.
_NEVER_WORDS = rf"[bicsu]|(?i:{_PARAGRAPHS}|br|em|strong|span|su[bp]|t[dh]|thead|tbody|speak|emphasis)"
_IS_BLOCK = regex.compile(f"{_PARAGRAPHS}|{_SECTIONS}")

_NAME = r"[A-Za-z][\w:\-]{0,40}+"
_QUOTED = r"""(?: ["“”] [^"“”<]*+ ["“”] | ' [^'<]*+ ' )"""
# An attribute needs its value, or `a<b and c>d` would be a tag.
_ATTRIBUTE = rf"""\s++ (?: {_NAME} \s*+ = \s*+ (?: {_QUOTED} | [^\s"'<>]++ )
                        | (?:async|autoplay|checked|controls|defer|disabled|hidden|loop|open|required|selected)\b )"""
_TAG = verbose(
    rf"""
    < (?<!`<) (?!(?i:break)\b)  # A tag in backticks is being talked about, and a break is a pause.
    (?: !-- (?: [^<\-]++ | (?!-->|<!--). )*+ --> | (?: !(?i:doctype) | \?xml ) [^<>]{{0,500}}+ >
      | (?<=[\n>][ \t]{{0,40}}<) (?P<code>script|style) (?:{_ATTRIBUTE})*+ >
        (?: [^<]++ | <(?!/?(?:script|style)) )*+ </(?P=code)>
      | sub \s++ alias \s*+ = \s*+ (?P<alias>{_QUOTED}) \s*+ > [^<]{{0,500}}+ </sub>
      | sup> (?: <a (?:{_ATTRIBUTE})*+ > )? \[ \d{{1,3}} \] (?:</a>)? </sup>  # A footnote mark.
      | (?P<power> sup> (?<=\d<sup>) (?=[\-\u2212]?\d) )
      | v (?:\.[\w.\-]{{1,99}}+)? [ ] (?P<speaker>[^<>\n]{{1,60}}+) >
      | voice \s++ name \s*+ = \s*+ ["'] (?P<speaker>[^<>\n"']{{1,60}}+) ["'] (?:{_ATTRIBUTE})*+ \s*+ >
      | t[dh] (?:{_ATTRIBUTE})*+ > \s{{0,99}}+ (?P<sign> [^\w\s<] | &\#?\w{{1,9}}+; ) \ufe0f? \s{{0,99}}+ (?=</t[dh]>)
      | [cbiu] \. [\w.\-]{{1,99}}+ >  # WebVTT's classes.
      | (?P<closes>/) (?P<name>{_NAME}) \s*+ > (?P<ends_row> (?<=/t[dh]>) (?=\s{{0,99}}+</tr>) )?
      | (?P<name>{_NAME}) (?: (?:{_ATTRIBUTE})++ \s*+ /? | \s*+ / ) >
      | (?P<name>{_NEVER_WORDS}) >
      | (?P<name>(?i:{_SECTIONS}|code)) > (?: (?=<) | (?<=[\n>][ \t]{{0,40}}<\w{{1,9}}>) )
      | (?P<name>{_NAME}) > (?= (?: [^<\n]{{0,300}}+ < ){{1,9}}? /(?P=name)> )  # Its line closes it.
    )"""
)
_IN_A_TABLES_ROW = regex.compile(r"(?<=\|[^\n]{0,100})")


def rule_for(voices: Voices) -> Rule:
    return Rule(_TAG, functools.partial(_replacement, voices))


def _replacement(voices: Voices, tag: regex.Match[str]) -> str:
    name = (tag["name"] or "").lower()
    new_line = "" if tag.string[tag.start() - 1] == "\n" else "\n"
    if tag["speaker"]:
        return f"{new_line}<v {tag['speaker']}>"
    if tag["alias"]:
        return tag["alias"][1:-1]
    if tag["sign"]:  # All that a cell holds.
        return CELL_WORDS.get(html.unescape(tag["sign"]), tag["sign"])
    if tag["power"]:  # Ten cubed is not 103.
        return "^"
    if _IS_BLOCK.fullmatch(name):
        return "\n\n"
    if name == "br":
        return " " if _IN_A_TABLES_ROW.match(tag.string, tag.start()) else "\n"
    if name in ("td", "th"):
        return ", " if tag["closes"] and tag["ends_row"] is None else ""
    if name in ("img", "s"):
        return " "
    # A tag that is named for a speaker, as in `<host>Hello.</host>`.
    return f"{new_line}<{name}>" if len(name) > 1 and not tag["closes"] and label_of(f"<{name}>", voices) else ""
