"""What probes and monitors ask."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from workerpool.errors import Unavailable
from workerpool.http.errors import error_reply, json_reply
from workerpool.http.front import FRONT

probes = web.RouteTableDef()
routes = web.RouteTableDef()


@probes.get("/health")
async def health(request: web.Request) -> web.Response:
    return json_reply(request.app[FRONT].pool.health())


@probes.get("/ready")
async def ready(request: web.Request) -> web.Response:
    if (status := request.app[FRONT].pool.status) == "ok":
        return json_reply({"status": status})
    # Returned and not raised: a probe is not a refused request, to be logged and counted.
    return error_reply(Unavailable(f"The server is {status}. Try again shortly."))


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    front = request.app[FRONT]
    text = await front.quick.run(generate_latest, front.pool.metrics.registry)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})
