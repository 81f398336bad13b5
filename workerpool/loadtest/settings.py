"""The load mode's options."""

import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from workerpool.errors import SetupError
from workerpool.options import MaxSeconds
from workerpool.settings import doc

MOST_REQUESTS = 100_000
Requests = Annotated[int, Meta(ge=1, le=MOST_REQUESTS)]
CONCURRENT = 32
BUFFER_MS = 200
HEARD_SECONDS = 30  # What each listener must hear in a trial of --listeners.
ARRIVAL_SECONDS = 5  # A trial's listeners arrive evenly over this time.


class LoadSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    concurrent: Annotated[
        Requests | None,
        doc("Most requests at once: the top of the ladder. Default: 32, or no limit for `--listeners`."),
    ] = None
    listeners: Annotated[bool, doc("Search for the most live listeners held, in place of the ladder.")] = False
    url: Annotated[str | None, doc("Test the server at this address, and start none.")] = None
    text: Annotated[str | None, doc("What every request says. Default: 25-word sentences of its own.")] = None
    max_seconds: Annotated[
        MaxSeconds | None,
        doc("Most audio a request. Default: 5.34 (40 frames), enough for all of `--text`, or 35 for `--listeners`."),
    ] = None
    priority: Annotated[
        Literal["live", "batch"] | None, doc("Every request's `priority`. Default: none, as a plain stream has.")
    ] = None
    rate: Annotated[
        Annotated[float, Meta(ge=0.001, le=100_000)] | None,
        doc("Send Poisson arrivals at this many requests a second, in place of the ladder."),
    ] = None
    arrivals: Annotated[Requests | None, doc("How many requests `--rate` sends. Default: `--concurrent`.")] = None
    buffer_ms: Annotated[float, Meta(ge=0, le=60_000), doc("How long a listener's player waits to start.")] = BUFFER_MS
    json: Annotated[str | None, doc("Write the results to this JSON file.")] = None
    report: Annotated[str | None, doc("Write the results to this HTML file, with plots.")] = None
    save: Annotated[str | None, doc("Keep each request's audio in this folder.")] = None

    def __post_init__(self) -> None:
        if self.arrivals and not self.rate:
            raise SetupError("--arrivals needs --rate; the ladder's size is --concurrent")
        if self.listeners and self.rate:
            raise SetupError("--listeners and --rate are different tests; give one of them")
        if self.listeners and self.max_seconds and self.max_seconds < HEARD_SECONDS:
            raise SetupError(f"--max_seconds: a listener must hear {HEARD_SECONDS} s, so give that or more")
        if self.text is not None and not self.text.strip():
            raise SetupError("--text is empty; give some words, or leave it out")
        # A run can take minutes, so find out now whether its results can be kept.
        for flag, name in (("json", self.json), ("report", self.report), ("save", self.save)):
            if name and (problem := _unwritable(Path(name).absolute(), folder=flag == "save")):
                raise SetupError(f"--{flag}: cannot write {name!r}, since {problem}")
        if self.json and self.report and Path(self.json).resolve() == Path(self.report).resolve():
            raise SetupError("--json and --report name the same file; give each its own")


def _unwritable(path: Path, folder: bool) -> str | None:
    try:
        nearest = next(place for place in (path, *path.parents) if place.exists())
    except OSError as error:
        return f"the system says: {error.strerror}"
    if nearest.is_dir() != (folder or nearest != path):
        return f"{nearest} is a {'folder' if nearest.is_dir() else 'file'}"
    return None if os.access(nearest, os.W_OK) else f"{nearest} is read-only"
