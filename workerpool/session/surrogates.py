"""Text from a client that cuts its strings by UTF-16 units, as JavaScript does, and so can cut an emoji in two."""

import re

HALF = re.compile(r"[\ud800-\udfff]")


class SurrogateJoiner:
    def __init__(self) -> None:
        self._half = ""

    def feed(self, piece: str) -> str:
        """Whole characters. A half that has no partner becomes a space, as an emoji does."""
        text = self._half + piece
        self._half = text[-1] if "\ud800" <= text[-1:] <= "\udbff" else ""
        units = text.removesuffix(self._half).encode("utf-16-le", "surrogatepass")
        return HALF.sub(" ", units.decode("utf-16-le", "surrogatepass"))
