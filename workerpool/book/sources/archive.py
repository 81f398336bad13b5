"""The files inside an EPUB, within limits."""

import posixpath
import unicodedata
import zipfile
import zlib
from typing import IO

from workerpool.errors import InvalidRequest, TooLarge

MAX_TEXT_MIB = 32
MAX_ARCHIVE_MIB = 1024

CONTAINER = "META-INF/container.xml"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, ValueError)
_HAS_PASSWORD = 0x1


class Archive:
    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._zip = zipfile.ZipFile(file)
        except _ZIP_ERRORS:
            raise InvalidRequest("This archive is damaged or cut short; get another copy.") from None
        members = self._zip.infolist()
        if sum(member.file_size for member in members) > MAX_ARCHIVE_MIB << 20:
            raise TooLarge(f"This archive unpacks to over {MAX_ARCHIVE_MIB:,} MiB, which is the limit.")
        # A book that was zipped by hand often lies inside its folder.
        containers = [member.filename for member in members if member.filename.endswith(CONTAINER)]
        if not containers:
            raise InvalidRequest("This is a zip archive or an office document, not an EPUB; save it as EPUB or text.")
        self._root = min(containers, key=len).removesuffix(CONTAINER)
        self._members = {member.filename: member for member in members}
        self._alike = {_folded(member.filename): member for member in members}
        self._bytes_left = MAX_TEXT_MIB << 20

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        member = self._member(name)
        return member.file_size if member else None

    def check_room(self, size: int) -> None:
        if size > self._bytes_left:
            raise TooLarge(f"Its text unpacks to over {MAX_TEXT_MIB} MiB, which is the limit; split the book.")

    def read(self, name: str, *, is_text: bool = True) -> bytes:
        if not (member := self._member(name)):
            raise InvalidRequest(f"This EPUB is damaged: it lacks {name[:100]!r}. Get another copy.")
        if member.flag_bits & _HAS_PASSWORD:
            raise InvalidRequest("This archive is locked with a password; use a copy without one.")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidRequest("This archive is compressed in a way that EPUB does not allow; export it again.")
        if is_text:
            self.check_room(member.file_size)
            self._bytes_left -= member.file_size
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size + 1)  # With no size, it would unpack all that a false header hides.
        except _ZIP_ERRORS:
            raise InvalidRequest(f"This EPUB is damaged at {name[:100]!r}; get another copy.") from None

    def _member(self, name: str) -> zipfile.ZipInfo | None:
        return self._members.get(self._root + name) or self._alike.get(_folded(self._root + name))


def _folded(name: str) -> str:
    """Books made on Windows or a Mac may differ from their links in case, slashes or Unicode form."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/"))).casefold()
