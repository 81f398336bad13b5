"""What the load mode shares with the commands that call a running server."""

import aiohttp
import msgspec
from yarl import URL

from workerpool.errors import SetupError

CONNECT_SECONDS = 30
SILENCE_SECONDS = 900  # Longer than a server's default queue timeout, so that its own error comes first.
TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)


def base_address(url: str) -> str:
    """What a route's path is added to. The scheme may be left out, and OpenAI's `/v1` left on."""
    try:
        address = URL(url if "://" in url else f"http://{url}")
    except ValueError:
        address = URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise SetupError("--url: give the server's address, such as http://127.0.0.1:8000")
    if address.user or address.password or address.query_string or address.fragment:
        raise SetupError("--url: give the address alone, and the key with --api_key")
    return str(address.with_path(address.raw_path.rstrip("/").removesuffix("/v1"), encoded=True))


def key_headers(api_key: str | None) -> dict[str, str]:
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise SetupError("--api_key: a key has only printable ASCII characters")
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


async def complaint(reply: aiohttp.ClientResponse) -> str | None:
    """The message of an error, if the reply has our shape."""
    try:
        return str(msgspec.json.decode(await reply.read())["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return None
