"""GET /v1/audio/speech/stream: text in as it is written, audio out as it is made.

client ─► inbox ─► session ─► backlog of replies ─► by_sentence or incremental ─► outbox ─► client
"""

from aiohttp import web

from workerpool.errors import InvalidRequest
from workerpool.http.connection import connection_of
from workerpool.http.fields import MAX_BODY_BYTES
from workerpool.http.front import CALL, FRONT
from workerpool.http.websocket.inbox import Inbox
from workerpool.http.websocket.outbox import Outbox
from workerpool.http.websocket.session import Session

routes = web.RouteTableDef()

WRITE_BYTES = 2**14


@routes.get("/v1/audio/speech/stream", allow_head=False)
async def speech_stream(request: web.Request) -> web.WebSocketResponse:
    front = request.app[FRONT]
    socket = web.WebSocketResponse(
        timeout=front.pool.settings.reader_timeout,  # The client's close comes after it has read the last audio.
        autoping=False,  # The inbox answers them, so that it can take them out of its count.
        compress=False,
        max_msg_size=MAX_BODY_BYTES,
        writer_limit=WRITE_BYTES,
    )
    if not _is_handshake(socket, request):
        raise InvalidRequest("This route is a WebSocket. Connect with a WebSocket client, or POST /v1/audio/speech.")
    front.check_open()
    inbox = Inbox(front, socket, request[CALL])
    connection_of(request).admit = inbox.admit
    await socket.prepare(request)
    with front.working():
        code = await Session(front, inbox, Outbox(front, socket), request[CALL]).run()
    await socket.close(code=code)
    return socket


def _is_handshake(socket: web.WebSocketResponse, request: web.Request) -> bool:
    try:
        return bool(socket.can_prepare(request))
    except ValueError:  # A header is not ASCII.
        return False
