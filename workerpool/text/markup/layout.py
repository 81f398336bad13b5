"""Where lines start."""

from workerpool.text.labels import TIME_STAMP
from workerpool.text.markup.rewriting import Rule, verbose
from workerpool.text.pauses import PAUSE_TAG

# Those of str.splitlines. The carriage return goes out at once, and the line feed after it is dropped.
LINE_ENDS = Rule(verbose(r"[\r\v\f\x1c-\x1e\x85\u2028\u2029] | (?<=\r)\n"), lambda end: "" if end[0] == "\n" else "\n")

# A label may follow a pause tag that opens a line.
OPENING_PAUSES = Rule(
    verbose(rf"(?=[\[<]) (?<=\n[ \t]{{0,20}}) (?:(?i:{PAUSE_TAG.pattern}) [ \t]{{0,9}}+){{1,9}}+ (?=[\w*\[])"),
    lambda pauses: pauses[0] + "\n",
)

INLINE_LABELS = Rule(
    verbose(
        rf"""
        (?=[*_]{{0,3}}+\[[ ]?[sS\d])
        (?<! \n [^\w\n]{{0,20}} (?: \d{{1,3}}[.)] | {TIME_STAMP} )? [[\W_]--\n]{{0,20}} )  # It starts a line already.
        [*_]{{0,3}}+
        (?: \[ [ ]? (?i:s|speaker) [ ]? \d{{1,9}} [ ]? \] (?!\()
          | (?<![\w\])]) \[ \d{{1,9}} \] [*_]{{0,3}}+ [:\uff1a]  # Not the index in `if x[1]:`.
        )"""
    ),
    lambda label: "\n" + label[0],
)
