"""A WebSocket client, and its messages."""

import asyncio
import contextlib
import itertools
import json

import aiohttp

COMMIT, DONE, CANCEL = {"type": "input.commit"}, {"type": "input.done"}, {"type": "input.cancel"}
CLOSE = {"type": "session.close"}


def config(**options):
    return {"type": "session.config", **options}


def text(piece):
    return {"type": "input.text", "text": piece}


class Client:
    """A WebSocket client for tests that are not themselves async."""

    def __init__(self, server, path="/v1/audio/speech/stream"):
        self._run = (runner := asyncio.Runner()).run
        self._exits = contextlib.AsyncExitStack()
        self._runner, self._url = runner, server.url + path

    def __enter__(self):
        async def connect():
            session = await self._exits.enter_async_context(aiohttp.ClientSession())
            return await self._exits.enter_async_context(session.ws_connect(self._url))

        self.socket = self._run(connect())
        return self

    def __exit__(self, *_):
        self._run(self._exits.aclose())
        self._runner.close()

    def send(self, *messages):
        async def send():
            for message in messages:
                await self.socket.send_str(message if isinstance(message, str) else json.dumps(message))

        self._run(send())

    def __iter__(self):
        """Events as dicts, audio as bytes, until the server closes."""
        while (message := self._run(self.socket.receive(120))).type.name in ("TEXT", "BINARY"):
            yield message.json() if message.type.name == "TEXT" else message.data

    def until(self, kind):
        seen = []
        for item in self:
            seen.append(item)
            if kinds([item]) == [kind]:
                return seen
        raise AssertionError(f"no {kind} in {seen}")


def kinds(items):
    return [
        kind for kind, _ in itertools.groupby(item["type"] if isinstance(item, dict) else "audio" for item in items)
    ]


def audio(items):
    return b"".join(item for item in items if isinstance(item, bytes))


def events(items, kind):
    return [item for item in items if isinstance(item, dict) and item["type"] == kind]


def converse(server, *messages):
    with Client(server) as client:
        client.send(*messages)
        return list(client)
