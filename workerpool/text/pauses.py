"""Pause tags, and the silence that each asks for."""

import regex

from workerpool.errors import InvalidRequest

MAX_PAUSE_SECONDS = 30
PLAIN_PAUSE_SECONDS = 1.0
LEAST_BARE_MILLISECONDS = 100  # A smaller number with no unit is seconds.
_STRENGTH_SECONDS = {"none": 0.0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.75, "x-strong": 1.0}

_LENGTH = (
    r"(?P<amount>-?(?:[0-9]++(?:[.,][0-9]{1,20})?|\.[0-9]{1,20}))\s*+"
    r"(?:(?P<ms>ms|milliseconds?)|(?P<seconds>s|secs?|seconds?))?"
)
_SETTING = rf"""time\s*+=\s*+["']?{_LENGTH}|strength\s*+=\s*+["']?(?P<strength>(?a:{"|".join(_STRENGTH_SECONDS)}))"""
# For cleaned text, which has plain quotes.
PAUSE_TAG = regex.compile(
    rf"""\[\s*+pause\s*+(?:[:=]?\s*+{_LENGTH}\s*+)?\]|<break(?:\s++(?:{_SETTING})["']?){{0,2}}\s*+/?>""",
    regex.IGNORECASE,
)


def pause_seconds(tag: regex.Match[str]) -> float:
    if not tag["amount"]:
        return PLAIN_PAUSE_SECONDS if tag[0][0] == "[" else _STRENGTH_SECONDS[(tag["strength"] or "medium").casefold()]
    amount = float(tag["amount"].replace(",", "."))
    in_milliseconds = tag["ms"] or (not tag["seconds"] and amount >= LEAST_BARE_MILLISECONDS)
    seconds = amount / 1000 if in_milliseconds else amount
    if not 0 <= seconds <= MAX_PAUSE_SECONDS:
        raise InvalidRequest(
            f"A pause lasts 0 to {MAX_PAUSE_SECONDS} s: change {tag[0][:50]!r} to a length such as 2s or 500ms, "
            "or use several.",
            param="text",
        )
    return seconds
