"""The options of the HTTP front."""

import ipaddress
import re
from typing import Annotated

import msgspec
from msgspec import Meta

from workerpool.errors import SetupError
from workerpool.keys.file import KEY_PATTERN
from workerpool.settings import Count, Seconds, doc

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+/?", re.IGNORECASE)
_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?", re.IGNORECASE)

Port = Annotated[int, Meta(ge=0, le=65535)]


class HttpSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Annotated[
        str, doc("Address to listen on; `::` takes IPv4 too. Beyond loopback it needs a key or --allow_anonymous.")
    ] = "127.0.0.1"
    port: Annotated[Port, doc("Port to listen on; 0 picks a free one.")] = 8000
    api_key: Annotated[
        tuple[str, ...],
        doc("Bearer key for all but /health, /ready and the playground's files. Repeat it to accept several."),
        Meta(extra={"commas": False}),  # A comma is part of a key.
    ] = ()
    api_keys: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        doc("A TOML file of named keys, with their limits and rights. SIGHUP reads it again."),
    ] = None
    wyoming_port: Annotated[
        Port | None,
        doc(
            "Port for Home Assistant's Wyoming protocol, which has no key. Beyond loopback it needs --allow_anonymous."
        ),
    ] = None
    allow_anonymous: Annotated[bool, doc("Serve other machines without a key.")] = False
    cors_origin: Annotated[
        tuple[str, ...], doc("Web origins that may call the server, comma-separated or repeated; `*` is any.")
    ] = ()
    allowed_host: Annotated[
        tuple[str, ...], doc("Further Host names for a keyless loopback server behind a proxy.")
    ] = ()
    drain_timeout: Annotated[
        Seconds | None,
        doc("Most seconds that accepted work gets to finish after SIGTERM. Default: as long as it makes progress."),
    ] = None
    client_timeout: Annotated[Seconds, doc("Seconds that a client may take over a request, or stay idle.")] = 300
    max_connections: Annotated[Count, doc("Most open connections; past it, 503.")] = 4096

    def __post_init__(self) -> None:
        if isinstance(self.api_key, str):  # Each of its letters would be a key.
            raise TypeError("api_key is a tuple of keys")
        if not all(re.fullmatch(KEY_PATTERN, key) for key in self.api_key):
            raise SetupError("--api_key: use one or more printable ASCII characters, without spaces", param="api_key")
        for origin in self.cors_origin:
            if not _ORIGIN.fullmatch(origin):
                problem = f"{origin!r} is not an origin such as https://app.example.com"
                raise SetupError(f"--cors_origin: {problem}", param="cors_origin")
        for host in self.allowed_host:
            if not _HOST.fullmatch(host):
                problem = f"{host!r} is not a name such as tts.example.com"
                raise SetupError(f"--allowed_host: {problem}", param="allowed_host")

    @property
    def admits_strangers(self) -> bool:
        """Whether a caller with no key may be on another machine, or a page of another site."""
        return bool(self.allow_anonymous or self.allowed_host or self.cors_origin)

    def check_wyoming(self) -> None:
        """Not part of `__post_init__`, since `plan` and `--test` choose the host and port later."""
        if self.wyoming_port is None:
            return
        if not (is_loopback(self.host) or self.allow_anonymous):
            problem = f"--wyoming_port has no key, and --host {self.host} lets other machines in"
            raise SetupError(f"{problem}; add --allow_anonymous. HTTP still asks for its keys")
        if self.wyoming_port == self.port != 0:
            raise SetupError(f"--wyoming_port and --port are both {self.port}; change one")


def host_name(header: str) -> str:
    """A Host header without its port, or nothing if it is malformed."""
    return match[1].strip("[]").rstrip(".").lower() if (match := _HOST.fullmatch(header)) else ""


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def is_any_ipv6(name: str) -> bool:
    """Whether it is `::`, however that is spelled."""
    return ":" in name and not name.strip(":0")
