"""workerpool, through HTTP, beside `vibevoice` and transformers, on the same full-size random weights.

    python -m tools.bench [--device cuda] [--requests 1 8 32] [--rounds 2] [--plot docs/throughput.png]
    python -m tools.bench --model realtime --upstream CHECKOUT --voice en-Carter_man.pt

The contenders take turns, one in memory at a time, so run it on an otherwise idle machine.
It needs `pip install --group bench`. The Realtime voices are in the checkout, in demo/voices/streaming_model.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

import aiohttp
import psutil
import soundfile

from tools import upstream
from tools.daemon import Daemon
from workerpool.audio import BUNDLED_FOLDER
from workerpool.loadtest.client import Client
from workerpool.loadtest.texts import STANDARD_SECONDS, standard_texts
from workerpool.settings import cache_folder
from workerpool.units import FRAME_SAMPLES, FRAME_SECONDS, SAMPLE_BYTES

FRAMES = 40
VOICE = "standard"
OURS = {
    "workerpool": [],
    "workerpool:int8": ["--quantize", "int8"],
    "workerpool:w8a8": ["--quantize", "w8a8"],
    "workerpool:w8a8:files": ["--quantize", "w8a8"],  # Whole files, so that no listener is held at their cost.
    "workerpool:4x8": ["--workers", "4", "--batch_per_worker", "8"],
}


@dataclass
class Model:
    steps: int  # These two make the standard request.
    cfg_scale: float
    requests: list[int]  # These two are the defaults of their flags.
    contenders: list[str]


MODELS = {
    "1.5b": Model(
        10, 1.3, [1, 8, 32], ["vibevoice:bfloat16", "workerpool", "transformers:bfloat16", "workerpool:w8a8"]
    ),
    "realtime": Model(5, 1.5, [1, 8], ["vibevoice:float32", "workerpool", "workerpool:w8a8"]),
}


@dataclass
class Figures:
    throughput: float  # Seconds of audio a second.
    first: float  # Seconds to the first frame, for the median request.
    frame: float  # Seconds, with every request running.


def random_model(name: str, *flags: str) -> Path:
    folder = cache_folder() / "benchmark" / name
    if not (folder / "config.json").exists():
        subprocess.run([sys.executable, "-m", "tools.random_model", folder, *flags], check=True)
    return folder


@contextlib.contextmanager
def peak_memory(pid: int) -> Iterator[list[float]]:
    """The most GiB (PSS) that a process and its children hold. Each reading walks their pages, so they are rare."""
    peak, done = [0.0], threading.Event()

    def read() -> None:
        with contextlib.suppress(psutil.Error):
            family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            peak[0] = max(peak[0], sum(process.memory_full_info().pss for process in family) / 2**30)

    def watch() -> None:
        while not done.wait(5):
            read()

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()
    read()


def take_peak_gib(pid: int) -> float:
    """The most that one process has had resident since the last call, by the kernel's own record."""
    kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets that record.
    return int(kib) / 2**20


async def send(url: str, texts: list[str], seconds: float = STANDARD_SECONDS) -> Figures:
    async with Client(url) as client:
        records = await client.send(texts, voice=VOICE, max_seconds=seconds)
    assert not any(record.error for record in records), records
    assert all(record.audio_seconds > seconds - FRAME_SECONDS for record in records), "a request ended early"
    start, end = max(record.chunks[0][0] for record in records), min(record.chunks[-1][0] for record in records)
    paces = []
    for record in records:
        chunks = [chunk for chunk in record.chunks if start <= chunk[0] <= end]
        if frames := sum(length for _, length in chunks[1:]) / FRAME_SECONDS:  # A chunk may hold several.
            paces.append((chunks[-1][0] - chunks[0][0]) / frames)
    frame = median(paces) if paces else float("nan")
    throughput = sum(record.audio_seconds for record in records) / max(record.ended for record in records)
    return Figures(throughput, median(record.ttfb for record in records), frame)


async def fetch_files(url: str, texts: list[str]) -> Figures:
    async def fetch(text: str) -> None:
        body = {"text": text, "voice": VOICE, "max_seconds": STANDARD_SECONDS, "format": "pcm"}
        async with session.post(f"{url}/tts", json=body, raise_for_status=True) as response:
            assert len(await response.read()) == FRAMES * FRAME_SAMPLES * SAMPLE_BYTES

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        began = time.perf_counter()
        await asyncio.gather(*map(fetch, texts))
        return Figures(len(texts) * FRAMES * FRAME_SECONDS / (time.perf_counter() - began), float("nan"), float("nan"))


def ours(name: str, model: Path, device: str, voices: Path, batches: list[list[str]], kind: Model) -> list[Figures]:
    began = time.monotonic()
    flags = "--device", device, "--voices", voices, "--ddpm_steps", kind.steps, "--cfg_scale", kind.cfg_scale
    starting = Daemon(*flags, *OURS[name], model=model, compiled=True)
    with peak_memory(starting.process.pid) as loading:
        daemon = starting.__enter__()
    with contextlib.ExitStack() as stack:
        stack.push(daemon)
        ready, workers = time.monotonic() - began, daemon.health()["worker_states"]
        worker_loading = max(take_peak_gib(worker["pid"]) for worker in workers)
        with peak_memory(daemon.process.pid) as serving:
            asyncio.run(send(daemon.url, ["So that each worker knows the voice."] * len(workers), seconds=0.5))
            measure = fetch_files if name.endswith(":files") else send
            figures = [asyncio.run(measure(daemon.url, texts)) for texts in batches]
        worker_serving = max(take_peak_gib(worker["pid"]) for worker in workers)
    memory = f"{loading[0]:.1f} GiB while loading and {serving[0]:.1f} GiB while serving"
    print(f"{name}: {workers[0]['mode']}, ready in {ready:.0f} s, {memory}")
    memory = f"{worker_loading:.2f} GiB while loading and {worker_serving:.2f} GiB while serving"
    print(f"{name}: a worker's own peak is {memory}", flush=True)
    return figures


def peer(
    name: str, model: Path, device: str, voices: Path, batches: list[list[str]], frames: int, packages: Path | None
) -> list[Figures]:
    """A peer takes its N requests as one batch. Frames past `frames` are counted at the median of the others."""
    package, dtype = name.split(":")
    task = {"peer": package, "dtype": dtype, "device": device, "model": str(model), "frames": frames}
    task |= {"voice": str(voices / f"{VOICE}.wav"), "batches": batches}
    python, env, output = sys.executable, dict(os.environ), voices / "peer.json"
    if package == "vibevoice" and packages:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), env.get("PYTHONPATH")]))
    elif package == "vibevoice":
        python = upstream.python()
    subprocess.run([python, "-m", "tools.peers.timing", output], input=json.dumps(task), text=True, check=True, env=env)
    return [
        Figures(len(texts) * FRAMES * FRAME_SECONDS / (timed["first"] + (FRAMES - 1) * timed["frame"]), **timed)
        for texts, timed in zip(batches, json.loads(output.read_text()), strict=True)
    ]


def realtime_peer(
    name: str, model: Path, device: str, voices: Path, batches: list[list[str]], kind: Model, checkout: Path
) -> list[Figures]:
    """Upstream makes every frame of N requests, one after another. A request's wait counts in its first audio."""
    task = {"dtype": name.split(":")[1], "device": device, "model": str(model), "voice": str(voices / f"{VOICE}.pt")}
    task |= {"batches": batches, "frames": FRAMES, "steps": kind.steps, "cfg_scale": kind.cfg_scale}
    upstream.run("realtime", task, voices / "peer.json", checkout)
    measured = json.loads((voices / "peer.json").read_text())
    print(f"{name}: its own peak is {measured['peak_gib']:.2f} GiB, loading included")
    return [
        Figures(len(texts) * FRAMES * FRAME_SECONDS / timed["wall"], timed["first"], timed["frame"])
        for texts, timed in zip(batches, measured["batches"], strict=True)
    ]


def report(results: dict[int, dict[str, Figures]]) -> None:
    print(f"\n{'N':>3} {'':24}{'audio s/s':>10}{'first s':>9}{'frame ms':>9}   times the best peer's, in each")
    for count, contenders in results.items():
        peers = [figures for name, figures in contenders.items() if name not in OURS]
        for name, each in contenders.items():
            line = f"{count:3} {name:24}{each.throughput:10.3f}{each.first:9.3f}{1000 * each.frame:9.1f}"
            if peers and name in OURS:
                line += f"{each.throughput / max(p.throughput for p in peers):8.1f}"
                line += (
                    f"{min(p.first for p in peers) / each.first:6.1f}{min(p.frame for p in peers) / each.frame:6.1f}"
                )
            print(line, flush=True)


def plot(results: dict[int, dict[str, Figures]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 2.8), layout="constrained")
    names = list(dict.fromkeys(name for contenders in results.values() for name in contenders))
    panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (count, contenders) in zip(panels, results.items(), strict=True):
        colours = ["#2563eb" if name in OURS else "#9ca3af" for name in contenders]
        bars = axes.barh(list(map(names.index, contenders)), [f.throughput for f in contenders.values()], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=f"{count} at once", yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6))
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("seconds of audio a second", fontsize="medium")
    figure.savefig(path, dpi=110)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="1.5b")
    parser.add_argument("--weights", type=Path, help="a checkpoint's folder, in place of the random weights")
    parser.add_argument("--upstream", type=upstream.checkout, help=upstream.CHECKOUT_HELP)
    parser.add_argument("--upstream_packages", type=Path, help="a folder that holds `vibevoice`, so none is installed")
    parser.add_argument("--voice", type=Path, help="a voice file, NAME.pt, for the Realtime model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--requests", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=1, help="the median of this many is reported")
    parser.add_argument(
        "--peer_frames", type=int, default=6, help="frames that a peer of the 1.5B really makes, up to 40"
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        help=f"{', '.join(OURS)}, or a peer and its type; add @1,8 to run one at those N only",
    )
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--no_profile", action="store_true", help="skip the parts of a frame and the machine's limits")
    args = parser.parse_args()
    args.requests = args.requests or MODELS[args.model].requests
    args.contenders = args.contenders or MODELS[args.model].contenders
    peers = [contender for contender in args.contenders if contender.partition("@")[0] not in OURS]
    if args.model != "realtime":
        if args.upstream or args.voice:
            parser.error("--upstream and --voice are for --model realtime")
    elif not (args.voice and args.voice.is_file()):
        parser.error("--model realtime needs a voice file: give --voice NAME.pt")
    elif not all(peer.startswith("vibevoice:") for peer in peers):
        parser.error("the Realtime model's peers are vibevoice:float32 and vibevoice:bfloat16")
    elif peers and not args.upstream:
        parser.error(f"give --upstream, {upstream.CHECKOUT_HELP}")
    return args


def main() -> None:
    args = arguments()
    kind, realtime, texts = MODELS[args.model], args.model == "realtime", standard_texts()
    if args.weights:
        model = args.weights.resolve()
    else:
        model = random_model("realtime", "--realtime") if realtime else random_model("full")
    batches = {count: list(itertools.islice(texts, count)) for count in args.requests}
    rounds: dict[int, dict[str, list[Figures]]] = {count: defaultdict(list) for count in args.requests}
    with tempfile.TemporaryDirectory() as scratch:
        if realtime:
            shutil.copyfile(args.voice, Path(scratch, f"{VOICE}.pt"))
        else:
            samples, rate = soundfile.read(BUNDLED_FOLDER / "hazel.wav", dtype="int16")
            soundfile.write(Path(scratch, f"{VOICE}.wav"), samples[: 10 * rate], rate)
        for contender in args.contenders * args.rounds:
            name, _, only = contender.partition("@")
            counts = list(map(int, only.split(","))) if only else args.requests
            task = name, model, args.device, Path(scratch), [batches[count] for count in counts]
            if name in OURS:
                measured = ours(*task, kind)
            elif realtime:
                measured = realtime_peer(*task, kind, args.upstream)
            else:
                measured = peer(*task, args.peer_frames, args.upstream_packages)
            for count, figures in zip(counts, measured, strict=True):
                print(f"{name} at {count}: {figures}", flush=True)
                rounds[count][name].append(figures)
    results = {
        count: {name: Figures(*map(median, zip(*map(astuple, each), strict=True))) for name, each in named.items()}
        for count, named in rounds.items()
    }
    report(results)
    if args.plot:
        plot(results, args.plot)
    if not args.no_profile:
        subprocess.run(
            [sys.executable, "-m", "tools.profile_frame", "--model", model, "--device", args.device], check=True
        )


if __name__ == "__main__":
    main()
