"""The markdown that holds letters which are not meant to be heard, or that takes several lines to recognise."""

import regex

from workerpool.text.cleaning import row_text
from workerpool.text.markup.rewriting import Rule, verbose

_DEFINITION = r"""
    \[ (?!\^|(?i:s|speaker)[ ]?\d) (?P<id>[^\[\]\n]{1,60}+) \]: [ \t]{0,9}+
    <? (?: [A-Za-z]{2,20}:// | mailto: | \.{0,2}/\w ) \S{0,2000}+ (?: [ ] ["'(] [^\n]{0,200} ["')] )? """
_CAPTION = r"(?<![\w\]]) !? \[ (?!(?i:pause|(?:s|speaker)[ ]?\d)) (?P<caption> (?=\W{0,9}\p{L}) [^\[\]\n]{1,200}+ ) \]"
_DEFINED = verbose(rf"(?m) ^ [ ]{{0,3}} {_DEFINITION} \s*? $")
_NAMED_REFERENCE = verbose(rf"{_CAPTION} \[ (?P<id>[^\[\]\n]{{1,60}}+) \]")

UNSPOKEN = Rule(
    verbose(
        rf"""
        (?=[`~\[!【])
        (?: (?<=\n[ \t>]{{0,20}})
            (?: (?: `{{3,9}}+ [ ]? | ~{{3,9}}+ ) [A-Za-z][A-Za-z0-9+\#._\-]{{0,30}}+ | {_DEFINITION} )
            [ \t]{{0,99}}+ (?=\n|\Z)  # A fence with its language, or the address of a reference link.
          | (?<=\n[ ]{{0,3}}) \[\^ [\w\-]{{1,40}}+ \]:  # A footnote's mark, before its text.
          | \[\^ \d{{1,4}} \] | (?<=[\w.,;:!?"”)]) \[\^ \w{{1,40}}+ (?:-\w{{2,40}}+){{0,4}}+ \]  # Not `[^a-z]`.
          | (?<=\p{{L}}[.,;!?]["”]?) (?: \[ \d{{1,3}} \] ){{1,9}}+ (?=\s|\Z)  # As in Wikipedia. Not `x[1]`.
          | 【 [\d:]{{1,9}} † [^【】\n]{{0,99}}+ 】  # A chat model's citation.
          | {_CAPTION} \[ \d{{0,3}} \] (?![:(])
        )"""
    ),
    lambda match: match["caption"] or "",
)


def without_named_references(text: str) -> str:
    """Only its definition, anywhere in the text, tells `[the map][m]` from `[laughs][sighs]`."""
    if "][" not in text:
        return text
    defined = {found["id"].casefold() for found in _DEFINED.finditer("\n".join(text.splitlines()))}
    return _NAMED_REFERENCE.sub(lambda link: link["caption"] if link["id"].casefold() in defined else link[0], text)


def _with_outer_bars(table: regex.Match[str]) -> str:
    """The header's first cell stands before the match, and a stream may have spoken it already."""
    rows = "".join(f"\n|{row.strip().strip('|')}|" for row in table["rows"].split("\n")[1:])
    if table["outer_bar"] is not None:
        return table["header"].rstrip().removesuffix("|") + "|" + rows
    return f", {row_text(table['header'])}\n{rows}"


# The row of dashes under the header is what tells a table from `a | b`.
TABLES = Rule(
    verbose(
        r"""
        (?: (?<=\w[*_`)]{0,3}) [ ]{1,40}+ )?
        (?P<header> \| (?P<outer_bar> (?<=\n[ \t]{0,20}\|) )? [^\n]{0,300}+ ) (*SKIP)
        \n [ \t|:]{0,40}+ -++ [ \t:]{0,40}+ \| [ \t|:\-]*+ (?=\n|\Z)
        (?P<rows> (?: \n [^\n|]{0,500}+ \| [^\n]*+ )*+ )"""
    ),
    _with_outer_bars,
)
