"""Who may call: the key, the web origin and the Host name."""

from collections.abc import Collection

from aiohttp import WSCloseCode, hdrs, web
from aiohttp.typedefs import Handler

from workerpool.errors import SetupError, Unauthorized
from workerpool.http.errors import Forbidden
from workerpool.http.front import CALL
from workerpool.http.settings import HttpSettings, host_name, is_loopback
from workerpool.keys import Account, Keyring

PAGE_HEADER = "X-Workerpool-Page"
_SOCKET = web.RequestKey("socket", web.WebSocketResponse)


class Access:
    def __init__(
        self,
        http: HttpSettings,
        keys: Keyring,
        *,
        probes: Collection[web.AbstractRoute],
        page: Collection[web.AbstractRoute],
        library: Collection[web.AbstractRoute],
    ) -> None:
        local = is_loopback(http.host)
        if not (local or keys.required or http.allow_anonymous):
            raise SetupError(f"--host {http.host} lets other machines in; add --api_key KEY, or --allow_anonymous")
        self._keyless = {route.resource for route in (*probes, *page)}
        self._page = set(page)
        self._change_voices = {route for route in library if route.method not in (hdrs.METH_GET, hdrs.METH_HEAD)}
        self._keys = keys
        self._origins = {_canonical(origin) for origin in http.cors_origin}
        # A page whose own name is rebound to 127.0.0.1 is same-origin with us. Only its Host gives it away.
        self._hosts = set(map(host_name, http.allowed_host)) if local and not keys.required else None

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._check_host(request)
        # A browser sends Origin for the page's own scripts too. They are public.
        if hdrs.ORIGIN in request.headers and request.match_info.route not in self._page:
            if not (self._is_shared(request) or _is_same_origin(request)):
                raise Forbidden("A page from this origin may not use the server. Allow it with --cors_origin.")
            if request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
                return _preflight(request)
        if request.match_info.route.resource in self._keyless:
            return await handler(request)
        account = request[CALL].account = self._account_of(request)
        if request.match_info.route in self._change_voices and not account.terms.change_voices:
            raise Forbidden("This key may not change voices. It needs change_voices = true in --api_keys.")
        return await _until_revoked(request, handler, account)

    async def share(self, request: web.Request, response: web.StreamResponse) -> None:
        """Let an allowed page read the reply, errors and headers included."""
        if self._origins:
            response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if self._is_shared(request):
            allowed = "*" if "*" in self._origins else request.headers[hdrs.ORIGIN]
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = allowed
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "*"

    def _is_shared(self, request: web.Request) -> bool:
        origin = request.headers.get(hdrs.ORIGIN)
        return origin is not None and not self._origins.isdisjoint({"*", _canonical(origin)})

    def _check_host(self, request: web.Request) -> None:
        if self._hosts is None or hdrs.HOST not in request.headers:
            return
        name = host_name(request.headers[hdrs.HOST])
        if not (is_loopback(name) or name.endswith(".localhost") or name in self._hosts):
            raise Forbidden("The server does not answer to this Host. Add it with --allowed_host, or set --api_key.")

    def _account_of(self, request: web.Request) -> Account:
        if not self._keys.required:
            return self._keys.anonymous
        scheme, _, bearer = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        sent = [bearer] if scheme.lower() == "bearer" else []
        sent += request.headers.getall("xi-api-key", ())  # ElevenLabs' clients. A gateway may add its own Bearer.
        if not sent:
            raise Unauthorized("This server needs its key. Send the header `Authorization: Bearer KEY`.")
        for key in sent:
            if account := self._keys.find(key.strip()):
                return account
        raise Unauthorized("The key is wrong, or has been revoked. Send one of the server's keys.")


async def remember_socket(request: web.Request, response: web.StreamResponse) -> None:
    if isinstance(response, web.WebSocketResponse):
        request[_SOCKET] = response


async def _until_revoked(request: web.Request, handler: Handler, account: Account) -> web.StreamResponse:
    """A key that is revoked loses its open requests and sockets, whatever their protocol."""
    try:
        async with account.until_revoked():
            return await handler(request)
    except Unauthorized as error:
        if _SOCKET not in request:
            raise
        socket = request[_SOCKET]
        await socket.close(code=WSCloseCode.POLICY_VIOLATION, message=error.message.encode())
        return socket
    finally:
        request.pop(_SOCKET, None)  # The socket refers back to the request, and may hold a large message.


def _canonical(origin: str) -> str:
    origin = origin.lower().rstrip("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _is_same_origin(request: web.Request) -> bool:
    # The browser's own word, which no page can forge, still holds behind a proxy that rewrites Host.
    if request.headers.get("Sec-Fetch-Site") == "same-origin":
        return True
    # Plain HTTP has no Sec-Fetch-Site, so our page adds a header. Another origin's preflight for it is refused.
    if PAGE_HEADER in request.headers:
        return True
    host = request.headers.get(hdrs.HOST, "")
    return _canonical(request.headers[hdrs.ORIGIN]) in (_canonical(f"http://{host}"), _canonical(f"https://{host}"))


def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
    headers: dict[str, str] = {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST, DELETE",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: asked if asked.isascii() and asked.isprintable() else "",
        hdrs.ACCESS_CONTROL_MAX_AGE: "600",
    }
    return web.Response(status=204, headers=headers)
