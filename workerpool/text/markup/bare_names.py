"""Screenplays and transcripts put a name above its speech, with no colon. This gives it one."""

import functools

import regex

from workerpool.text.labels import TIME_STAMP, Voices, label_of
from workerpool.text.markup.rewriting import Rule, verbose

_WORD = r"\p{L}[\w'\u2019\-]{0,39}+"
# Not after a bullet or a list number, as a list of the cast is meant to be spoken.
BARE_NAME = verbose(
    rf"""
    (?=\S) (?<=(?:^|\n)[ \t]{{0,80}}) (?: \#{{1,6}}[ ] | {TIME_STAMP} [ \t]{{1,9}}+ )? [*_]{{0,3}}+
    (?P<name> {_WORD} (?: \.? [ ] (?: (?=\p{{Lu}}){_WORD} | \d{{1,9}}+(?!:\d) ) ){{0,3}}+ )
    [*_]{{0,3}}+ (?: [ ] [*_]{{0,3}}+ \( [^()\n]{{1,60}}+ \) [*_]{{0,3}}+ )?
    (?: (?P<gap> [ \t]{{1,9}}+ (?:[\-\u2013|][ ])? ) [*_]{{0,3}}+ (?P<time>{TIME_STAMP}) [*_]{{0,3}}+ )?
    (?: [ \t]{{0,20}}+ (?=\n|\Z) | (?(time) : (?!\d) | (*FAIL) ) )  # Or, as in `Mara 00:05: Hello.`, a colon.
    """
)


def rule_for(voices: Voices) -> Rule:
    return Rule(BARE_NAME, functools.partial(_with_a_colon, voices))


def _with_a_colon(voices: Voices, line: regex.Match[str]) -> str:
    if label_of(f"{line['name']}:", voices):
        return f"{line['name']}:"
    # A transcript sets its times apart, unlike `Lunch 12:30`. This name may yet be text, so the time stays.
    if line["time"] and line["gap"].startswith(("  ", "\t")):
        return f"{line['name']} ({line['time'].strip('[]()')}):"
    return line[0]
