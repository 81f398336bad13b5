"""OpenAI Realtime's messages as Pipecat writes them, and the real Wyoming client for tests that are not async."""

import asyncio
import base64
import contextlib

from wyoming.client import AsyncTcpClient
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop, SynthesizeVoice

from tests.http.socket_client import Client, events


def realtime(server, model="gpt-realtime-2.1-mini"):
    return Client(server, f"/v1/realtime?model={model}")


def update(**output):
    output = {"format": {"type": "audio/pcm", "rate": 24000}, "speed": 1.0} | output
    session = {
        "type": "realtime",
        "instructions": "Read.",
        "audio": {"input": {"turn_detection": None}, "output": output},
    }
    return {"type": "session.update", "session": session}


def create(text, voice=None, context="c", **more):
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    response = {"conversation": "none", "instructions": "Read.", "audio": {"output": {"voice": voice}}, "input": [item]}
    return {"type": "response.create", "response": response | {"metadata": {"context_id": context}} | more}


def cancel(created):
    return {"type": "response.cancel", "response_id": created["response"]["id"]}


def responses(client, count):
    """Each context's response as it ended, with its audio under `pcm`."""
    items = [item for _ in range(count) for item in client.until("response.done")]
    deltas, ended = events(items, "response.output_audio.delta"), {}
    for response in (done["response"] for done in events(items, "response.done")):
        pcm = b"".join(base64.b64decode(each["delta"]) for each in deltas if each["response_id"] == response["id"])
        ended[response["metadata"]["context_id"]] = response | {"pcm": pcm}
    return ended


class WyomingClient:
    def __init__(self, port):
        self._runner, self._client = asyncio.Runner(), AsyncTcpClient("127.0.0.1", port)

    def __enter__(self):
        self._runner.run(self._client.connect())
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ConnectionError):
            self._runner.run(self._client.disconnect())
        self._runner.close()

    def send(self, *messages):
        for message in messages:
            self._runner.run(self._client.write_event(message.event() if hasattr(message, "event") else message))

    def __iter__(self):
        """Until the server closes."""
        while event := self._runner.run(asyncio.wait_for(self._client.read_event(), 120)):
            yield event

    def until(self, kind):
        seen = []
        for event in self:
            seen.append(event)
            if event.type == kind:
                return seen
        raise AssertionError(f"no {kind} in {seen}")


def streamed(*pieces, voice=None):
    """As Home Assistant sends it, with the whole text again before the stop."""
    voice = voice and SynthesizeVoice(voice)
    return [SynthesizeStart(voice), *map(SynthesizeChunk, pieces), Synthesize("".join(pieces), voice), SynthesizeStop()]


def payload(wyoming_events):
    return b"".join(event.payload or b"" for event in wyoming_events)


def types(wyoming_events):
    return list(dict.fromkeys(event.type for event in wyoming_events))
