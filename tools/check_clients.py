"""Run real voice clients against a server on each readback checkpoint, whose audio spells its text.

They bring many packages, so they live in an environment of their own. From the repository's root:

    python -m venv /tmp/clients
    /tmp/clients/bin/pip install elevenlabs livekit-plugins-elevenlabs livekit-plugins-openai 'pipecat-ai>=1.18' wyoming
    python -m tools.check_clients /tmp/clients/bin/python

The server needs the `wyoming` extra.
"""

import argparse
import asyncio
import base64
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tools.checkpoints import FIXTURES, READBACK, REALTIME_READBACK, REALTIME_VOICES
from tools.daemon import Daemon
from tools.readback import text_of

KEY = "a-key-for-this-check"
TEXT = "It costs 3.50, Dr. Lee said. Every word is here"
LONG = "This reply goes on and on. " * 40  # It is interrupted at its first audio.
STOCK_VOICE = "JBFqnCBsd6RMkjVDRZzb"
PACKAGES = ("elevenlabs", "livekit-plugins-elevenlabs", "livekit-plugins-openai", "pipecat-ai", "openai", "wyoming")
QUIET = {"OTEL_SDK_DISABLED": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "LOGURU_LEVEL": "ERROR"}
PATIENT = {"stop_frame_timeout_s": 30}  # Pipecat gives up after 3 s without audio, which a busy CPU can exceed.
CHECK_SECONDS = 120


@dataclass(frozen=True)
class Server:
    port: int
    wyoming_port: int

    def url(self, path: str = "", scheme: str = "http") -> str:
        return f"{scheme}://127.0.0.1:{self.port}{path}"


def heard(pcm: bytes, rate: int = 24000) -> str:
    return text_of(np.frombuffer(pcm, "<i2"), rate)


def words_of(text: str) -> list[str]:
    """As a language model writes them."""
    return [f"{word} " for word in text.split()]


def expect_timed(words: list[str], starts: list[float], seconds: float) -> None:
    """The last word of TEXT is in its second sentence, so a wrong origin of time moves it far from the end."""
    assert " ".join(word.strip() for word in words) == TEXT, f"the timed words are {words}"
    assert starts == sorted(starts) and 0.8 * seconds < starts[-1] < seconds, f"{starts} in {seconds:.1f} s"


# Each check returns the text that its client heard.


def elevenlabs_speech(server: Server):
    from elevenlabs import ElevenLabs

    return ElevenLabs(base_url=server.url(), api_key=KEY).text_to_speech


async def elevenlabs_plain(server: Server, method: str) -> str:
    return heard(
        b"".join(getattr(elevenlabs_speech(server), method)(STOCK_VOICE, text=TEXT, output_format="pcm_24000"))
    )


async def elevenlabs_timed(server: Server, *, streamed: bool) -> str:
    speech, arguments = elevenlabs_speech(server), {"voice_id": "ivy", "text": TEXT, "output_format": "pcm_16000"}
    pieces = (
        list(speech.stream_with_timestamps(**arguments)) if streamed else [speech.convert_with_timestamps(**arguments)]
    )
    timed = "".join("".join(piece.alignment.characters) for piece in pieces if piece.alignment)
    assert timed == TEXT, f"the timed text is {timed!r}"
    return heard(b"".join(base64.b64decode(piece.audio_base_64) for piece in pieces), 16000)


async def elevenlabs_socket(server: Server) -> str:
    speech = elevenlabs_speech(server)
    speech._ws_base_url = server.url(scheme="ws")  # The SDK always uses wss, and this server has no TLS.
    speak = partial(speech.convert_realtime, "ivy", output_format="pcm_24000")
    with contextlib.closing(speak(text=iter([LONG]))) as interrupted:
        next(interrupted)
    return heard(b"".join(speak(text=iter(words_of(TEXT)))))


async def livekit_openai(server: Server, **options: str) -> str:
    from livekit.plugins import openai

    async with openai.TTS(base_url=server.url("/v1"), api_key=KEY, **options) as tts, tts.synthesize(TEXT) as stream:
        return heard(b"".join([audio.frame.data.tobytes() async for audio in stream]))


@contextlib.asynccontextmanager
async def livekit_elevenlabs(server: Server, **options: object):
    import aiohttp
    from livekit.plugins import elevenlabs

    async with (
        aiohttp.ClientSession() as http,
        elevenlabs.TTS(base_url=server.url("/v1"), api_key=KEY, http_session=http, **options) as tts,
    ):
        yield tts


async def livekit_http(server: Server) -> str:
    async with livekit_elevenlabs(server) as tts, tts.synthesize(TEXT) as stream:
        assert "ivy" in [voice.id for voice in await tts.list_voices()]
        return heard(b"".join([audio.frame.data.tobytes() async for audio in stream]), tts.sample_rate)


async def livekit_socket(server: Server, **options: object) -> str:
    from livekit.agents import APIConnectOptions
    from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT

    once = APIConnectOptions(max_retry=0)  # A second try would hide a failure.
    async with livekit_elevenlabs(server, **options) as tts:
        async with tts.stream(conn_options=once) as interrupted:
            interrupted.push_text(LONG)
            await anext(interrupted)
        async with tts.stream(conn_options=once) as stream:
            for word in words_of(TEXT):
                stream.push_text(word)
            stream.end_input()
            frames = [audio.frame async for audio in stream]
    words = [word for frame in frames for word in frame.userdata.get(USERDATA_TIMED_TRANSCRIPT, [])]
    expect_timed(words, [word.start_time for word in words], sum(frame.duration for frame in frames))
    return heard(b"".join(frame.data.tobytes() for frame in frames), tts.sample_rate)


async def through_pipecat(tts, *, interrupts: bool = False, timed: bool = False) -> str:
    """In a pipeline, fed word by word. It `interrupts` one reply while it is written, and one after its last word."""
    from pipecat.frames import frames
    from pipecat.observers.base_observer import BaseObserver
    from pipecat.tests.utils import SleepFrame, run_test

    spoken, errors = [], []

    class Ear(BaseObserver):
        async def on_push_frame(self, data):
            if data.source is tts:
                (errors if isinstance(data.frame, frames.ErrorFrame) else spoken).append(data.frame)

    def of_kind(kind):
        return [frame for frame in spoken if isinstance(frame, kind)]

    def wait_for(kind):
        while not (of_kind(kind) or errors):
            yield SleepFrame(0.01)

    def reply(text):
        return [frames.LLMFullResponseStartFrame(), *map(frames.LLMTextFrame, words_of(text))]

    def conversation():
        for ending in ([], [frames.LLMFullResponseEndFrame()]) if interrupts else ():
            yield from [*reply(LONG), *ending]
            yield from wait_for(frames.TTSAudioRawFrame)
            yield frames.InterruptionFrame()
            yield from wait_for(frames.InterruptionFrame)
            assert len(heard(audio())) < len(LONG) / 2, "the reply was over before its interruption"
            spoken.clear()
        yield from [*reply(TEXT), frames.LLMFullResponseEndFrame()]
        yield from wait_for(frames.LLMFullResponseEndFrame)

    def audio():
        return b"".join(frame.audio for frame in of_kind(frames.TTSAudioRawFrame))

    await run_test(tts, frames_to_send=conversation(), observers=[Ear()], start_timeout=60)
    assert not errors, errors[0].error
    if timed:
        words = of_kind(frames.TTSTextFrame)
        starts = [(word.pts - words[0].pts) / 1e9 for word in words]
        expect_timed([word.text for word in words], starts, len(audio()) / 48000)
    return heard(audio())


async def pipecat_openai(server: Server) -> str:
    from pipecat.services.openai.tts import OpenAITTSService as Service

    settings = Service.Settings(voice="nova")
    return await through_pipecat(Service(base_url=server.url("/v1"), api_key=KEY, settings=settings, **PATIENT))


async def pipecat_realtime(server: Server) -> str:
    from pipecat.services.openai.tts import OpenAIRealtimeTTSService as Service

    tts = Service(base_url=server.url("/v1/realtime", "ws"), api_key=KEY, **PATIENT)
    return await through_pipecat(tts, interrupts=True)


async def pipecat_socket(server: Server) -> str:
    from pipecat.services.elevenlabs.tts import ElevenLabsTTSService as Service

    tts = Service(url=server.url(scheme="ws"), api_key=KEY, settings=Service.Settings(voice="ivy"), **PATIENT)
    return await through_pipecat(tts, interrupts=True, timed=True)


async def pipecat_http(server: Server) -> str:
    import aiohttp
    from pipecat.services.elevenlabs.tts import ElevenLabsHttpTTSService as Service

    async with aiohttp.ClientSession() as http:
        settings = Service.Settings(voice="ivy")
        tts = Service(base_url=server.url(), api_key=KEY, aiohttp_session=http, settings=settings, **PATIENT)
        return await through_pipecat(tts, timed=True)


async def wyoming(server: Server, *, streamed: bool) -> str:
    """As Home Assistant talks. Its only interruption is to hang up."""
    from wyoming import tts
    from wyoming.audio import AudioChunk
    from wyoming.client import AsyncTcpClient
    from wyoming.info import Describe, Info

    async def chunks(text):
        voice = tts.SynthesizeVoice(name="ivy")
        events = [tts.Synthesize(text, voice)]
        if streamed:
            events = [
                tts.SynthesizeStart(voice),
                *map(tts.SynthesizeChunk, words_of(text)),
                *events,
                tts.SynthesizeStop(),
            ]
        async with AsyncTcpClient("127.0.0.1", server.wyoming_port) as client:
            await client.write_event(Describe().event())
            assert "ivy" in [each.name for each in Info.from_event(await client.read_event()).tts[0].voices]
            for event in events:
                await client.write_event(event.event())
            while (event := await client.read_event()).type != ("synthesize-stopped" if streamed else "audio-stop"):
                assert event.type != "error", event.data
                if AudioChunk.is_type(event.type):
                    yield AudioChunk.from_event(event)

    async with contextlib.aclosing(chunks(LONG)) as interrupted:
        await anext(interrupted)
    audio = [chunk async for chunk in chunks(TEXT)]
    return heard(b"".join(chunk.audio for chunk in audio), audio[0].rate)


CHECKS = {
    "elevenlabs, whole": partial(elevenlabs_plain, method="convert"),
    "elevenlabs, streamed": partial(elevenlabs_plain, method="stream"),
    "elevenlabs, whole and timed": partial(elevenlabs_timed, streamed=False),
    "elevenlabs, streamed and timed": partial(elevenlabs_timed, streamed=True),
    "elevenlabs, socket, after an interruption": elevenlabs_socket,
    "LiveKit ElevenLabs, HTTP (mp3)": livekit_http,
    "LiveKit ElevenLabs, socket (mp3), timed, after an interruption": livekit_socket,
    "LiveKit ElevenLabs, socket (pcm), timed, after an interruption": partial(livekit_socket, encoding="pcm_24000"),
    "LiveKit OpenAI, defaults (mp3 in server-sent events)": livekit_openai,
    "LiveKit OpenAI, tts-1 (plain mp3)": partial(livekit_openai, model="tts-1"),
    **{
        f"LiveKit OpenAI, {format}": partial(livekit_openai, response_format=format, voice="ivy")
        # Not opus: LiveKit's decoder drops the first packet, and the reader hears the damage.
        for format in ("pcm", "wav", "aac", "flac")
    },
    "Pipecat ElevenLabs, HTTP, timed": pipecat_http,
    "Pipecat ElevenLabs, socket, timed, after two interruptions": pipecat_socket,
    "Pipecat OpenAI Realtime, after two interruptions": pipecat_realtime,
    "Pipecat OpenAI, HTTP": pipecat_openai,
    "wyoming, whole, after an interruption": partial(wyoming, streamed=False),
    "wyoming, streamed, after an interruption": partial(wyoming, streamed=True),
}


async def check(server: Server, only: str) -> int:
    print(*(f"{name} {version(name)}" for name in PACKAGES), sep=", ")
    failures = 0
    for name in (name for name in CHECKS if only in name):
        try:
            text = await asyncio.wait_for(CHECKS[name](server), CHECK_SECONDS)
            result = "exact" if text == TEXT else f"WRONG, heard {text!r}"
        except Exception as error:
            result = f"FAILED, {error!r}"
        print(f"  {name}: {result}")
        failures += result != "exact"
    return 1 if failures else 0


def serve_and_check(python: str, only: str, model: Path, voices: str) -> int:
    print(model.relative_to(FIXTURES), flush=True)
    with socket.socket() as reserved:  # Bound but not listening, so that only the server can take the port.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        wyoming_port = reserved.getsockname()[1]
        flags = "--api_key", KEY, "--wyoming_port", wyoming_port, "--voices", voices, "--voice", "ivy"
        with Daemon(*flags, model=model, env={"OMP_NUM_THREADS": "1"}) as daemon:
            command = [python, "-u", "-m", "tools.check_clients", python, "--only", only]
            # None of the user's own keys, proxies or collectors reach the clients.
            environment = QUIET | {"PATH": os.environ["PATH"]}
            return subprocess.run(
                [*command, "--ports", str(daemon.port), str(wyoming_port)], env=environment
            ).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the interpreter that has the clients")
    parser.add_argument("--only", default="", help="run only the checks that have this in their names")
    parser.add_argument("--ports", type=int, nargs=2, help=argparse.SUPPRESS)  # Given to that interpreter.
    args = parser.parse_args()
    if not any(args.only in name for name in CHECKS):
        parser.error(f"no check has {args.only!r} in its name")
    if args.ports:
        return asyncio.run(check(Server(*args.ports), args.only))
    with tempfile.TemporaryDirectory() as voices:
        run = partial(serve_and_check, args.python, args.only, voices=voices)
        long_form = run(READBACK)
        for name in "ivy", "ash", "marin", "nova":  # This checkpoint has no voices built in.
            shutil.copy(REALTIME_VOICES / "hz200.pt", Path(voices, f"{name}.pt"))
        return run(REALTIME_READBACK) or long_form


if __name__ == "__main__":
    sys.exit(main())
