"""Pause tags, and the silence that each asks for."""

import regex

from workerpool.errors import InvalidRequest

MAX_PAUSE_SECONDS = 30

# For cleaned text, which has single spaces and plain quotes.
_LENGTH = r"(?P<amount>-?(?:[0-9]++(?:[.,][0-9]{1,20})?|\.[0-9]{1,20})) ?(?:(?P<ms>ms|milliseconds?)|s|secs?|seconds?)?"
PAUSE_TAG = regex.compile(
    rf"""\[ ?pause ?[:=]? ?{_LENGTH} ?\]|<break time ?= ?["']?{_LENGTH}["']? ?/?>(?: ?</break>)?""", regex.IGNORECASE
)


def pause_seconds(tag: regex.Match[str]) -> float:
    seconds = float(tag["amount"].replace(",", ".")) / (1000 if tag["ms"] else 1)
    if not 0 <= seconds <= MAX_PAUSE_SECONDS:
        raise InvalidRequest(
            f"A pause lasts 0 to {MAX_PAUSE_SECONDS} s: change {tag[0][:50]!r}, or use several.", param="text"
        )
    return seconds
