"""Who may call: the key, the web origin and the Host name."""

import hashlib
import hmac
from collections.abc import Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from workerpool.errors import InvalidRequest, SetupError
from workerpool.http.settings import HttpSettings, host_name, is_loopback


class Unauthorized(InvalidRequest):
    status = 401
    type = "authentication_error"
    code = "invalid_api_key"


class Forbidden(InvalidRequest):
    status = 403
    type = "permission_error"
    code = "forbidden"


class Access:
    def __init__(self, http: HttpSettings, keyless: Collection[web.AbstractRoute]) -> None:
        local = is_loopback(http.host)
        if not (local or http.api_key or http.allow_anonymous):
            raise SetupError(f"--host {http.host} lets other machines in; add --api_key KEY, or --allow_anonymous")
        self._keyless = {route.resource for route in keyless}
        self._keys = [_digest(key) for key in http.api_key]
        self._origins = {_canonical(origin) for origin in http.cors_origin}
        # A page whose own name is rebound to 127.0.0.1 is same-origin with us. Only its Host gives it away.
        self._hosts = set(map(host_name, http.allowed_host)) if local and not http.api_key else None

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._check_host(request)
        if hdrs.ORIGIN in request.headers:
            if not (self._is_shared(request) or _is_same_origin(request)):
                raise Forbidden("A page from this origin may not use the server. Allow it with --cors_origin.")
            if request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers:
                return _preflight(request)
        if request.match_info.route.resource not in self._keyless:
            self._check_key(request)
        return await handler(request)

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

    def _check_key(self, request: web.Request) -> None:
        if not self._keys:
            return
        scheme, _, key = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("This server needs its key. Send the header `Authorization: Bearer KEY`.")
        sent = _digest(key.strip())
        if not any(hmac.compare_digest(sent, known) for known in self._keys):
            raise Unauthorized("The key is wrong. Send one that the server was started with.")


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken does not tell the key's length either."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _canonical(origin: str) -> str:
    origin = origin.lower().rstrip("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _is_same_origin(request: web.Request) -> bool:
    # The browser's own word, which no page can forge, still holds behind a proxy that rewrites Host.
    if request.headers.get("Sec-Fetch-Site") == "same-origin":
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
