"""Times the text functions on hostile input, to show that ten times the text takes ten times as long.

Usage: python tools/bench_parse.py [parse|stream|trickle] [NAME ...]
"""

import argparse
import contextlib
import threading
import time
from collections.abc import Callable

from workerpool.errors import InvalidRequest
from workerpool.text import SentenceStream, parse_script, split_sentences

# A prefix, and what is repeated after it.
TEXTS = {
    "prose": ("", "The ferry left at noon, and **nobody** waved to Dr. Lee. It rained all day.\n"),
    "dialogue": ("", "Host: Welcome back to the show.\nGuest: It is good to be here.\n"),
    "chinese": ("", "今天下雨\uff0c记得带伞。"),
    "one-word": ("", "a"),
    "spaces": ("Speaker", " "),
    "line-ends": ("a", "\n"),
    "labels": ("", "[1]a\n[2]b\n"),
    "pauses": ("", "a[pause 1ms]"),
    "stops": ("a", ". "),
    "initials": ("", "A. "),
    "stars": ("", " *a **b"),
    "underscores": ("", " _a_b"),
    "backticks": ("a", "`"),
    "brackets": ("a", "["),
    "open-links": ("", "[a](http://b("),
    "open-tags": ("", "[a. <break "),
    "accents": ("a", "\u0301\u0316"),
    "emoji": ("a", "👩\u200d"),
    "directions": ("", "1. [00:05] **Host (slowly):** Hi.\n**Guest** (aside): Ho.\n"),
    "open-directions": ("", "Host " + "(a) [b] (" * 50 + ":\n"),
    "label-marks": ("", "- 1. 00:05 <b> " * 9 + "]\n"),
    "many-asides": ("", "Host " + "(A)" * 120 + ":\n"),
    "screenplay": ("", "Speaker 1  0:05\nHi.\nMARA (V.O.)\nHo.\n"),
    "fractions": ("", "\\frac{a}{\\frac{b}{"),
    "inline-labels": ("", "a [S1] b [2]: "),
    "json": ("[", '{"speaker": "1", "text": "Any post?"},\n'),
    "open-json": ("", '[{"a": "b", "c": "\\"[{'),
    "subtitles": ("WEBVTT\n\n", "12\n00:00:01.000 --> 00:00:02.500\n<v Ann>Open the valve.\n\n"),
    "open-notes": ("", "NOTE a\n\n"),
    "note-lines": ("", "NOTE\n"),
    "html": ("", '<p class="a">It&#39;s <b>so</b> &amp; <sub alias="b">c</sub></p>'),
    "open-html": ("", '<a b="c" d=e <x><!-- <sub alias="'),
    "open-scripts": ("", "\n<script>a<style>"),
    "attributes": ("<a", " b=c"),
    "entities": ("", "&a&#1&amp"),
    "references": ("", '[a][b][^c.[1]\n[d]: /e "f'),
    "table": ("a | b\n- | -\n", "c | ✅\n"),
    "bars": ("", "a | "),
    "open-tables": ("", "a|b\n-|-x\n"),
    "dollars": ("", " $a{b} + $$ c= "),
    "wrappers": ("", "\\boxed{a{b}\\text{"),
    "bullets": ("", "- a\n# b\n"),
    "hyphens": ("", "ab-\n"),
    "open-pauses": ("a [pause", "\n"),
}


def parse(text: str) -> None:
    with contextlib.suppress(InvalidRequest):
        parse_script(text, ["a", "b"])


def trickle(text: str) -> None:
    stream = SentenceStream()
    for character in text:
        stream.feed(character)


def measure(work: Callable[[str], object], text: str) -> tuple[float, float]:
    """Seconds of work in a thread, and the longest that it kept this thread from running."""
    thread = threading.Thread(target=work, args=[text])
    start = last = time.perf_counter()
    stall, running = 0.0, True
    thread.start()
    while running:
        thread.join(0.001)
        running, now = thread.is_alive(), time.perf_counter()
        stall, last = max(stall, now - last), now
    return last - start, stall


def main() -> None:
    modes = {"parse": parse, "stream": split_sentences, "trickle": trickle}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", nargs="?", choices=modes, default="parse", help="trickle feeds a character at a time")
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(TEXTS)}")
    args = parser.parse_args()
    print("| Text | 100 KiB, ms | 1 MiB, ms | Ratio | Longest stall, ms |\n|---|--:|--:|--:|--:|")
    for name in args.names or TEXTS:
        prefix, unit = TEXTS[name]
        small, large = (prefix + unit * (size // len(unit.encode())) for size in (100 * 2**10, 2**20))
        short, _ = min(measure(modes[args.mode], small) for _ in range(3))
        long, stall = min(measure(modes[args.mode], large) for _ in range(3))
        print(f"| {name} | {short * 1e3:.0f} | {long * 1e3:.0f} | {long / short:.1f} | {stall * 1e3:.0f} |", flush=True)


if __name__ == "__main__":
    main()
