"""Reads a text file however it was saved."""

import codecs
import re

import chardet

from workerpool.errors import InvalidRequest

# Python's other codecs are not character sets, and some take quadratic time.
_CHARSET = re.compile(r"utf|iso|cp|gb|big5|shift|euc|koi|mac|tis|ascii")
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # Without a byte order mark, the last two end in -le or -be.
_HOW_TO_NAME = "name its encoding with --encoding (over HTTP, with charset)"


def decode_text(data: bytes, encoding: str | None = None, *, default: str | None = None) -> tuple[str, list[str]]:
    """The text, with LF line ends, and a warning if its encoding was guessed. Raises InvalidRequest.

    Bytes that chardet cannot place are refused, unless there is a `default` encoding for them.
    """
    if data.startswith(b"{\\rtf"):  # What a Mac's TextEdit saves by default. It is all ASCII.
        raise InvalidRequest("This is an RTF document; save it as plain text.", param="text")
    codec = _codec(encoding or _detect(data, default))
    try:
        text = data.decode(codec)
    except UnicodeError as error:
        place = f" at byte {error.start + 1:,}" if isinstance(error, UnicodeDecodeError) else ""
        raise InvalidRequest(
            f"The text is not valid {codec}{place}; save it as UTF-8, or {_HOW_TO_NAME}.", param="text"
        ) from None
    guessed = not encoding and codec not in _CERTAIN and not text.isascii()
    warning = f"The text is not UTF-8, and was read as {codec}. If that is wrong, {_HOW_TO_NAME}."
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), [warning] if guessed else []


def _detect(data: bytes, default: str | None) -> str:
    # By default chardet stops before a late first accent, and takes Windows' curly quotes for a Mac's letters.
    found = chardet.detect(
        data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1, no_match_encoding=None
    )
    if not (encoding := found["encoding"] or default):
        raise InvalidRequest(
            f"This is not a text file, or it is damaged; save it as UTF-8 text, or {_HOW_TO_NAME}.", param="text"
        )
    return encoding


def _codec(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
    except (LookupError, ValueError):
        name = ""
    if not _CHARSET.match(name):
        raise InvalidRequest(f"Unknown encoding {encoding[:50]!r}; use a name such as utf-8 or cp1252.", param="text")
    return name
