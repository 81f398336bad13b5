"""A running server, as `say`, `book` and `voices` reach it with --url."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from workerpool.errors import NO_WORKER_FREE, InvalidRequest, LimitReached, QueueFull, SetupError, TTSError
from workerpool.loadtest.calling import TIMEOUT, base_address, complaint, key_headers
from workerpool.settings import doc

T = TypeVar("T")


class Busy(TTSError):
    """The server did nothing with the request, because it has other work."""


class Remote(msgspec.Struct, frozen=True):
    url: Annotated[str | None, doc("Use the server at this address.")] = None
    api_key: Annotated[str | None, doc("That server's key.")] = None

    def ask(self, method: str, path: str, answer: type[T], **body: Any) -> T:
        """`fetch`, for a caller with no event loop."""
        return asyncio.run(self.fetch(method, path, answer, **body))

    async def fetch(self, method: str, path: str, answer: type[T], **body: Any) -> T:
        """A JSON reply."""
        async with self.call(method, path, **body) as reply:
            return msgspec.json.decode(await reply.read(), type=answer)

    @contextlib.asynccontextmanager
    async def call(self, method: str, path: str, **body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply with status 200. Anything else, a lost connection included, is raised as one of our errors."""
        base, headers = base_address(self.url or ""), key_headers(self.api_key)
        url = URL(base + path, encoded=True)
        try:
            async with aiohttp.request(
                method, url, headers=headers, timeout=TIMEOUT, allow_redirects=False, **body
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


async def _refusal(reply: aiohttp.ClientResponse) -> TTSError:
    ours = await complaint(reply)
    body = await reply.read()
    is_full = any(f'"{kind.code}"'.encode() in body for kind in (QueueFull, LimitReached))  # Not a gateway's 429.
    if ours and (is_full or ours.startswith(NO_WORKER_FREE)):
        return Busy(ours)
    message = ours or f"The server answered {reply.status} {reply.reason}. Check --url."
    if reply.status == 401:
        message = "The key is missing or wrong. Give the server's key as --api_key, or set WORKERPOOL_API_KEY."
    elif reply.status == 404:
        message = f"The server has no {reply.url.path}. Check --url."
    return InvalidRequest(message) if reply.status < 500 else TTSError(message)
