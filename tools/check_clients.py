"""Run LiveKit's and Pipecat's own OpenAI speech clients against a server on the readback checkpoint.

They bring many packages, so they live in an environment of their own. From the repository's root:

    python -m venv /tmp/clients && /tmp/clients/bin/pip install livekit-plugins-openai 'pipecat-ai[openai]'
    python -m tools.check_clients /tmp/clients/bin/python
"""

import argparse
import asyncio
import functools
import os
import subprocess
import sys
from importlib.metadata import version

import numpy as np

from tests.fixtures.readback.reader import text_of

KEY = "a-key-for-this-check"
TEXT = "It costs 3.50, Dr. Lee said. Every word is here"
QUIET = {"OTEL_SDK_DISABLED": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "LOGURU_LEVEL": "ERROR"}


async def livekit(url: str, **options: str) -> bytes:
    from livekit.plugins import openai

    async with openai.TTS(base_url=url, api_key=KEY, **options) as tts, tts.synthesize(TEXT) as stream:
        return b"".join([audio.frame.data.tobytes() async for audio in stream])


async def pipecat(url: str) -> bytes:
    """In a pipeline, fed word by word as by a language model."""
    from pipecat.frames import frames
    from pipecat.services.openai.tts import OpenAITTSService
    from pipecat.tests.utils import run_test

    settings = OpenAITTSService.Settings(voice="nova")
    tts = OpenAITTSService(base_url=url, api_key=KEY, settings=settings, stop_frame_timeout_s=30)
    words = [frames.LLMTextFrame(f"{word} ") for word in TEXT.split()]
    reply = [frames.LLMFullResponseStartFrame(), *words, frames.LLMFullResponseEndFrame()]
    sent, _ = await run_test(tts, frames_to_send=reply, start_timeout=60)
    return b"".join(frame.audio for frame in sent if isinstance(frame, frames.TTSAudioRawFrame))


CHECKS = {
    "LiveKit, defaults (mp3 in server-sent events)": livekit,
    "LiveKit, tts-1 (plain mp3)": functools.partial(livekit, model="tts-1"),
    **{
        f"LiveKit, {format}": functools.partial(livekit, response_format=format, voice="ivy")
        # Not opus: LiveKit's decoder drops the first packet, and the reader hears the damage.
        for format in ("pcm", "wav", "aac", "flac")
    },
    "Pipecat (pcm)": pipecat,
}


async def check(url: str) -> int:
    print(*(f"{name} {version(name)}" for name in ("livekit-plugins-openai", "pipecat-ai", "openai")), sep=", ")
    failures = 0
    for name, speak in CHECKS.items():
        heard = text_of(np.frombuffer(await speak(url), "<i2"))
        print(f"{name}: {'exact' if heard == TEXT else f'WRONG, heard {heard!r}'}")
        failures += heard != TEXT
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the interpreter that has the clients")
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)  # Given when that interpreter runs this file.
    args = parser.parse_args()
    if args.port:
        return asyncio.run(check(f"http://127.0.0.1:{args.port}/v1"))

    from tests.support import Daemon

    with Daemon("--api_key", KEY, env={"OMP_NUM_THREADS": "1"}) as daemon:
        # None of the user's own keys, proxies or collectors reach the clients.
        environment = QUIET | {"PATH": os.environ["PATH"]}
        command = [args.python, "-u", "-m", "tools.check_clients", args.python, "--port", str(daemon.port)]
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
