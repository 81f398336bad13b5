"""Reads a text file however it was saved."""

import charset_normalizer

from workerpool.errors import InvalidRequest


def decode_text(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        if (match := charset_normalizer.from_bytes(data).best()) is None:
            raise InvalidRequest("This is not a text file; save it as UTF-8.", param="text") from None
        text = str(match)
    return text.replace("\r\n", "\n").replace("\r", "\n")
