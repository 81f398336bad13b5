"""POST /tts, and the route that shows what it would say."""

from aiohttp import web

from workerpool.http.bodies import continue_later
from workerpool.http.errors import json_reply
from workerpool.http.fields import read_options
from workerpool.http.front import CALL, FRONT
from workerpool.http.replies import send_audio

routes = web.RouteTableDef()


@routes.post("/tts", expect_handler=continue_later)
async def tts(request: web.Request) -> web.StreamResponse:
    async with request.app[FRONT].speaking(await read_options(request), request[CALL]) as takes:
        return await send_audio(request, takes)


@routes.post("/v1/audio/script", expect_handler=continue_later)
async def script(request: web.Request) -> web.Response:
    preview = await request.app[FRONT].preview(await read_options(request))
    preview.warnings[:0] = request[CALL].warnings
    return json_reply(preview)
