"""`workerpool book`: an EPUB, a text or a script into an audiobook, here or on a server."""

import argparse
import asyncio
import contextlib
import os
import signal
from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from workerpool.audio.whisper import Whisper
from workerpool.book.choosing import chapter_numbers, pieces_holding
from workerpool.book.document import Book, Chapter
from workerpool.book.outputs import MAX_M4B_HOURS, Mp3Folder, OneFile, Output
from workerpool.book.sources import read_book
from workerpool.book.store import Store
from workerpool.book.tagged import chapter_titles, is_usable
from workerpool.cli import subtitles
from workerpool.cli.book import report
from workerpool.cli.book.engines import Local, Server
from workerpool.cli.book.job import Job
from workerpool.cli.book.progress import BookProgress
from workerpool.cli.flags import add_flags, given, settings_from, variable_of
from workerpool.cli.output import check_writable, standard_output, tell, writing
from workerpool.cli.remote import Remote
from workerpool.cli.remote_library import ServersLibrary
from workerpool.cli.signals import until_signalled
from workerpool.cli.speaking import local_options, local_settings, speech_flags
from workerpool.errors import InvalidRequest, SetupError, TTSError
from workerpool.options import Options
from workerpool.pool import Caption, Pool
from workerpool.settings import Settings, doc
from workerpool.text.lexicon import read_lexicon

REQUEST_FLAGS = ("voice", "seed", "speed", "cfg_scale", "ddpm_steps", "solver")
_NOT_FOR_THE_ENGINE = (*REQUEST_FLAGS, "lexicon")
_MEASURED_SECONDS = 60  # Less audio than this says little about the speed of a whole book.


class BookFlags(msgspec.Struct, frozen=True):
    output: Annotated[str | None, doc("An .m4b file, or a folder for one mp3 a chapter, such as `mp3/`.")] = None
    chapters: Annotated[str | None, doc("Only these, by their numbers in --dry_run, as in `1-3,7`.")] = None
    dry_run: Annotated[bool, doc("List the chapters, what is skipped and the time it will take.")] = False
    redo: Annotated[
        tuple[str, ...], Meta(extra={"commas": False}), doc("Make a new take of the piece that holds these words.")
    ] = ()
    verify: Annotated[bool, doc("Have Whisper hear each take, and make a wrong one again.")] = False
    whisper: Annotated[str, doc("Hub name or folder of the model for --verify.")] = "openai/whisper-base"
    subtitles: Annotated[str | None, doc("Also write this .srt or .vtt file.")] = None
    lexicon: Annotated[str | None, doc("A JSON file that maps words to how they are said.")] = None
    encoding: Annotated[str | None, doc("The encoding of a text file, such as cp1252. Default: detected.")] = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "workerpool book SOURCE -o OUT.m4b [FLAGS]"
    parser.add_argument("source", metavar="SOURCE", help="An EPUB, a text or markdown file, or a dialogue script.")
    parser.add_argument("-o", dest="output", metavar="OUT", default=argparse.SUPPRESS, help="Short for --output.")
    add_flags(parser, BookFlags)
    add_flags(parser, Options, "speech", skip=set(Options.__struct_fields__) - set(REQUEST_FLAGS))
    add_flags(parser, Remote, "on a server")
    add_flags(parser, Settings, "engine, without --url", skip=_NOT_FOR_THE_ENGINE)


def run(args: argparse.Namespace) -> int:
    flags, remote = settings_from(args, BookFlags), settings_from(args, Remote)
    os.environ.pop(variable_of("api_key"), None)  # Workers inherit the environment.
    if hasattr(args, "whisper") and not flags.verify:
        raise SetupError("--whisper is for --verify; add that")
    target = _target(flags, inputs=[args.source, flags.lexicon, given(args, "voice")])
    engine, options = _engine(args, flags, remote)
    book = _read(Path(args.source), options, flags.encoding)
    numbers = chapter_numbers(flags.chapters, len(book.chapters))
    chapters = [book.chapters[number - 1] for number in numbers]
    redo = pieces_holding(flags.redo, chapters)
    if flags.dry_run or not target:
        lines = report.listing(book, numbers, options.speed, Store(target[0]).index.speed if target else None)
        with writing("standard output"), standard_output() as file:
            file.write("".join(f"{report.printable(line)}\n" for line in lines).encode())
        return 0

    path, form = target
    if form is OneFile and (hours := report.length(chapters, options.speed) / 3600) > MAX_M4B_HOURS:
        raise SetupError(
            f"This is about {hours:,.0f} hours, and an M4B holds {MAX_M4B_HOURS}; "
            "make it in volumes with --chapters, or as mp3s with `-o folder/`."
        )
    if form is OneFile and len(chapters) < len(book.chapters):
        _check_nothing_is_lost(path, chapters)
    store, progress = Store(path), BookProgress(report.speech_seconds(chapters))
    whisper = Whisper(flags.whisper, "--verify") if flags.verify else None
    job = Job(book, numbers, redo, options, engine, whisper, store, progress)
    with store.locked(), writing(str(path)), contextlib.closing(form(path, book, store, options.speed)) as output:
        if caught := _make(job, output):
            tell(f"Interrupted. {_resumption(store)}")
            return 128 + caught
    if flags.subtitles:
        subtitles.write(Path(flags.subtitles), _captions(book, output))
    _summarise(job, output)
    return 0


def _target(flags: BookFlags, inputs: list[str | None]) -> tuple[Path, type[Output]] | None:
    """Where the book goes, and in which form. Only --dry_run may have none."""
    subtitles.check_name(flags.subtitles)
    check_writable([flags.subtitles], inputs)
    if not (name := flags.output):
        if flags.dry_run:
            return None
        raise SetupError("Name the audiobook with -o, as in `-o book.m4b`, or `-o mp3/` for a folder of mp3s.")
    path = Path(name)
    if os.path.isdir(name) or name.endswith(os.sep) or not (path.suffix or name == "-"):  # noqa: PTH112 (never raises)
        path = path.resolve() if path.name in ("", "..") else path
        places = [path.parent, path] if os.path.lexists(path) else [path.parent]  # The work folder lies beside it.
        if not path.name or not all(os.access(place, os.W_OK) and place.is_dir() for place in places):
            raise SetupError(f"Cannot write mp3s to {name!r}: name a folder that can be made, in a writable one.")
        return path, Mp3Folder
    if path.suffix.lower() not in (".m4b", ".m4a"):
        raise SetupError(f"-o: end {name!r} in .m4b, or in / for a folder with an mp3 for each chapter.")
    check_writable([name], inputs)
    return path, OneFile


def _check_nothing_is_lost(path: Path, chapters: list[Chapter]) -> None:
    if lost := Counter(chapter_titles(path)) - Counter(chapter.title for chapter in chapters):
        raise SetupError(
            f"{path} holds chapters that --chapters leaves out, such as {next(iter(lost))[:60]!r}; "
            "include them, or move that file away first."
        )


def _engine(args: argparse.Namespace, flags: BookFlags, remote: Remote) -> tuple[Local | Server, Options]:
    """With the options that all pieces share."""
    values = speech_flags(args, REQUEST_FLAGS, remote) | {"text": ""}
    values["lexicon"] = read_lexicon(flags.lexicon) if flags.lexicon else None
    engine: Local | Server
    if remote.url:
        engine, options = Server(remote), Options.checked(values, lambda: ServersLibrary(remote).names(None))
    else:
        pool = Pool(local_settings(args, _NOT_FOR_THE_ENGINE, max_queue=10**9), warn_if_slow=False)
        engine, options = Local(pool), local_options(pool, values)
    if options.seed < 0:
        raise SetupError("--seed: a book needs a fixed seed, so that a run can be resumed; --redo makes a new take.")
    return engine, options


def _read(source: Path, options: Options, encoding: str | None) -> Book:
    book = read_book(source, options.voice, encoding=encoding)
    for warning in book.warnings:
        tell(warning)
    if book.cover and not is_usable(book.cover):
        tell("The cover is not a readable picture, so it is left out.")
        return msgspec.structs.replace(book, cover=None)
    return book


def _make(job: Job, output: Output) -> signal.Signals | None:
    """Speaks, masters and publishes the book, unless a signal comes first."""
    store, progress = job.store, job.progress
    try:
        with progress:
            if caught := asyncio.run(until_signalled(job.run(output))):
                return caught
            if job.maker and job.maker.unspoken:
                raise TTSError(f"{output.path} is not written, since it would lack those words.")
            if progress.made_seconds >= _MEASURED_SECONDS:
                store.index.speed = progress.speed
                store.save_index()
            progress.stage("finishing")
            output.publish()
    except (TTSError, OSError) as error:
        for piece, problem in job.maker.unspoken.items() if job.maker else ():
            tell(f"Cannot speak {report.quoted(piece.text)}: {problem}")
        if progress.made_seconds > 0 and not isinstance(error, InvalidRequest):
            tell(_resumption(store))
        raise
    return None


def _resumption(store: Store) -> str:
    return f"The finished pieces are kept in {store.path}, and the same command goes on from there."


def _captions(book: Book, output: Output) -> list[Caption]:
    return [
        Caption(each.start, each.end, book.speakers[each.kept.piece.speaker].label, each.kept.piece.text)
        for each in output.placed
    ]


def _summarise(job: Job, output: Output) -> None:
    made, count = len(job.maker.made) if job.maker else 0, len({each.kept.recipe for each in output.placed})
    tell(f"Wrote {report.clock(output.seconds)} to {output.path}. Pieces: {made:,} made, {count - made:,} reused.")
    if lines := report.doubtful(output):
        tell(f'Doubtful pieces: {len(lines):,}. Listen to them; --redo "some of its words" makes a new take of one.')
    for line in lines:
        tell(f"  {line}")
