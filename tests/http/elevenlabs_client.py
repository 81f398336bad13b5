"""A client of ElevenLabs' sockets."""

import base64
import contextlib
import json

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

CLOSE_SOCKET = {"close_socket": True}


@contextlib.contextmanager
def talking(server, route="multi-stream-input", voice="ivy", query="output_format=pcm_24000"):
    with connect(f"ws://127.0.0.1:{server.port}/v1/text-to-speech/{voice}/{route}?{query}", proxy=None) as socket:
        yield Talk(socket)


class Talk:
    def __init__(self, socket):
        self.socket = socket

    def send(self, *messages, **shared):
        with contextlib.suppress(ConnectionClosed):  # What the server said first can still be read.
            for message in messages:
                self.socket.send(json.dumps(message | shared) if isinstance(message, dict) else message)

    def __iter__(self):
        with contextlib.suppress(ConnectionClosed):
            while True:
                yield json.loads(self.socket.recv(60))

    def until(self, field):
        seen = []
        for message in self:
            seen.append(message)
            if message.get(field):
                return seen
        raise AssertionError(f"no {field} in {seen}")


def audio(messages, context=None):
    return b"".join(base64.b64decode(one.get("audio") or "") for one in messages if one.get("contextId") == context)


def finals(messages):
    return [one.get("contextId") for one in messages if one.get("isFinal")]
