"""Puts the routes on a port, and takes them off it without losing work."""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING

from aiohttp import hdrs, web

from workerpool.errors import InvalidRequest, SetupError, Unavailable
from workerpool.http import (
    elevenlabs,
    models,
    openai,
    openapi,
    playground,
    realtime,
    requests,
    status,
    tts,
    voices,
    websocket,
)
from workerpool.http.access import Access, remember_socket
from workerpool.http.connection import Connection, break_off, connection_of
from workerpool.http.drain import Drain
from workerpool.http.errors import drop_tracebacks, error_reply, explain
from workerpool.http.front import CALL, FRONT, Call, Front
from workerpool.http.settings import HttpSettings, is_any_ipv6
from workerpool.keys import Keyring
from workerpool.pool import Pool
from workerpool.version import __version__

if TYPE_CHECKING:
    from workerpool.wyoming import Wyoming

log = logging.getLogger("workerpool")

BACKLOG = 2048
LAST_WORDS_SECONDS = 1  # For telling callers that the server has stopped under them.

Route = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@contextlib.asynccontextmanager
async def serving(pool: Pool, http: HttpSettings, keys: Keyring | None = None) -> AsyncIterator[str]:
    """Open the port, start the pool, and yield the URL while the model loads.

    Leaving the block drains, stops the pool, and raises WorkCut if accepted work was not finished.
    Leaving it by an exception skips the drain. A caller that reloads the keys passes its own `keys`.
    """
    http.check_wyoming()
    front, connections = Front(pool, http, keys or Keyring(pool, http.api_key, http.api_keys)), set[Connection]()
    runner = web.AppRunner(_application(front), handler_cancellation=True, shutdown_timeout=LAST_WORDS_SECONDS)
    await runner.setup()
    server = runner.server
    assert server is not None
    server.request_handler = functools.partial(_answer, front, server.request_handler)
    wyoming = None if http.wyoming_port is None else _wyoming(front)
    listeners = [await _listen(http.host, http.port, "--port", lambda: Connection(server, front, connections))]
    drain = None
    try:
        if wyoming:
            listeners.append(await _listen(http.host, http.wyoming_port or 0, "--wyoming_port", wyoming.connection))
        addresses = (_address(*pair) for pair in zip(("http", "tcp"), listeners, strict=False))
        log.info(
            "Listening on %s; workerpool %s is loading %s", " and ".join(addresses), __version__, pool.settings.model
        )
        pool.start()
        yield _address("http", listeners[0])
        drain = Drain(front)
        await drain.wait_for(lambda: front.unfinished)
    finally:
        for listener in listeners:
            listener.close()
        await asyncio.to_thread(pool.stop)
        await _wait_briefly(lambda: not front.unfinished)
        if wyoming:
            await wyoming.close()
        for connection in list(connections):
            connection.force_close()  # It still sends what it holds.
        await _wait_briefly(lambda: not connections)
        if drain:
            await drain.wait_for(lambda: len(connections))
        for connection in list(connections):
            connection.reset()
        await runner.cleanup()
        front.close()
    drain.check()


def _application(front: Front) -> web.Application:
    app = web.Application()
    app[FRONT] = front
    probes, page, library = map(app.add_routes, (status.probes, playground.routes(), voices.routes))
    access = Access(front.http, front.keys, probes=probes, page=page, library=library)
    for protocol in tts, openai, elevenlabs, models, websocket, realtime, requests, status, openapi:
        app.add_routes(protocol.routes)
    app.middlewares.append(access.admit)
    app.on_response_prepare.extend([access.share, remember_socket, _label])
    return app


def _wyoming(front: Front) -> "Wyoming":
    try:
        from workerpool.wyoming import Wyoming
    except ImportError:
        raise SetupError("--wyoming_port needs an extra: run pip install '.[wyoming]' in workerpool's clone") from None
    http = front.http
    return Wyoming(front, front.keys.wyoming, patience=http.client_timeout, max_connections=http.max_connections)


def _address(scheme: str, listener: asyncio.Server) -> str:
    host, port = listener.sockets[0].getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


async def _listen(host: str, port: int, flag: str, connection: Callable[[], asyncio.BaseProtocol]) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    try:
        if is_any_ipv6(host) and socket.has_dualstack_ipv6():  # asyncio's own socket would refuse IPv4.
            both = socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
            return await loop.create_server(connection, sock=both, backlog=BACKLOG)
        return await loop.create_server(connection, host, port, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            raise SetupError(f"Port {port} is in use; stop what holds it, or choose another {flag}") from None
        cause = os.strerror(number) if number > 0 else "this machine has no such address"
        raise SetupError(f"Cannot listen on {host!r}, port {port} ({cause}); check both flags") from None


async def _answer(front: Front, route: Route, request: web.BaseRequest) -> web.StreamResponse:
    """Around every route, and around the router itself."""
    call = request[CALL] = Call(front.keys.anonymous, request.headers.get("traceparent"))
    surplus = connection_of(request).surplus
    try:
        if surplus and request.path not in ("/health", "/ready"):
            raise Unavailable(f"The server has its {front.http.max_connections} connections open. Try again shortly.")
        if request.headers.get(hdrs.EXPECT, "").lower() not in ("", "100-continue"):
            raise InvalidRequest("The only Expect that is known is 100-continue. Check the request's headers.")
        reply = await route(request)
    except (ConnectionError, asyncio.CancelledError) as hang_up:  # A read or a write may notice it first.
        drop_tracebacks(hang_up)
        raise asyncio.CancelledError from None
    except Exception as raised:
        error = explain(raised, call.id)
        drop_tracebacks(raised)
        call.refuse(error)
        if request.writer.output_size:
            break_off(request)
            raise asyncio.CancelledError from None
        reply = error_reply(error)
        reply.headers.update(call.headers)  # `_label` sees only what has been through the router.
        if isinstance(raised, web.HTTPMethodNotAllowed):
            reply.headers[hdrs.ALLOW] = raised.headers[hdrs.ALLOW]
    finally:
        front.bodies.release(call.id)
    # A client that was never told to continue sends no body, and its next request would be taken for one.
    if surplus or (hdrs.EXPECT in request.headers and not request.content.is_eof()):
        reply.force_close()
    # A proxy that can resend only by status asks to be told which refusals cost nothing.
    if reply.status == 503 and not call.accepted and request.headers.get("X-Resend-Status") == "425":
        reply.set_status(425)
    return reply


async def _label(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request[CALL].headers)


async def _wait_briefly(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + LAST_WORDS_SECONDS
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110 - only at shutdown
        await asyncio.sleep(0.01)
