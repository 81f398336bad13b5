"""`workerpool check`: whether the fast paths are right on this device and these weights, and how fast they are."""

import argparse
import subprocess
import sys
from typing import Annotated

import msgspec

from workerpool.audio.whisper import Whisper
from workerpool.cli.check import report, words
from workerpool.cli.flags import add_flags, settings_from
from workerpool.errors import EngineError, SetupError
from workerpool.findings import Findings
from workerpool.pool.process import describe_exit, worker_environment
from workerpool.pool.supervisor import plan_workers
from workerpool.settings import Settings, doc, expand_home

COMMAND = (sys.executable, "-P", "-m", "workerpool.engine.check")


class Check(msgspec.Struct, frozen=True):
    json: Annotated[str | None, doc("Also write the figures to this file.")] = None
    words: Annotated[bool, doc("Also speak 20 sentences, and report the word error rate that Whisper hears.")] = False
    whisper: Annotated[str, doc("Hub name or folder of the model for --words.")] = "openai/whisper-base"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Check)
    add_flags(parser, Settings, "engine")


def run(args: argparse.Namespace) -> int:
    check, settings = settings_from(args, Check), settings_from(args, Settings)
    if settings.ray:
        raise SetupError("--ray: check examines this machine, so run it on a node, without --ray")
    if hasattr(args, "whisper") and not check.words:
        raise SetupError("--whisper is for --words; add that")
    if settings.model == "piper" and (check.json or not check.words):
        raise SetupError("--model piper has no fast path to compare; give it --words, and no --json")
    if check.json:
        _write(check.json, Findings({}, [], [], []))  # A bad path fails now, and a crash leaves no earlier pass.
    whisper = Whisper(check.whisper, "--words") if check.words else None
    ok = True
    if settings.model != "piper":
        findings = _examine(settings)
        print(report.table(findings), flush=True)
        if check.json:
            _write(check.json, findings)
        ok = findings.ok
    if whisper:
        for line in words.listen(settings, whisper):
            print(line, flush=True)
    return 0 if ok else 1


def _examine(settings: Settings) -> Findings:
    """As the first worker, in a process of its own."""
    start = msgspec.json.encode(plan_workers(settings)[0].start)
    done = subprocess.run(COMMAND, input=start, stdout=subprocess.PIPE, env=worker_environment())
    if done.returncode:
        raise EngineError(f"The check did not finish: {describe_exit(done.returncode).reason}.")
    result: Findings | str = msgspec.json.decode(done.stdout, type=Findings | str)
    if isinstance(result, str):
        raise SetupError(result)
    return result


def _write(name: str, findings: Findings) -> None:
    try:
        expand_home(name).write_bytes(report.as_json(findings))
    except OSError as error:
        raise SetupError(f"--json: cannot write {name!r}: {error.strerror}") from None
