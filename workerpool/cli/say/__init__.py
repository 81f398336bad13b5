"""`workerpool say`: a text or a script into an audio file, here or on a server."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import msgspec

from workerpool.audio import Encoding, format_of
from workerpool.cli import subtitles
from workerpool.cli.flags import add_flags, given, settings_from, variable_of
from workerpool.cli.output import check_writable, standard_output, tell, writing
from workerpool.cli.remote import Remote
from workerpool.cli.remote_library import ServersLibrary
from workerpool.cli.say.recording import Recording
from workerpool.cli.say.whole import whole_here, whole_there
from workerpool.cli.signals import until_signalled
from workerpool.cli.speaking import (
    Outcome,
    local_options,
    local_settings,
    running,
    speak_here,
    speak_there,
    speech_flags,
)
from workerpool.errors import CutSpeech, SetupError, TooLarge, TTSError
from workerpool.options import MAX_TEXT_BYTES, Options
from workerpool.pool import Pool
from workerpool.pool.preview import Preview
from workerpool.settings import Settings, doc
from workerpool.text import Script, decode_text, parse_script
from workerpool.text.duration import usual_seconds
from workerpool.text.lexicon import read_lexicon

REQUEST_FLAGS = ("voice", "seed", "speed", "sample_rate", "max_seconds", "cfg_scale", "ddpm_steps", "solver")
_NOT_FOR_THE_ENGINE = (*REQUEST_FLAGS, "lexicon")
MAX_FILE_BYTES = 4 * MAX_TEXT_BYTES + 4  # As UTF-32.
WORTH_COMPILING = 2_000  # Characters. A shorter text is spoken before torch.compile would be done.
_COPIED_BYTES = 2**16


class Say(msgspec.Struct, frozen=True):
    file: Annotated[str | None, doc("Read the text from this file; `-` is standard input.")] = None
    encoding: Annotated[str | None, doc("The encoding of that file, such as cp1252. Default: detected.")] = None
    output: Annotated[str | None, doc("The audio file to write; `-` is standard output.")] = None
    format: Annotated[str | None, doc("Audio format. Default: by the extension, or wav on standard output.")] = None
    subtitles: Annotated[str | None, doc("Also write this .srt or .vtt file.")] = None
    lexicon: Annotated[str | None, doc("A JSON file that maps words to how they are said.")] = None
    no_normalize: Annotated[bool, doc("Hand each turn to the model exactly as typed.")] = False
    dry_run: Annotated[bool, doc("Print who would say what, as JSON, and make no audio.")] = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "workerpool say [TEXT | --file SCRIPT] -o FILE [FLAGS]"
    parser.add_argument("words", nargs="*", metavar="TEXT", help="What to say. Default: --file, or standard input.")
    parser.add_argument("-o", dest="output", metavar="FILE", default=argparse.SUPPRESS, help="Short for --output.")
    add_flags(parser, Say)
    add_flags(parser, Options, "speech", skip=set(Options.__struct_fields__) - set(REQUEST_FLAGS))
    add_flags(parser, Remote, "on a server")
    add_flags(parser, Settings, "engine, without --url", skip=_NOT_FOR_THE_ENGINE)


def run(args: argparse.Namespace) -> int:
    say, remote = settings_from(args, Say), settings_from(args, Remote)
    os.environ.pop(variable_of("api_key"), None)  # Workers inherit the environment.
    output = _checked_output(say, given(args, "voice"))
    text, warnings = _text(args.words, say)
    values = speech_flags(args, REQUEST_FLAGS, remote) | {"text": text, "normalize": not say.no_normalize}
    values["lexicon"] = read_lexicon(say.lexicon) if say.lexicon else None
    if remote.url:
        pool, asked = None, Options.checked(values, lambda: ServersLibrary(remote).names(None))
    else:
        pool, asked = _local(args, values, piped=say.output == "-")
    encoding = Encoding(say.format or (format_of(output) if output else "wav"), asked.sample_rate, asked.speed)
    script = parse_script(asked.text, asked.voice, normalize=asked.normalize)
    for warning in *warnings, *script.warnings:
        tell(warning)
    if say.dry_run:
        preview = pool.preview(asked) if pool else _servers_preview(remote, asked)
        preview.warnings[:0] = warnings
        with writing("standard output"), standard_output() as file:
            file.write(msgspec.json.format(msgspec.json.encode(preview)) + b"\n")
        return 0

    # Encoding happens here in either case, as only a file that can seek gets its true length.
    options = msgspec.structs.replace(asked, format="pcm", sample_rate=None, speed=1.0, stream=True, priority="batch")
    recording = Recording(output, encoding, min(_expected_seconds(script), options.max_seconds or float("inf")))
    speech = _speak(pool, remote, options, recording)
    try:
        with recording:
            outcome = asyncio.run(until_signalled(speech))
    except Exception:
        if recording.seconds:
            tell(recording.remains)
        raise
    if isinstance(outcome, signal.Signals):
        tell(f"Interrupted; {recording.remains}" if recording.seconds else "Interrupted.")
        return 128 + outcome
    if not recording.seconds:
        raise TTSError("The model made no audio. Try another --seed.")
    recording.commit()
    if say.subtitles:
        _write_subtitles(Path(say.subtitles), script, outcome, encoding.speed)
    cut = " It reached its length limit, so the text may be unfinished." if outcome.ending == "limit" else ""
    tell(f"Wrote {recording.length} to {recording.name}, with seed {outcome.seed}.{cut}")
    return 0


def _checked_output(say: Say, voice: str | None) -> Path | None:
    """None is standard output."""
    if not say.output and not say.dry_run:
        raise SetupError("Name the audio file with -o, as in `-o speech.wav`; `-o -` is standard output.")
    if say.output == "-" and not say.dry_run and sys.stdout.isatty():
        raise SetupError("Standard output is a terminal; pipe it to a player, or give -o a file.")
    subtitles.check_name(say.subtitles)
    check_writable([None if say.output == "-" else say.output, say.subtitles], inputs=[say.file, say.lexicon, voice])
    return Path(say.output) if say.output and say.output != "-" else None


def _text(words: list[str], say: Say) -> tuple[str, list[str]]:
    """With the warnings from reading it."""
    file = say.file
    if words and file:
        raise SetupError("Give the text or --file, not both.")
    if words and words != ["-"]:
        return " ".join(words), []
    if not words and not file and sys.stdin.isatty():
        raise SetupError("Give the text to speak: as an argument, with --file, or on standard input.")
    try:
        with Path(file).open("rb") if file and file != "-" else sys.stdin.buffer as source:
            data = source.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"--file: cannot read {file!r}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise TooLarge("The text is over 1 MiB; split it into parts.")
    return decode_text(data, say.encoding)


def _expected_seconds(script: Script) -> float:
    return sum(part.pause + sum(usual_seconds(turn.text) for turn in part.turns) for part in script.passages)


def _local(args: argparse.Namespace, values: dict[str, Any], *, piped: bool) -> tuple[Pool, Options]:
    """A pool for one caller, who may take their time."""
    settings = local_settings(args, _NOT_FOR_THE_ENGINE, batch_per_worker=1)
    if settings.device == "auto":  # One stream keeps only one GPU busy.
        settings = msgspec.structs.replace(settings, workers=settings.workers or 1)
    # A file cannot stutter.
    pool = Pool(settings, warn_if_slow=piped, brief=len(values["text"]) < WORTH_COMPILING)
    return pool, local_options(pool, values)


async def _speak(pool: Pool | None, remote: Remote, options: Options, recording: Recording) -> Outcome:
    """First as a stream, so that an interrupted run leaves its audio. But only a whole reply gets every retake."""
    async with running(pool, options, recording.tell) if pool else contextlib.nullcontext():
        try:
            if pool:
                return await speak_here(pool, options, recording.write)
            return await speak_there(remote, options, recording.write, tell)
        except CutSpeech:
            if not recording.can_start_over:
                raise
        tell("The model cut its speech, so the text is spoken again, with retakes.")
        recording.tell("speaking again")
        with writing("the temporary folder"), tempfile.TemporaryFile() as pcm:
            outcome = await (whole_here(pool, options, pcm) if pool else whole_there(remote, options, pcm))
            pcm.seek(0)
            recording.start_over()
            while chunk := pcm.read(_COPIED_BYTES):
                recording.write(chunk)
                await asyncio.sleep(0)  # For Ctrl-C.
        return outcome


def _servers_preview(remote: Remote, options: Options) -> Preview:
    return remote.ask("POST", "/v1/audio/script", Preview, json=msgspec.to_builtins(options))


def _write_subtitles(path: Path, script: Script, outcome: Outcome, speed: float) -> None:
    if any(caption.text is None for caption in outcome.captions):
        tell(f"The model's marks do not match the turns, so times in {path} are estimated.")
    turns = subtitles.timed_turns(script, outcome.captions, whole=outcome.ending == "stop")
    subtitles.write(path, turns, speed)
