"""The model and its adapters, in each list that a client may ask for."""

from pathlib import Path

from aiohttp import web

from workerpool.http.errors import json_reply
from workerpool.http.front import FRONT

routes = web.RouteTableDef()


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    """OpenAI and ElevenLabs have the same path. Only the header that carries the key tells their clients apart."""
    names = _names(request)
    if "xi-api-key" in request.headers:
        return json_reply([{"model_id": name, "name": name, "can_do_text_to_speech": True} for name in names])
    data = [{"id": name, "object": "model", "created": 0, "owned_by": "workerpool"} for name in names]
    return json_reply({"object": "list", "data": data})


@routes.get("/v1/audio/models")
async def audio_models(request: web.Request) -> web.Response:
    return json_reply({"models": [{"id": name} for name in _names(request)]})


def _names(request: web.Request) -> list[str]:
    """A folder's place on the server is not the caller's business."""
    pool = request.app[FRONT].pool
    base, adapters = pool.settings.model, pool.model.adapters if pool.model else ()
    if base.startswith(("/", "~", ".")) or base.count("/") > 1:
        base = Path(base).name
    return [f"{base} (base)" if base in adapters else base, *adapters]
