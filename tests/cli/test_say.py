"""`workerpool say` against the real engine: mostly on the shared server, and a few times with workers of its own."""

import contextlib
import errno
import os
import pty
import resource
import signal
import subprocess
import sys
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.http.sound import decoded, said
from tests.http.stage import FRAME, Stage, ask
from tests.support import READBACK, free_port, heard, until
from workerpool.cli import main
from workerpool.cli.output import Output
from workerpool.errors import CutSpeech
from workerpool.messages import Failed, Finished, Segment

SAY = [sys.executable, "-m", "workerpool", "say"]
SCRIPT = "Speaker 1: Café à l'été.\nSpeaker 2: Déjà vu.\n"
SPOKEN = [("b", "Café à l'été."), ("c", "Déjà vu.")]
LONG = "A long story, of which only the start is heard. " * 60


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def say(daemon, capfd):
    """The exit status, and the lines on standard error."""

    def run(*words, url=daemon.url):
        status = main(["say", *map(str, words), *(["--url", url] if url else [])])
        return status, capfd.readouterr().err.splitlines()

    return run


def local(tones):
    return ["--model", str(READBACK), "--voices", str(tones)]


def test_here_and_on_a_server_give_the_same_files(say, tones):
    Path("script.txt").write_text(SCRIPT)
    common = "--file", "script.txt", "--voice", "b,c", "--seed", 7
    assert say(*common, "-o", "here.wav", "--subtitles", "here.srt", *local(tones), url=None)[0] == 0
    assert say(*common, "-o", "there.wav", "--subtitles", "there.srt")[0] == 0
    assert heard(Path("here.wav").read_bytes()) == heard(Path("there.wav").read_bytes()) == SPOKEN
    assert Path("here.srt").read_text() == Path("there.srt").read_text()
    assert Path("here.srt").read_text() == (
        "1\n00:00:00,000 --> 00:00:02,400\nSpeaker 1: Café à l'été.\n\n"
        "2\n00:00:02,400 --> 00:00:03,867\nSpeaker 2: Déjà vu.\n\n"
    )


@pytest.mark.parametrize("extension", ["wav", "MP3", "ogg", "aac", "m4a", "flac", "pcm"])
def test_the_format_follows_the_extension(say, extension):
    assert say("To", "the end.", "-o", f"out.{extension}")[0] == 0
    assert said(Path(f"out.{extension}").read_bytes(), extension) == "To the end."


def test_m4a_can_be_piped(daemon):
    command = [*SAY, "To the end.", "-o", "-", "--format", "m4a", "--url", daemon.url]
    assert said(subprocess.run(command, capture_output=True, check=True).stdout, "m4a") == "To the end."


@pytest.mark.parametrize(
    ("flags", "advice"),
    [(["--lora", "french"], "french"), (["--lora", "a=b"], "only the name"), (["--lora=a", "--lora=b"], "one adapter")],
)
def test_an_adapter_is_never_ignored(say, flags, advice):
    status, [line] = say("Hi.", "-o", "out.wav", *flags)
    assert (status, advice in line) == (2, True)


def test_speed_and_rate_apply_once_and_subtitles_follow(say):
    assert say("Fourteen bytes", "-o", "o.wav", "--speed", 2, "--sample-rate", 8000, "--subtitles", "o.vtt")[0] == 0
    with wave.open("o.wav") as file:
        assert (file.getframerate(), file.getnframes()) == (8000, pytest.approx(8000, abs=200))
    assert Path("o.vtt").read_text() == "WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.000\nFourteen bytes\n\n"


def test_a_misspelt_voice_is_found_before_the_model_loads(say):
    status, [line] = say("Hi.", "-o", "out.wav", "--voice", "nobody", "--model", "/nowhere", url=None)
    assert (status, "hazel" in line) == (2, True)


def test_a_mapping_of_voices(say):
    assert say("id: Hi.", "--voice", '{"id": "d"}', "-o", "out.wav")[0] == 0
    assert heard(Path("out.wav").read_bytes()) == [("d", "Hi.")]


def test_from_standard_input_to_standard_output(daemon):
    command = [*SAY, "-o", "-", "--voice", "b,c", "--url", f"{daemon.url}/v1/"]
    done = subprocess.run(command, input=SCRIPT.encode("utf-16"), capture_output=True, check=True)
    assert heard(done.stdout) == SPOKEN


def test_a_terminal_shows_progress(daemon):
    ours, theirs = pty.openpty()
    command = [*SAY, LONG[:150], "-o", "out.wav", "--url", daemon.url]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
            while chunk := terminal.read(4096):
                shown += chunk
    assert all(part in shown for part in (b"s spoken", b"%", b"Wrote 20.1 s"))
    assert b"0:00:0" in shown or b"-:--:--" in shown  # A quick run ends before the time left is estimated.


def test_the_callers_limit_is_reported(say):
    status, lines = say("Hello there.", "-o", "out.wav", "--max_seconds", 0.8, "--subtitles", "out.srt")
    assert (status, said(Path("out.wav").read_bytes())) == (0, "Hello")
    assert ("estimated" in lines[0], "length limit" in lines[1]) == (True, True)


@pytest.mark.parametrize(("number", "here"), [(signal.SIGINT, True), (signal.SIGTERM, False), (signal.SIGKILL, False)])
def test_an_interrupted_run_leaves_a_file_that_plays(daemon, tones, number, here):
    where = [*local(tones), "--no_compile", "--voice", tones / "d.wav"] if here else ["--url", daemon.url, "--voice=d"]
    output = Path("out.wav")
    with subprocess.Popen([*SAY, LONG, "-o", output, *where], stderr=subprocess.PIPE, text=True) as process:
        until(lambda: process.poll() is not None or (output.exists() and output.stat().st_size > 64_000))
        workers = psutil.Process(process.pid).children()
        process.send_signal(number)
        complaint = process.stderr.read()
    [(voice, text)] = heard(output.read_bytes())
    assert (voice, LONG.startswith(text), 8 < len(text) < len(LONG) - 1) == ("d", True, True)
    assert not any(worker.is_running() for worker in workers)
    until(lambda: daemon.health()["active"] == 0)
    if number != signal.SIGKILL:
        assert (process.returncode, complaint.startswith("workerpool: Interrupted")) == (128 + number, True)
        with wave.open("out.wav") as file:
            assert file.getnframes() == 3200 * (len(text) + 1)


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("ending", "flags", "hint"),
    [
        (lambda id: Finished(id, "length", [Segment(0, 3200, None)]), [], "Hi."),
        (lambda id: Finished(id, "length", [Segment(0, 3200, None)]), ["--max_seconds", 60], "Hi."),
        (lambda id: Failed(id, "The engine's own words."), [], "own words"),
    ],
)
def test_speech_that_is_cut_short_fails_and_keeps_what_came(say, ending, flags, hint, older):
    def work():
        job = stage.job()
        stage.begin(job)
        until(Path(spoken).exists)
        stage.say(ending(job.id))
        for _ in range(3 if isinstance(ending(job.id), Finished) else 0):  # The takes of the whole reply.
            stage.begin(job := stage.job())
            stage.say(ending(job.id))

    before = dict.fromkeys(["out.pcm", "out.partial.pcm", "out.srt"] if older else [], b"From an earlier run.")
    for name, content in before.items():
        Path(name).write_bytes(content)
    spoken, words = "out.partial-2.pcm" if older else "out.pcm", ["Hi.", "-o", "out.pcm", "--subtitles", "out.srt"]
    with Stage(api_key=("sesame",)) as stage, ThreadPoolExecutor() as threads:
        assert "--api_key" in say(*words, url=stage.url)[1][-1]
        threads.submit(work)
        status, [*_, where, why] = say(*words, "--api_key", "sesame", *flags, url=stage.url)
    assert (status, spoken in where, hint in why) == (1, True, True)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == before | {spoken: FRAME}


@pytest.mark.parametrize("name", ["out.wav", "out.flac", "out.m4a"])
def test_cut_speech_in_a_file_is_taken_again(say, name):
    def work():
        stage.begin(job := stage.job(), frames=60)
        until(Path(name).exists)
        stage.end(job, "length")
        for frames, ending in (60, "length"), (30, "stop"):
            stage.begin(job := stage.job(), frames)
            stage.end(job, ending)

    with Stage() as stage, ThreadPoolExecutor() as threads:
        threads.submit(work)
        status, lines = say("Hi.", "-o", name, url=stage.url)
    assert (status, "Wrote 4.0 s" in lines[-1]) == (0, True)
    assert len(decoded(Path(name).read_bytes(), name[4:])[0]) == pytest.approx(30 * 3200, abs=2048)


def test_local_workers_also_take_cut_speech_again(say, tones, monkeypatch):
    async def cut_short(pool, options, write):
        write(FRAME * 50)
        raise CutSpeech("It ran away.")

    monkeypatch.setattr("workerpool.cli.say.speak_here", cut_short)
    assert say(SCRIPT, "--voice", "b,c", "-o", "out.wav", "--subtitles", "out.srt", *local(tones), url=None)[0] == 0
    assert (heard(Path("out.wav").read_bytes()), "Déjà vu." in Path("out.srt").read_text()) == (SPOKEN, True)


def test_an_interrupted_run_leaves_the_older_file(daemon):
    Path("out.wav").write_text("An earlier take.")
    partial = Path("out.partial.wav")
    command = [*SAY, LONG, "-o", "out.wav", "--url", daemon.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        until(lambda: process.poll() is not None or (partial.exists() and partial.stat().st_size > 64_000))
        process.terminate()
        assert partial.name in process.stderr.read()
    assert (Path("out.wav").read_text(), said(partial.read_bytes())[:8]) == ("An earlier take.", LONG[:8])
    until(lambda: daemon.health()["active"] == 0)


def test_a_whole_run_replaces_older_files_and_keeps_their_modes_and_links(say):
    for name in "take.wav", "out.srt":
        Path(name).write_text("From an earlier run.")
        Path(name).chmod(0o600)
    Path("out.wav").symlink_to("take.wav")
    assert say("Hello.", "-o", "out.wav", "--subtitles", "out.srt")[0] == 0
    assert (said(Path("take.wav").read_bytes()), "Hello." in Path("out.srt").read_text()) == ("Hello.", True)
    modes = {path.name: path.stat().st_mode & 0o777 for path in Path().iterdir()}
    assert (modes, Path("out.wav").is_symlink()) == (dict.fromkeys(["out.wav", "take.wav", "out.srt"], 0o600), True)


def test_older_subtitles_survive_a_full_disk(daemon):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))

    Path("out.srt").write_text("From an earlier run.")
    command = [sys.executable, "-B", *SAY[1:], "Hello.", "-o", "-", "--subtitles", "out.srt", "--url", daemon.url]
    done = subprocess.run(command, capture_output=True, preexec_fn=limit_files)
    assert (done.returncode, b"Cannot write to out.srt" in done.stderr) == (1, True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.srt": "From an earlier run."}


@pytest.mark.parametrize("limit", [{"queue_timeout": 0.2}, {"max_queue": 1}], ids=["queue timeout", "full queue"])
def test_a_busy_server_is_waited_for(limit):
    with Stage(batch_per_worker=1, **limit) as stage:
        others = [ask(stage, text="Hi.", stream=True)]
        stage.begin(stage.job())
        others.append(ask(stage, text="Hi.", stream=True))
        stage.begin(stage.job())  # Now both of the worker's slots are taken.
        if "max_queue" in limit:
            others.append(ask(stage, text="Hi.", stream=True))
            until(lambda: stage.health()["queue_size"] == 1)
        with subprocess.Popen([*SAY, "Mine.", "-o", "out.pcm", "--url", stage.url], stderr=subprocess.PIPE) as process:
            try:
                assert b"busy" in process.stderr.readline()
                for connection in reversed(others):
                    connection.close()
                while "Mine." not in repr(job := stage.job()):
                    pass
                stage.begin(job)
                stage.end(job)
                assert (process.wait(), Path("out.pcm").read_bytes()) == (0, FRAME)
            finally:
                process.kill()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("format", ["wav", "mp3"])
def test_a_full_disk(say, format):
    status, lines = say("Hello there.", "-o", "/dev/full", "--format", format)
    assert (status, lines[-1]) == (1, "workerpool: Cannot write to /dev/full: No space left on device.")


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["Hi."], "-o"),
        (["Hi.", "-o", "out.txt"], ".wav"),
        (["Hi.", "-o", "nowhere/out.wav"], "folder"),
        (["Hi.", "-o", "old.wav", "--subtitles", "out.txt"], ".srt"),
        (["Hi.", "-o", "old.wav", "--voice", "nobody"], "hazel"),
        (["Hi.", "-o", "old.wav", "--speed", 9], "speed"),
        (["Hi.", "-o", "old.wav", "--model", "piper"], "--url"),
        (["Hi.", "-o", "old.wav", "--file", "script.srt"], "not both"),
        (["...", "-o", "old.wav"], "nothing to say"),
        (["--file", "missing.txt", "-o", "old.wav"], "missing.txt"),
        (["--file", READBACK / "model.safetensors", "-o", "old.wav"], "--encoding"),
        (["--file", "script.srt", "-o", "old.wav", "--encoding", "klingon"], "klingon"),
        (["Hi.", "-o", "old.wav", "--lexicon", "old.wav"], "overwritten"),
        (["Hi.", "-o", "old.wav", "--lexicon", "script.srt"], "--lexicon"),
        (["--file", "script.srt", "-o", "old.wav", "--subtitles", "./script.srt"], "overwritten"),
        (["Hi.", "-o", "old.wav", "--voice", "old.wav"], "overwritten"),
    ],
)
def test_a_mistake_is_one_line_and_harms_no_file(say, words, hint):
    before = {"old.wav": "An earlier take.", "script.srt": "A script."}
    for name, content in before.items():
        Path(name).write_text(content)
    status, [line] = say(*words)
    assert (status, hint in line) == (2, True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == before


@pytest.mark.parametrize("url", ["127.0.0.1:{free}", "ftp://127.0.0.1:{free}", "http://[", "{server}/elsewhere"])
def test_a_wrong_address(say, daemon, url):
    status, [line] = say("Hi.", "-o", "out.wav", url=url.format(free=free_port(), server=daemon.url))
    assert (status, "--url" in line) == (2, True)


def test_an_older_file_that_cannot_be_renamed_over_is_written_over(monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    Path("out.wav").write_text("An earlier take.")
    with (output := Output(Path("out.wav"))).open() as file:
        file.write(b"A new one.")
    monkeypatch.setattr(Path, "replace", busy)
    output.commit()
    assert {path.name: path.read_text() for path in Path().glob("out*")} == {"out.wav": "A new one."}
