"""Text from a client that cuts its strings by UTF-16 units, as JavaScript does, and so can cut an emoji in two."""

import contextlib
import json
import re
from typing import Any

from workerpool.errors import InvalidRequest
from workerpool.http.fields import json_object

_HALF = re.compile(r"[\ud800-\udfff]")


def message_of(data: str | bytes) -> dict[str, Any]:
    """Only the text of an `input.text` may hold half a character."""
    try:
        return json_object(data)
    except InvalidRequest:
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(data):  # Unlike msgspec, it takes a lone surrogate.
                case {"type": "input.text", "text": str(text)} if _HALF.search(text):
                    return {"type": "input.text", "text": text}
        raise


class SurrogateJoiner:
    def __init__(self) -> None:
        self._half = ""

    def feed(self, piece: str) -> str:
        """Whole characters. A half that has no partner becomes a space, as an emoji does."""
        text = self._half + piece
        self._half = text[-1] if "\ud800" <= text[-1:] <= "\udbff" else ""
        units = text.removesuffix(self._half).encode("utf-16-le", "surrogatepass")
        return _HALF.sub(" ", units.decode("utf-16-le", "surrogatepass"))
