"""The caller's requests that have not ended: list them, or cancel one."""

import time
from typing import Annotated, Literal

import msgspec
from aiohttp import web

from workerpool.http.errors import Forbidden, NotFound, json_reply
from workerpool.http.front import CALL, FRONT
from workerpool.keys import Account
from workerpool.pool import Request, State
from workerpool.settings import doc

routes = web.RouteTableDef()

TEXT_START_CHARS = 80


class LiveRequest(msgspec.Struct):
    id: str
    key: Annotated[str | None, doc("The name of its key. Null on a server with no keys.")]
    state: Literal["queued", "running"]
    progress: Annotated[float, doc("An estimate, from 0 to 1, of the part of its text that is spoken.")]
    audio_seconds: Annotated[float, doc("Made so far, before `speed` applies.")]
    age_seconds: float
    stream: bool
    text_bytes: int
    text_start: Annotated[str | None, doc("Its first words, only for the key that sent them.")]


class LiveRequests(msgspec.Struct):
    requests: list[LiveRequest]


class CancelledRequest(msgspec.Struct):
    id: str
    cancelled: bool


@routes.get("/v1/requests")
async def list_requests(request: web.Request) -> web.Response:
    account = request[CALL].account
    if not account.name and request.app[FRONT].http.admits_strangers:  # An id is all that it takes to cancel.
        raise Forbidden("This server is shared and has no keys, so it cannot tell whose a request is. Set --api_keys.")
    reply = json_reply(LiveRequests([_describe(takes, account) for takes in _takes_by_id(account).values()]))
    reply.headers["Cache-Control"] = "no-store"
    return reply


@routes.delete("/v1/requests/{id}")
async def cancel_request(request: web.Request) -> web.Response:
    request_id = request.match_info["id"]
    if not (takes := _takes_by_id(request[CALL].account).get(request_id)):
        raise NotFound("You have no request with this id, or it has ended. Use a reply's X-Request-Id.")
    for take in takes:
        take.cancel()
    return json_reply(CancelledRequest(request_id, any(take.state is State.CANCELLED for take in takes)))


def _takes_by_id(account: Account) -> dict[str, list[Request]]:
    takes: dict[str, list[Request]] = {}
    for take in account.visible_requests():
        takes.setdefault(take.request_id, []).append(take)
    return takes


def _describe(takes: list[Request], viewer: Account) -> LiveRequest:
    first, prepared = takes[0], takes[0].prepared
    finished = prepared.options.n - len(takes)
    words = next((turn.text for passage in prepared.passages for turn in passage.turns), "")
    is_own = bool(viewer.name) and first.owner == viewer.name  # Callers without a key cannot be told apart.
    return LiveRequest(
        id=first.request_id,
        key=first.owner or None,
        state="queued" if all(take.state is State.QUEUED for take in takes) else "running",
        progress=round((finished + sum(take.progress for take in takes)) / prepared.options.n, 3),
        audio_seconds=round(max(take.duration for take in takes), 3),
        age_seconds=round(time.monotonic() - first.times.arrived, 3),
        stream=first.is_stream,
        text_bytes=first.text_bytes,
        text_start=words[:TEXT_START_CHARS] if is_own else None,
    )
