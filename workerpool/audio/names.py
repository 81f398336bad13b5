"""Voices' names, as people type them."""

import unicodedata
from collections.abc import Iterable

_LONGEST = 1000  # More than any file's name. Normalizing a long run of accents takes quadratic time.


def canonical(name: str) -> str:
    """A Mac saves `é` as a letter and an accent, and a keyboard types it as one character. Both are one name."""
    return unicodedata.normalize("NFC", name) if len(name) <= _LONGEST else name


def split_names(text: str, listed: Iterable[str]) -> list[str]:
    """The names in a comma-separated list. A comma inside a listed name belongs to it, and the longest name wins."""
    whole = {name for name in listed if "," in name}
    sizes = sorted({name.count(",") + 1 for name in whole}, reverse=True)
    parts, names, at = text.split(","), [], 0
    while at < len(parts):
        size = next((size for size in sizes if canonical(",".join(parts[at : at + size]).strip()) in whole), 1)
        names.append(",".join(parts[at : at + size]).strip())
        at += size
    return names
