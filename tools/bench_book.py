"""A book's throughput beside the load test's at a full batch, on one server.

    python -m tools.bench_book [--batch 8] [--rounds 3] [--model random] [other flags of the server]

Both speak sentences of one length to one limit. Random weights always run to that limit, so the book takes every piece
three times, and all of that audio counts. Its time is the whole command's, with start-up and mastering.
"""

import argparse
import itertools
import json
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soundfile

from tools.daemon import Daemon
from workerpool.book.judging import longest_seconds

COMMAND = [sys.executable, "-m", "workerpool"]
TARGET = 0.9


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
    flags = "--workers", 1, "--batch_per_worker", args.batch, *flags
    with Daemon(*flags, model=args.model) as daemon, tempfile.TemporaryDirectory() as folder:
        full = load_test(daemon.url, texts[0], args.batch, Path(folder))
        ours = book(daemon.url, texts, Path(folder))
    print(f"Audio s/s at a batch of {args.batch}: load test {full:.2f}, book {ours:.2f} ({ours / full:.0%})")
    sys.exit(ours < TARGET * full)


if __name__ == "__main__":
    main()
