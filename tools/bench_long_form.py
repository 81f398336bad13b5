"""Speak a long four-speaker script on the readback checkpoint. Check each byte and voice; watch the front's memory.

Run it from the repository's root: python -m tools.bench_long_form
"""

import argparse
import contextlib
import json
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import soundfile

from tests.fixtures.readback.reader import FRAME, RATE, frames_of, voice_sample
from tests.long_form import dialogue, script_of, with_context
from tests.support import TONES, Daemon

WINDOW_FRAMES = 200


def listen(url: str, script: str, stream: bool) -> Iterator[tuple[int, int]]:
    """(byte, voice in Hz) for each frame of the reply."""
    body = json.dumps({"text": script, "voice": list(TONES), "format": "pcm", "stream": stream}).encode()
    request = urllib.request.Request(f"{url}/tts", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        while pcm := reply.read(2 * FRAME * WINDOW_FRAMES):
            frames = np.frombuffer(pcm, "<i2").reshape(-1, FRAME)
            sounding = frames[frames.any(axis=1)].ravel()
            yield from ((frame.byte, frame.voice) for frame in frames_of(sounding))


def watch(front: psutil.Process, resident: list[float]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        while True:
            resident.append(front.memory_info().rss / 2**20)
            time.sleep(0.1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, default=60_000, help="of spoken text (default: 60000)")
    parser.add_argument("--context", type=int, default=4096, help="positions (default: 4096; at most 65536)")
    parser.add_argument("--pauses", type=int, default=0, help="add this many pauses of 30 s, which cost no model time")
    parser.add_argument("--ddpm_steps", type=int, default=1, help="the checkpoint needs only one (default: 1)")
    parser.add_argument("--whole", action="store_true", help="ask for a whole reply in place of a stream")
    parser.add_argument("--no_compile", action="store_true")
    args = parser.parse_args()
    turns = dialogue(args.bytes)
    expected = [(byte, TONES[voice]) for voice, text in turns for byte in f" {text}".encode()]
    with tempfile.TemporaryDirectory() as folder:
        for name, hz in TONES.items():
            soundfile.write(Path(folder, f"{name}.wav"), voice_sample(hz), RATE)
        model = with_context(args.context, Path(folder, "checkpoint"))
        flags = "--voices", folder, "--batch_per_worker", 1, "--ddpm_steps", args.ddpm_steps
        with Daemon(*flags, model=model, compiled=not args.no_compile, env={"OMP_NUM_THREADS": "1"}) as daemon:
            [state], resident, heard = daemon.health()["worker_states"], [], []
            worker, mode = psutil.Process(state["pid"]), state["mode"]
            threading.Thread(target=watch, args=(psutil.Process(daemon.process.pid), resident), daemon=True).start()
            began, worked = time.monotonic(), sum(worker.cpu_times()[:2])
            for frame in listen(daemon.url, script_of(turns) + " [pause 30s]" * args.pauses, stream=not args.whole):
                heard.append(frame)
                if len(heard) % 2000 == 0:
                    so_far = "right" if heard == expected[: len(heard)] else "WRONG"
                    took = time.monotonic() - began
                    print(f"{len(heard):,} frames, {so_far}, {took:.0f} s, {resident[-1]:.1f} MiB", file=sys.stderr)
            took, samples = time.monotonic() - began, np.array(resident)
            working = sum(worker.cpu_times()[:2]) - worked
    wrong = sum(a != b for a, b in zip(heard, expected, strict=False)) + abs(len(heard) - len(expected))
    seconds = len(heard) * FRAME / RATE + 30 * args.pauses
    peaks = " ".join(f"{part.max():.1f}" for part in np.array_split(samples, min(10, len(samples))))
    print(f"{len(turns)} turns, {len(expected):,} bytes, {len(heard):,} frames heard, {wrong} wrong")
    print(f"{seconds / 60:.0f} min of audio in {took:.0f} s ({working:.0f} s of the worker's CPU time), {mode}")
    print(f"Front's resident MiB: {samples[0]:.1f} before; peak in each tenth of the run: {peaks}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
