"""The fields of a multipart form that is in memory.

aiohttp's reader runs only on the event loop, and the standard library's takes seconds over one upload.
"""

import re
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value

from workerpool.errors import InvalidRequest

MAX_FIELDS = 64
MAX_HEAD_BYTES = 16 * 1024

_BLANK_LINE = re.compile(rb"\n\r?\n")


def parts_of(body: bytes, content_type: str) -> list[tuple[str, bytes]]:
    header = Message()
    header["Content-Type"] = content_type
    boundary = header.get_boundary("")
    if not (0 < len(boundary) <= 70 and boundary.isascii()):
        raise InvalidRequest("The form's Content-Type needs a boundary, of at most 70 ASCII characters.")
    delimiter, parts = b"--" + boundary.encode(), list[tuple[str, bytes]]()
    at = body.find(delimiter)
    while at >= 0:
        if body.startswith(b"--", start := at + len(delimiter)):
            return parts
        if len(parts) == MAX_FIELDS:
            raise InvalidRequest(f"Send a form of at most {MAX_FIELDS} fields.")
        if (end := body.find(b"\r\n" + delimiter, start)) < 0:
            break
        parts.append(_field(body, start, end))
        at = end + 2
    raise InvalidRequest("The form is cut short, or does not match the boundary in its Content-Type.")


def _field(body: bytes, start: int, end: int) -> tuple[str, bytes]:
    if gap := _BLANK_LINE.search(body, start, min(end + 2, start + MAX_HEAD_BYTES)):
        head = HeaderParser().parsestr(body[start : gap.start()].decode(errors="replace").strip())
        name = collapse_rfc2231_value(head.get_param("name", "", header="Content-Disposition"))
        if name and head.get_content_maintype() != "multipart":
            return name, body[gap.end() : end]
    raise InvalidRequest("Give each field of the form a name, and nest none.")
