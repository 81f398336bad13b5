"""The smallest client of each protocol. Each has one text spoken, and says how that ended."""

import asyncio
import http.client
import json
import socket
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp

from tests.http.stage import ask

ELEVEN = "/v1/text-to-speech/{voice_id}"


@dataclass
class Outcome:
    status: int  # 200 for a socket that was let in.
    whole: bool = False  # The client would take what it got for the whole reply.
    close_code: int | None = None


def filled(path):
    return path.format(voice_id="hazel", name="nobody", id="none")


@dataclass
class Post:
    path: str
    body: Callable[[str], dict] = lambda text: {"text": text}

    def speak(self, server, text, headers) -> Outcome:
        connection = ask(server, urlsplit(server.url).path + filled(self.path), headers, **self.body(text))
        response = connection.getresponse()
        try:
            response.read()
        except (http.client.IncompleteRead, ConnectionError):
            return Outcome(response.status)
        finally:
            connection.close()
        return Outcome(response.status, response.status == 200)


@dataclass
class WebSocket:
    path: str
    messages: Callable[[str], list[dict]]
    verdict: Callable[[dict], bool | None]  # True for a good ending, and False for a bad one.

    def speak(self, server, text, headers) -> Outcome:
        return asyncio.run(self._speak(server.url + filled(self.path), text, headers))

    async def _speak(self, url, text, headers):
        async with aiohttp.ClientSession() as session:
            try:
                client = await session.ws_connect(url, headers=headers)
            except aiohttp.WSServerHandshakeError as refusal:
                return Outcome(refusal.status)
            async with client:
                for message in self.messages(text):
                    await client.send_json(message)
                async for message in client:
                    if isinstance(message.data, str) and (whole := self.verdict(message.json())) is not None:
                        return Outcome(200, whole)
                return Outcome(200, close_code=client.close_code)


class Wyoming:
    def speak(self, server, text, _headers) -> Outcome:
        with socket.create_connection(("127.0.0.1", server.wyoming_port), timeout=120) as client:
            client.sendall(json.dumps({"type": "synthesize", "data": {"text": text}}).encode() + b"\n")
            with client.makefile("rb") as events:
                while line := events.readline():
                    event = json.loads(line)
                    events.read((event.get("data_length") or 0) + (event.get("payload_length") or 0))
                    if event["type"] in ("audio-stop", "error"):
                        return Outcome(200, event["type"] == "audio-stop")
        return Outcome(200)


def _our_messages(text, **options):
    pieces = [{"type": "input.text", "text": text[at : at + 7]} for at in range(0, len(text), 7)]
    return [{"type": "session.config", **options}, *pieces, {"type": "input.done"}]


def _our_verdict(event):
    return {"session.done": True, "error": False}.get(event["type"])


def _eleven_verdict(event):
    return False if event.get("error") else event.get("isFinal") or None


def _realtime_verdict(event):
    if event["type"] == "response.done":
        return event["response"]["status"] == "completed"
    return False if event["type"] == "error" else None


POSTS = {
    "tts": Post("/tts"),
    "tts stream": Post("/tts", lambda text: {"text": text, "stream": True}),
    "openai": Post("/v1/audio/speech", lambda text: {"input": text}),
    "openai sse": Post("/v1/audio/speech", lambda text: {"input": text, "stream_format": "sse"}),
    **{f"eleven{end}": Post(ELEVEN + end) for end in ("", "/stream", "/with-timestamps", "/stream/with-timestamps")},
}
WEBSOCKETS = {
    "our socket": WebSocket("/v1/audio/speech/stream", _our_messages, _our_verdict),
    "realtime": WebSocket(
        "/v1/realtime",
        lambda text: [{"type": "response.create", "response": {"input": [{"content": [{"text": text}]}]}}],
        _realtime_verdict,
    ),
    "eleven socket": WebSocket(f"{ELEVEN}/stream-input", lambda text: [{"text": text}, {"text": ""}], _eleven_verdict),
    "eleven contexts": WebSocket(
        f"{ELEVEN}/multi-stream-input",
        lambda text: [{"text": text, "context_id": "a", "flush": True}, {"close_socket": True}],
        _eleven_verdict,
    ),
}
INCREMENTAL = WebSocket("/v1/audio/speech/stream", lambda text: _our_messages(text, incremental=True), _our_verdict)
OVER_HTTP = POSTS | WEBSOCKETS
SOCKETS = WEBSOCKETS | {"wyoming": Wyoming()}
ALL = POSTS | SOCKETS
