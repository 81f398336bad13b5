"""The playground: static files that call the public API like any other client."""

from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

_STATIC = Path(__file__).with_name("static")
# Spelled out, because a system's own table can call a module plain text, and a browser then refuses it.
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "media-src blob:",  # A voice sample, heard before it is sent.
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With the next line, no string can ever be parsed as markup.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def routes() -> list[web.AbstractRouteDef]:
    """A route for each file, so that no path from a request ever reaches the file system."""
    files = (file for file in sorted(_STATIC.iterdir()) if file.suffix in _CONTENT_TYPES)
    return [web.get("/" if file.name == "index.html" else f"/static/{file.name}", _serving(file)) for file in files]


def _serving(file: Path) -> Handler:
    body = file.read_bytes()

    async def serve(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=_CONTENT_TYPES[file.suffix], charset="utf-8", headers=_HEADERS)

    return serve
