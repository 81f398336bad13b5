"""The voice library over HTTP."""

from typing import Literal

import msgspec
from aiohttp import hdrs, web

from workerpool.audio import MAX_SAMPLE_BYTES, VoiceLibrary
from workerpool.audio.names import canonical
from workerpool.errors import InvalidRequest
from workerpool.http.bodies import continue_later, read_body
from workerpool.http.errors import json_reply
from workerpool.http.fields import merge
from workerpool.http.front import FRONT
from workerpool.http.multipart import parts_of

routes = web.RouteTableDef()

UPLOAD_FIELDS = ("name", "audio_sample", "consent")
MAX_UPLOAD_BYTES = MAX_SAMPLE_BYTES + 2**20
_WANTED = "Send multipart/form-data with name, audio_sample and consent."
_ACCEPTS: dict[str, Literal["recording", "prompt"]] = {"recordings": "recording", "prompts": "prompt"}
_TOO_LARGE = "The sample is over 25 MiB; cut it to about 30 seconds."


class Voice(msgspec.Struct):
    id: str
    name: str


class AddedVoice(Voice, omit_defaults=True):
    """`replaced` is the subfolder of the library that now holds what had this name."""

    replaced: str | None = None


class Voices(msgspec.Struct):
    """`own` names the user's voices, not the built-in ones. `accepts` is what the loaded model takes as a new one."""

    voices: list[Voice]
    own: list[str]
    accepts: Literal["recording", "prompt"] | None


@routes.get("/v1/audio/voices")
async def list_voices(request: web.Request) -> web.Response:
    front = request.app[FRONT]
    names = await front.quick.run(front.pool.library.names_by_preference)
    own = await front.quick.run(front.pool.library.own_names)
    accepts = _ACCEPTS.get(front.pool.model.voices) if front.pool.model else None
    return json_reply(Voices([Voice(name, name) for name in names], own, accepts))


@routes.post("/v1/audio/voices", expect_handler=continue_later)
async def add_voice(request: web.Request) -> web.Response:
    front = request.app[FRONT]
    if request.content_type != "multipart/form-data":
        raise InvalidRequest(_WANTED)
    front.check_open()
    body = await read_body(request, MAX_UPLOAD_BYTES, _TOO_LARGE, upload=True)
    query = [("replace", value.encode(errors="replace")) for value in request.query.getall("replace", ())]
    front.check_open()  # Again, as a drain does not wait for an upload that is still arriving.
    with front.working():
        added = await front.uploads.run(_add, front.pool.library, body, request.headers[hdrs.CONTENT_TYPE], query)
    return json_reply(added)


def _add(library: VoiceLibrary, body: bytes, content_type: str, query: list[tuple[str, bytes]]) -> AddedVoice:
    form = merge([*query, *((part.name, part.data) for part in parts_of(body, content_type))])
    for field in UPLOAD_FIELDS:
        if field not in form:
            raise InvalidRequest(f"{field} is missing. {_WANTED}", param=field)
    name, consent = (form[field].decode(errors="surrogateescape") for field in ("name", "consent"))
    try:
        replace = msgspec.convert(form.get("replace", b"true").decode(), bool, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        raise InvalidRequest("Bad value for replace: use true or false.", param="replace") from None
    name = canonical(name)  # As it will be listed.
    return AddedVoice(name, name, library.add(name, form["audio_sample"], consent, replace))


@routes.delete("/v1/audio/voices/{name:[^/]+}")
async def remove_voice(request: web.Request) -> web.Response:
    front, name = request.app[FRONT], request.match_info["name"]
    front.check_open()
    with front.working():
        await front.uploads.run(front.pool.library.remove, name)
    return json_reply({"id": name, "deleted": True})
