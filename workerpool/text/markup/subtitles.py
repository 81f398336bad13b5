"""SRT and WebVTT: all but the cues' text."""

from workerpool.text.markup.rewriting import Rule, verbose

_TIME = r"\d{1,3}(?::\d\d){1,2}[.,]\d{1,3}"
_TIMES = rf"{_TIME} [ \t]{{0,9}} --> [ \t]{{0,9}} {_TIME}"
_END = r"[ \t]{0,99}+ (?:\n|\Z)"
_BLANK_LINES = r"(?:[ \t]{0,9}+\n){0,9}+"
_COMMENTS = rf"(?: (?:NOTE|STYLE|REGION) (?=\s) (?:[^\n]{{0,500}}+\n){{1,40}}? \n {_BLANK_LINES} ){{0,9}}+"

# The blank line above a cue goes too, since a sentence may run on from one cue to the next.
CUES = Rule(
    verbose(
        rf"""
        (?<=\n) \ufeff?+
        (?: WEBVTT (?:[ \t][^\n]{{0,200}}+)? \n (?: [\w\-]{{1,40}}+ [:=] (?!\d\d[:.]) [^\n]{{0,200}}+ \n ){{0,9}}+
          | {_BLANK_LINES} {_COMMENTS}
            (?: \d{{1,9}} {_END} | (?<=\n\n) [A-Za-z0-9_/\-]{{1,80}}+ \n )?  # The cue's number or name.
            {_TIMES} (?: [ \t]{{1,9}}+ \w{{1,20}}+ : \S{{1,40}}+ ){{0,9}}+ {_END}  # Settings, as in align:start.
          | \[ {_TIMES} \]  # As Whisper prints it.
        )
        | < {_TIME} > | \{{ \\an\d \}}  # A word's time, and a cue's place on the screen.
        """
    ),
    lambda _: "",
)
