"""A book's throughput beside the load test's at a full batch, on one server.

    python -m tools.bench_book [--batch 8] [--rounds 3] [--model random] [other flags of the server]

Both speak sentences of one length to one limit. Random weights always run to that limit, so the book takes every piece
three times, and all of that audio counts. Its time is the whole command's, with start-up and mastering.
"""

import argparse
import itertools
import json
import socket
import string
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import soundfile

from workerpool.book.judging import longest_seconds

COMMAND = [sys.executable, "-m", "workerpool"]
TARGET = 0.9


def wait_until_ready(server: subprocess.Popen, url: str) -> None:
    while server.poll() is None:
        try:
            urllib.request.urlopen(f"{url}/ready").close()
            return
        except OSError:
            time.sleep(0.5)
    raise SystemExit("The server did not start.")


def load_test(url: str, text: str, batch: int, folder: Path) -> float:
    flags = ["--concurrent", str(batch), "--text", text, "--max_seconds", str(longest_seconds(text))]
    subprocess.run([*COMMAND, "--test", "--url", url, *flags, "--json", folder / "load.json"], check=True)
    return json.loads((folder / "load.json").read_text())["rungs"][-1]["throughput"]


def book(url: str, texts: list[str], folder: Path) -> float:
    (folder / "book.txt").write_text("\n\n".join(texts))
    began = time.monotonic()
    command = [*COMMAND, "book", folder / "book.txt", "-o", folder / "book.m4b", "--url", url]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)  # It may list every piece as doubtful.
    seconds = time.monotonic() - began
    if done.returncode:
        raise SystemExit(done.stderr)
    return sum(soundfile.info(take).duration for take in folder.glob("book.m4b.work/pieces/*.flac")) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3, help="the book has this many batches of pieces")
    parser.add_argument("--model", default="random")
    args, flags = parser.parse_known_args()
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=3))
    texts = [f"Now say {word} to me." for word in itertools.islice(words, args.batch * args.rounds)]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, flags = f"http://127.0.0.1:{port}", [*flags, "--model", args.model, "--batch_per_worker", str(args.batch)]
    with subprocess.Popen([*COMMAND, "--port", str(port), "--workers", "1", *flags]) as server:
        try:
            wait_until_ready(server, url)
            with tempfile.TemporaryDirectory() as folder:
                full, ours = load_test(url, texts[0], args.batch, Path(folder)), book(url, texts, Path(folder))
        finally:
            server.terminate()
    print(f"Audio s/s at a batch of {args.batch}: load test {full:.2f}, book {ours:.2f} ({ours / full:.0%})")
    sys.exit(ours < TARGET * full)


if __name__ == "__main__":
    main()
