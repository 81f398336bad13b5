"""The voice library over HTTP."""

import msgspec
from aiohttp import web

from workerpool.audio import MAX_SAMPLE_BYTES
from workerpool.errors import InvalidRequest
from workerpool.http.errors import json_reply
from workerpool.http.fields import merge, read_parts
from workerpool.http.front import FRONT

routes = web.RouteTableDef()

UPLOAD_FIELDS = ("name", "audio_sample", "consent")
MAX_UPLOAD_BYTES = MAX_SAMPLE_BYTES + 2**20


class Voice(msgspec.Struct):
    id: str
    name: str


class Voices(msgspec.Struct):
    voices: list[Voice]


@routes.get("/v1/audio/voices")
async def list_voices(request: web.Request) -> web.Response:
    front = request.app[FRONT]
    names = await front.quick.run(front.pool.library.names_by_preference)
    return json_reply(Voices([Voice(name, name) for name in names]))


@routes.post("/v1/audio/voices")
async def add_voice(request: web.Request) -> web.Response:
    front, wanted = request.app[FRONT], "Send multipart/form-data with name, audio_sample and consent."
    if request.content_type != "multipart/form-data":
        raise InvalidRequest(wanted)
    form = merge(await read_parts(request, MAX_UPLOAD_BYTES, "The sample is over 25 MiB; cut it to about 30 seconds."))
    for field in UPLOAD_FIELDS:
        if field not in form:
            raise InvalidRequest(f"{field} is missing. {wanted}", param=field)
    name, consent = (form[field].decode(errors="surrogateescape") for field in ("name", "consent"))
    front.check_open()
    with front.working():
        await front.uploads.run(front.pool.library.add, name, form["audio_sample"], consent)
    return json_reply(Voice(name, name))


@routes.delete("/v1/audio/voices/{name:[^/]+}")
async def remove_voice(request: web.Request) -> web.Response:
    front, name = request.app[FRONT], request.match_info["name"]
    front.check_open()
    with front.working():
        await front.uploads.run(front.pool.library.remove, name)
    return json_reply({"id": name, "deleted": True})
