"""LaTeX's delimiters and wrappers. What they hold is spoken as it is written, and a fraction with a slash."""

import regex

from workerpool.text.markup.rewriting import Rule, verbose

_WRAPPER = r"boxed|fbox|mbox|emph|underline|operatorname|boldsymbol|text(?:bf|it|rm|tt|sf)?|math(?:bf|it|rm|bb|cal|sf)"
_BRACED = r"(?: [^{}]{1,300}+ | \{ (?: [^{}]{1,300}+ | \{ [^{}]{0,300}+ \} ){0,20}+ \} ){0,20}+"
# A price is followed by words or by the end of its sentence, and a formula is not: `$5 or 6$`, `$2x + 1$`.
_FORMULA = r"""
    (?: \{ [^{}$\n]{0,99}+ \} | [^\s$.!?。] | [.!?](?=\S) | [ ] (?! \p{L}{3} | (?:or|to|is|in|at|of)\b ) ){1,200}+"""
_MATH = verbose(
    rf"""
    (?=[$\\])
    (?: (?<![\\$]) \$\$ (?!\$) (?= \n | [ ]? (?: \\ | [^\s$,.]{{1,40}}+ [ ]? [$=+\-\\<>] ) )
        (?P<inner> [^$]{{1,2000}}+ ) \$\$ (?![$\d])
      | (?<![\\$A-Za-z0-9]) \$ (?=[^\s,;)/]) (?P<inner>{_FORMULA}) (?<=[^\s\\(/\-]) \$ (?![$A-Za-z0-9{{])
      | \\ (?:{_WRAPPER}) \{{ (?P<inner>{_BRACED}) \}}
      | \\ [dt]?frac \{{ (?P<above>{_BRACED}) \}} \{{ (?P<below>{_BRACED}) \}} (?=(?P<touches>\w)?)
      | (?<!\\) \\ (?: [()\[\]] | (?:left|right)(?=[()\[\]|]) | displaystyle\b | (?:begin|end)\{{ [a-z]{{1,20}}\*? \}} )
    )"""
)


def _inner(math: regex.Match[str]) -> str:
    if math["above"] is None:
        return _MATH.sub(_inner, math["inner"] or "")
    terms = (_MATH.sub(_inner, math[name]).strip() for name in ("above", "below"))
    fraction = "/".join(term if term.isalnum() else f"({term})" for term in terms)
    # Without the spaces, two and a half would be 21/2.
    return " " * math.string[math.start() - 1 : math.start()].isalnum() + fraction + " " * bool(math["touches"])


MATH = Rule(_MATH, _inner)
