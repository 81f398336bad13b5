"""The fields of a multipart form that is in memory. aiohttp's reader would run on the event loop."""

from typing import NamedTuple

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from workerpool.errors import InvalidRequest

MAX_FIELDS = 64


class Part(NamedTuple):
    name: str
    data: bytes
    charset: str | None


def parts_of(body: bytes, content_type: str) -> list[Part]:
    parts: list[tuple[MultipartSegment, list[bytes]]] = []
    try:
        boundary = parse_options_header(content_type)[1].get("boundary", "")
        with PushMultipartParser(boundary, max_segment_count=MAX_FIELDS) as parser:
            for event in parser.parse(body):
                if isinstance(event, MultipartSegment):
                    parts.append((event, []))
                elif event:
                    parts[-1][1].append(event)
    except (MultipartError, UnicodeError) as error:
        cause = str(error.with_traceback(None))[:100]  # The parser keeps its error, whose frames would keep the body.
        advice = f"Send at most {MAX_FIELDS} named fields, with the boundary that its Content-Type gives"
        raise InvalidRequest(f"The form cannot be read ({cause}). {advice}.") from None
    return [Part(segment.name, b"".join(chunks), segment.charset) for segment, chunks in parts]
