"""The file of `--api_keys`. No error quotes it, since a key may have been typed in any place."""

import re
import tomllib
from typing import Annotated

import msgspec
from msgspec import Meta

from workerpool.errors import SetupError
from workerpool.settings import expand_home

MAX_FILE_BYTES = 2**20
WYOMING = "wyoming"  # That protocol has no key, so its table holds only limits.
KEY_PATTERN = r"[!-~]+"

_NAME = re.compile(r"[\w.@-]{1,64}")
_EXAMPLE = 'a [name] line, and under it key = "..."'
_WANTED = {
    "key": "printable ASCII characters in quotes, without spaces",
    "concurrent_requests": "a whole number from 1, without quotes",
    "characters_per_minute": "a whole number from 1, without quotes",
    "change_voices": "true or false, without quotes",
    "admin": "true or false, without quotes",
}

Limit = Annotated[int, Meta(ge=1, le=10**15)]


class Terms(msgspec.Struct, frozen=True, kw_only=True):
    """What a key may do."""

    concurrent_requests: Limit | None = None
    characters_per_minute: Limit | None = None
    change_voices: bool = False
    admin: bool = False


class Entry(msgspec.Struct, frozen=True):
    name: str
    key: str | None
    terms: Terms


def read_keys(path: str) -> list[Entry]:
    """Raises SetupError."""
    try:
        with expand_home(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:  # Do not quote the path: if --api_key was meant, it is a key.
        raise SetupError(f"--api_keys: cannot read the file ({error.strerror}). A single key is --api_key") from None
    try:
        return parse_keys(data)
    except SetupError as error:
        raise SetupError(f"--api_keys {path}: {error.message}") from None


def parse_keys(data: bytes) -> list[Entry]:
    tables = _tables_of(data)
    if not all(isinstance(table, dict) for table in tables.values()):
        raise SetupError(f"something stands outside a table; give each key {_EXAMPLE}")
    entries: list[Entry] = []
    numbers: dict[str, int] = {}
    for number, (name, table) in enumerate(tables.items(), 1):
        try:
            entries.append(entry := _entry_of(name, msgspec.convert(table, dict[str, object])))
        except SetupError as error:
            raise SetupError(f"table {number}: {error.message}") from None
        if entry.key in tables:
            raise SetupError(f"table {number}: its key is also a name, and names are logged; choose another key")
        if entry.key and numbers.setdefault(entry.key, number) != number:
            raise SetupError(f"tables {numbers[entry.key]} and {number} have the same key; give each its own")
    if not numbers:  # An empty file must never open the server to everybody.
        raise SetupError(f"it has no keys; give each {_EXAMPLE}")
    return entries


def _tables_of(data: bytes) -> dict[str, object]:
    if len(data) > MAX_FILE_BYTES:
        raise SetupError("it is over 1 MiB; check the path")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise SetupError("it is not UTF-8; save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        line = re.search(r"\(at (line \d+), column \d+\)$", str(error))
        place = line[1] if line else "its end"
        raise SetupError(f"{place} is not valid TOML, or repeats a name; give each key {_EXAMPLE}") from None


def _entry_of(name: str, table: dict[str, object]) -> Entry:
    if not _NAME.fullmatch(name):
        raise SetupError("a name has 1 to 64 letters, digits and the marks _ - . @")
    if not table.keys() <= _WANTED.keys():
        raise SetupError(f"it has a field other than {', '.join(_WANTED)}. Put a name with a dot in quotes")
    key = table.pop("key", None)
    try:
        terms = msgspec.convert(table, Terms)
    except msgspec.ValidationError as error:
        field = str(error).rpartition("`$.")[2].rstrip("`")
        raise SetupError(f"{field} takes {_WANTED[field]}") from None
    if name == WYOMING:
        if key is not None or terms.admin or terms.change_voices:
            raise SetupError(f"[{WYOMING}] holds only the limits of --wyoming_port; give a key another name")
        return Entry(name, None, terms)
    if not (isinstance(key, str) and re.fullmatch(KEY_PATTERN, key)):
        raise SetupError(f"it needs a key of {_WANTED['key']}")
    return Entry(name, key, terms)
