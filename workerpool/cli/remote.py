"""A running server, as `say` and `voices` reach it with --url."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

import aiohttp
import msgspec
from yarl import URL

from workerpool.errors import InvalidRequest, SetupError, TTSError
from workerpool.settings import doc

CONNECT_SECONDS = 30
SILENCE_SECONDS = 900  # Longer than a server's default queue timeout, so that its own error comes first.


class Remote(msgspec.Struct, frozen=True):
    url: Annotated[str | None, doc("Use the server at this address.")] = None
    api_key: Annotated[str | None, doc("That server's key.")] = None

    @contextlib.asynccontextmanager
    async def call(self, method: str, path: str, **body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply with status 200. Anything else, a lost connection included, is raised as one of our errors."""
        base = self._base()
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else None
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
        url = URL(str(base).rstrip("/").removesuffix("/v1") + path, encoded=True)
        try:
            async with aiohttp.request(
                method, url, headers=headers, timeout=timeout, allow_redirects=False, **body
            ) as reply:
                if reply.status != 200:
                    raise await _refusal(reply)
                yield reply
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = error.strerror or "no answer"
            raise SetupError(f"Cannot reach {base} ({cause}). Start the server, or check --url.") from None
        except aiohttp.ClientError:
            raise TTSError(f"The connection to {base} was lost. See the server's log.") from None
        except msgspec.DecodeError:
            raise SetupError(f"{base} does not answer as workerpool does. Check --url.") from None

    def _base(self) -> URL:
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise SetupError("--api_key: a key has only printable ASCII characters")
        with contextlib.suppress(ValueError):
            base = URL(self.url if self.url and "://" in self.url else f"http://{self.url}")
            if base.scheme in ("http", "https") and base.host and not (base.user or base.query or base.fragment):
                return base
        raise SetupError("--url: give an address such as http://localhost:8000")


async def _refusal(reply: aiohttp.ClientResponse) -> TTSError:
    try:
        message = str(msgspec.json.decode(await reply.read())["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = f"The server answered {reply.status} {reply.reason}. Check --url."
    if reply.status == 401:
        message = "The key is missing or wrong. Give the server's key as --api_key, or set WORKERPOOL_API_KEY."
    elif reply.status == 404:
        message = f"The server has no {reply.url.path}. Check --url."
    return InvalidRequest(message) if reply.status < 500 and reply.status != 429 else TTSError(message)
