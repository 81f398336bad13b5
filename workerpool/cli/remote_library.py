"""A server's voice library, with the methods of a local one."""

from urllib.parse import quote

import aiohttp
import msgspec

from workerpool.audio.folder import Kind, check_entry
from workerpool.audio.names import canonical
from workerpool.cli.remote import Remote
from workerpool.http.voices import Voices

ROUTE = "/v1/audio/voices"


class _Changed(msgspec.Struct):
    id: str
    replaced: str | None = None


class ServersLibrary:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    def names(self, _kind: Kind | None) -> list[str]:
        return [voice.name for voice in self._remote.ask("GET", ROUTE, Voices).voices]

    def add(self, name: str, data: bytes, consent: str, replace: bool) -> str | None:
        check_entry(canonical(name), consent)
        form = aiohttp.FormData({"name": name, "consent": consent, "replace": str(replace).lower()})
        form.add_field("audio_sample", data, filename="sample")
        return self._remote.ask("POST", ROUTE, _Changed, data=form).replaced

    def remove(self, name: str, _kind: Kind | None) -> None:
        self._remote.ask("DELETE", f"{ROUTE}/{quote(name, safe='', errors='surrogateescape')}", _Changed)
