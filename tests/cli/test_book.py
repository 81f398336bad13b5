"""`workerpool book` against the real engine: mostly on the shared server, and a few times with workers of its own."""

import asyncio
import hashlib
import importlib.util
import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pysubs2
import pytest
import soundfile

from tests.book.audio import OPENING, listen, picture
from tests.support import FIXTURES, READBACK, REALTIME_READBACK, REALTIME_VOICES, Daemon, until
from tools.readback import text_of, voice_sample
from workerpool.audio import BUNDLED_FOLDER
from workerpool.book import making
from workerpool.book.store import Store
from workerpool.cli import main, speaking
from workerpool.cli.book import engines
from workerpool.cli.book.engines import Server
from workerpool.errors import EngineError, Unavailable

BOOK = [sys.executable, "-m", "workerpool", "book"]
GUTENBERG = """\
The Project Gutenberg eBook of Tides

Title: Tides

Author: Ann Mole

*** START OF THE PROJECT GUTENBERG EBOOK TIDES ***



CHAPTER I.

The sea came in, and
then it left.

Nobody saw it go.



CHAPTER II.

A gull cried twice.

Nobody saw it go.

*** END OF THE PROJECT GUTENBERG EBOOK TIDES ***

This licence is not spoken.
"""
BODIES = ["The sea came in, and then it left. Nobody saw it go.", "A gull cried twice. Nobody saw it go."]
CHAPTERS = [(f"Chapter {number}", f"Chapter {number}. {body}") for number, body in enumerate(BODIES, 1)]
WHOLE = " ".join(text for _, text in CHAPTERS)
COVER = picture("png")


def write_epub(path):
    def page(body):
        return f'<html xmlns="http://www.w3.org/1999/xhtml" xmlns:epub="http://www.idpf.org/2007/ops"><body>{body}</body></html>'

    files = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfiles><rootfile full-path="book.opf"/></rootfiles></container>',
        "book.opf": """<package xmlns="http://www.idpf.org/2007/opf" xmlns:dc="http://purl.org/dc/elements/1.1/">
            <metadata><dc:title>Tides</dc:title><dc:creator>Ann Mole</dc:creator></metadata><manifest>
            <item id="nav" href="nav.xhtml" media-type="application/xhtml+xml" properties="nav"/>
            <item id="cover" href="cover.png" media-type="image/png" properties="cover-image"/>
            <item id="a" href="a.xhtml" media-type="application/xhtml+xml"/>
            <item id="z" href="z.xhtml" media-type="application/xhtml+xml"/>
            </manifest><spine><itemref idref="z"/><itemref idref="a"/></spine></package>""",
        "nav.xhtml": page(
            '<nav epub:type="toc"><ol><li><a href="z.xhtml">CHAPTER I.</a></li>'
            '<li><a href="a.xhtml">CHAPTER II.</a></li></ol></nav>'
        ),
        "a.xhtml": page("<h1>CHAPTER II.</h1><p>A gull cried twice.</p><p>Nobody saw it go.</p>"),
        "z.xhtml": page("<h1>CHAPTER I.</h1><p>The sea came in, and then it left.</p><p>Nobody saw it go.</p>"),
        "cover.png": COVER,
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


@pytest.fixture(autouse=True)
def in_a_folder_with_a_book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tides.txt").write_text(GUTENBERG)


@dataclass
class Run:
    status: int
    out: str
    told: str

    @property
    def made(self):
        assert self.status == 0, self.told
        return int(re.search(r"Pieces: (\d+) made", self.told)[1])


@pytest.fixture
def book(daemon, capfd):
    def run(*words, source="tides.txt", output="out.m4b", url=daemon.url):
        flags = [*(["-o", output] if output else []), *(["--url", url] if url else [])]
        return Run(main(["book", str(source), *map(str, words), *flags]), *capfd.readouterr())

    return run


@pytest.fixture
def spoil(monkeypatch):
    """Passes the engine's real audio for a text through `change(pcm, attempt)`. Gives the requests for that text."""

    def install(words, change):
        speak, requests = Server.speak, []

        async def spoilt(self, options, write):
            if words not in options.text:
                return await speak(self, options, write)
            requests.append(options)
            chunks = []
            whole = await speak(self, options, chunks.append)
            write(change(b"".join(chunks), len(requests)))
            return whole

        monkeypatch.setattr(Server, "speak", spoilt)
        return requests

    return install


def takes(folder="out.m4b.work"):
    return {file.name: file.stat().st_mtime_ns for file in Path(folder, "pieces").glob("*.flac")}


def record_of(words):
    files = Path("out.m4b.work/pieces").glob("*.json")
    [record] = [file for file in files if words in json.loads(file.read_text())["recipe"]["text"]]
    return record


def long_book(count, line):
    paragraphs = [line.format(number) for number in range(count)]
    Path("long.txt").write_text("\n\n".join(paragraphs))
    return " ".join(paragraphs)


@pytest.mark.parametrize("family", ["longform", "realtime"])
def test_an_epub_and_a_gutenberg_text_say_every_word_once_in_their_chapters(book, daemon, family):
    write_epub("tides.epub")
    here = "--model", REALTIME_READBACK, "--voices", REALTIME_VOICES, "--voice", "hz400", "--no_compile"
    flags, url = (("--voice", "b"), daemon.url) if family == "longform" else (here, None)
    for source, cover in ("tides.epub", COVER), ("tides.txt", None):
        run = book(*flags, source=source, output=f"{source}.m4b", url=url)
        assert (run.made, "Doubtful" in run.told) == (5, False)
        heard = listen(f"{source}.m4b")
        assert (heard.chapters, heard.runs) == (CHAPTERS, [(400, WHOLE)])
        assert (heard.tags["title"], heard.tags["artist"], heard.cover) == ("Tides", "Ann Mole", cover)


def test_a_second_run_makes_nothing_and_an_edit_remakes_one_piece(book):
    assert book().made == 5
    before, first = takes(), Path("out.m4b").read_bytes()
    assert (book().made, takes(), Path("out.m4b").read_bytes() == first) == (0, before, True)
    Path("tides.txt").write_text(GUTENBERG.replace("The sea came", "Nobody saw it go.\n\nThe tide came"))
    assert (book().made, len(takes()), takes().items() > before.items()) == (1, 6, True)
    assert listen("out.m4b").text == WHOLE.replace("The sea", "Nobody saw it go. The tide")


def test_whatever_decides_the_audio_is_in_the_key_and_nothing_else(book):
    Path("one.txt").write_text("The sea came in.\n\nA gull cried.")
    Path("words.json").write_text('{"gull": "tern", "absent": "missing"}')
    assert book(source="one.txt").made == 2
    for same in ["--voice", "a"], ["--cfg_scale", 1.3], ["--speed", 1.5]:
        assert book(*same, source="one.txt").made == 0
    for other in ["--voice", "b"], ["--seed", 1], ["--cfg_scale", 2], ["--ddpm_steps", 5], ["--solver", "sde"]:
        assert book(*other, source="one.txt").made == 2
    assert book("--lexicon", "words.json", "--subtitles", "out.srt", source="one.txt").made == 1
    heard, cues = listen("out.m4b"), pysubs2.load("out.srt")
    assert [(cue.text, text_of(heard.between(cue.start / 1000, cue.end / 1000))) for cue in cues] == [
        ("The sea came in.", "The sea came in."),
        ("A gull cried.", "A tern cried."),
    ]


def test_a_servers_voices_and_lexicon_count_by_their_content(book, spoil, tmp_path, monkeypatch):
    def record(hz):
        soundfile.write("voices/new.wav", voice_sample(hz, seconds=1.5 + hz / 8000), 24000)
        Path("voices/new.wav").replace("voices/me.wav")

    async def replaced_after_the_first_piece(self, options, preview=Server.preview, first=asyncio.Event()):  # noqa: B008
        if "flew" in options.text:
            await first.wait()
            record(400)
        shown = await preview(self, options)
        if "gull" in options.text:
            first.set()
        return shown

    Path("voices").mkdir()
    Path("words.json").write_text('{"gull": "tern"}')
    Path("one.txt").write_text("A gull cried.")
    record(400)
    with Daemon("--voices", tmp_path / "voices", "--lexicon", "words.json", compiled=False) as server:
        assert book("--voice", "me", source="one.txt", url=server.url).made == 1
        assert listen("out.m4b").runs == [(400, "A tern cried.")]
        assert record_of("A tern cried.")
        record(800)
        assert book("--voice", "me", source="one.txt", url=server.url).made == 1
        assert listen("out.m4b").runs == [(800, "A tern cried.")]
        with monkeypatch.context() as patch:
            patch.setattr(Server, "preview", replaced_after_the_first_piece)
            Path("two.txt").write_text("A gull cried.\n\nIt flew.")
            mixed = book("--voice", "me", source="two.txt", url=server.url)
        assert (mixed.status, "changed during the run" in mixed.told) == (1, True)
        spoil("gull", lambda pcm, _: record(1600) or pcm)
        run = book("--voice", "me", "--seed", 1, source="one.txt", url=server.url)
    assert (run.status, "changed during the run" in run.told, len(takes())) == (1, True, 2)


def test_a_run_waits_for_its_keys_limit_and_for_a_restart_but_not_for_ever(book, spoil, tones, monkeypatch):
    def kill(pcm, _):
        server.process.kill()
        server.process.wait()
        return pcm

    def restart(pcm, attempt):
        kill(pcm, attempt)
        server.process = subprocess.Popen(server.process.args, stderr=subprocess.DEVNULL)
        return pcm

    monkeypatch.setattr(making, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(speaking, "RETRY_SECONDS", 0.1)
    Path("keys.toml").write_text(f'[me]\nkey = "{"k" * 32}"\nconcurrent_requests = 1\n')
    with Daemon("--voices", tones, "--voice", "a", "--api_keys", "keys.toml", compiled=False) as server:
        spoil("gull", restart)
        run = book("--api_key", "k" * 32, url=server.url)
        assert (run.made, run.told.count("The server is away"), listen("out.m4b").text) == (5, 1, WHOLE)
        monkeypatch.setattr(engines, "RESTART_SECONDS", 0)
        spoil("sea", kill)
        run = book("--api_key", "k" * 32, "--redo", "the sea", url=server.url)
    assert (run.status, "did not come back" in run.told, listen("out.m4b").text) == (1, True, WHOLE)


def signalled(daemon, number):
    """The exit status of a run that gets this signal after its first piece."""
    with subprocess.Popen([*BOOK, "long.txt", "-o", "out.m4b", "--url", daemon.url]) as process:
        until(lambda: list(Path("out.m4b.work/pieces").glob("*.json")))
        process.send_signal(number)
    return process.returncode


def test_after_a_stop_or_a_kill_the_same_command_goes_on(book, daemon, capfd):
    text = long_book(40, "Go {}.")
    assert (signalled(daemon, signal.SIGTERM), Path("out.m4b").exists()) == (143, False)
    assert ("same command goes on" in capfd.readouterr().err, Path("out.m4b.work/partial").exists()) == (True, False)
    shutil.rmtree("out.m4b.work")
    assert (signalled(daemon, signal.SIGKILL), Path("out.m4b").exists()) == (-9, False)
    done = len(list(Path("out.m4b.work/pieces").glob("*.json")))
    assert (0 < done < 40, book(source="long.txt").made) == (True, 40 - done)
    assert listen("out.m4b").text == text


def test_enough_batch_work_is_in_flight_to_fill_the_batch(book, monkeypatch):
    speak, flying, most, full = Server.speak, [], [], asyncio.Event()

    async def counted(self, options, write):
        flying.append(options)
        most.append(len(flying))
        if len(flying) == 32:
            full.set()
        await asyncio.wait_for(full.wait(), 60)
        try:
            assert options.priority == "batch"
            return await speak(self, options, write)
        finally:
            flying.remove(options)

    monkeypatch.setattr(Server, "speak", counted)
    long_book(36, "Go {}.")
    assert (book(source="long.txt").made, max(most)) == (36, 2 * 16)


@pytest.mark.parametrize("bad", [lambda pcm: pcm[:12800], lambda pcm: bytes(len(pcm)), lambda _: b""])
def test_a_planted_bad_take_is_replaced(book, spoil, bad):
    requests = spoil("gull", lambda pcm, attempt: bad(pcm) if attempt == 1 else pcm)
    run = book()
    assert (run.made, "Doubtful" in run.told, listen("out.m4b").text) == (5, False, WHOLE)
    assert (book().made, [request.seed for request in requests]) == (0, [42, 43])


def test_the_best_of_three_bad_takes_is_kept_and_listed_with_its_time_until_it_is_redone(book, spoil):
    requests = spoil("gull", lambda pcm, attempt: pcm[: 6400 * {1: 2, 2: 5, 3: 3}.get(attempt, 99)])
    told, heard = book().told, listen("out.m4b")
    assert heard.text == WHOLE.replace("A gull cried twice.", "A gu")
    [second] = re.findall(r'0:00:(\d\d) chapter 2: "A gull cried twice." takes 0.7 s', told)
    assert "A gu" in text_of(heard.between(int(second), int(second) + 2))
    again = book()
    assert (again.made, "Doubtful pieces: 1" in again.told) == (0, True)
    redone = book("--redo", "gull cried")
    assert (redone.made, "Doubtful" in redone.told, listen("out.m4b").text) == (1, False, WHOLE)
    assert (book().made, [request.seed for request in requests]) == (0, [42, 43, 44, 45])


def test_redo_replaces_a_good_take_once_wherever_its_words_are_said(book, spoil):
    requests = spoil("Nobody", lambda pcm, attempt: pcm if attempt == 1 else pcm[:-6400])
    assert (book().made, book("--redo", "nobody saw").made, len(requests)) == (5, 1, 2)
    assert listen("out.m4b").text == WHOLE.replace("go.", "go")


def test_a_take_that_runs_away_is_stopped_and_listed(book, tones):
    subprocess.run([sys.executable, READBACK.parent / "faulty.py", "faulty"], check=True)
    Path("one.txt").write_text("Fine.\n\nUp 2^8.")
    run = book("--model", "faulty", "--voice", tones / "b.wav", "--no_compile", source="one.txt", url=None)
    assert (run.made, len(takes()), '"Up 2^8." ran on for 5 s' in run.told) == (2, 4, True)
    # Another model's takes are not used, even if the voice has the same content.
    assert book("--voice", "b", source="one.txt").made == 2


def test_verify_replaces_a_take_of_the_right_length_with_the_wrong_words(book, spoil):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    speech = soundfile.read(BUNDLED_FOLDER / "hazel.wav", dtype="int16")[0]
    Path("one.txt").write_text(OPENING)
    size = 4 * 24000
    spoil(OPENING, lambda _, attempt: (speech[-size:] if attempt == 1 else speech[:size]).tobytes())
    assert (book(source="one.txt").made, len(takes())) == (1, 1)
    run = book("--verify", "--whisper", "openai/whisper-tiny", source="one.txt")
    wrong, right = (take["heard"]["mismatch"] for take in json.loads(record_of(OPENING).read_text())["takes"])
    assert (run.made, "Doubtful" in run.told, wrong > 0.3, right) == (1, False, True, 0)


def test_a_piece_that_cannot_be_spoken_keeps_the_older_file_and_lets_the_others_finish(book, spoil, monkeypatch):
    def fail(pcm, attempt):
        if attempt <= 4:
            raise EngineError("It broke.") if attempt <= 3 else Unavailable("The worker died.")
        return pcm

    monkeypatch.setattr(making, "RETRY_SECONDS", (0,))
    requests = spoil("sea", fail)
    Path("out.m4b").write_bytes(b"older")
    run = book()
    assert (run.status, len(takes()), Path("out.m4b").read_bytes()) == (1, 4, b"older")
    assert 'Cannot speak "The sea came in, and then it left.": It broke.' in run.told
    assert (book().made, [request.seed for request in requests]) == (1, [42, 43, 44, 42, 42])
    assert listen("out.m4b").text == WHOLE


def test_lost_and_damaged_files_are_made_again(book):
    book()
    record_of("sea").with_suffix(".0.flac").unlink()
    os.truncate(record_of("Nobody").with_suffix(".0.flac"), 999)
    record_of("gull").write_text("{")
    assert (book().made, listen("out.m4b").text) == (3, WHOLE)


@pytest.mark.parametrize(("most_bytes", "place"), [(9_000, "out.m4b.work"), (90_000, "out.m4b")])
def test_a_full_disk_is_one_clear_error_and_loses_nothing(book, daemon, most_bytes, place):
    Path("out.m4b").write_bytes(b"older")
    done = subprocess.run(
        [*BOOK, "tides.txt", "-o", "out.m4b", "--url", daemon.url],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.splitlines()[-1]) == (
        1,
        f"workerpool: Cannot write to {place}: File too large.",
    )
    assert (Path("out.m4b").read_bytes(), "Traceback" in done.stderr) == (b"older", False)
    assert (book().status, listen("out.m4b").text) == (0, WHOLE)


def test_a_book_too_long_for_an_m4b_is_refused_before_it_is_spoken(book):
    Path("slow.txt").write_text("".join(f"Speaker 1: Go {number}. {'[pause 30s] ' * 100}\n\n" for number in range(80)))
    run = book("--speed", 0.25, source="slow.txt")
    assert (run.status, "an M4B holds 250" in run.told, Path("out.m4b.work").exists()) == (2, True, False)


def test_a_second_run_at_the_same_time_is_refused(book):
    with Store(Path("out.m4b")).locked():
        run = book()
    assert (run.status, "Another run is using out.m4b.work" in run.told, takes()) == (2, True, {})


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("partial", "mine", "is in the way"),
        ("book.json", "[]", "is in the way"),
        ("book.json", '{"format": 2}', "later"),
    ],
)
def test_a_folder_that_is_not_ours_to_use_is_left_alone(book, name, content, problem):
    Path("out.m4b.work").mkdir()
    Path("out.m4b.work", name).write_text(content)
    run = book()
    assert (run.status, problem in run.told) == (2, True)
    assert {file.name: file.read_text() for file in Path("out.m4b.work").iterdir()} == {name: content}


def test_a_work_folder_of_format_1_is_still_used(book):
    """Never make this fixture again: users have such folders."""
    shutil.copytree(FIXTURES / "book", ".", dirs_exist_ok=True)
    run = book("--voice", "b", source="tale.md", output="tale.m4b")
    assert (run.made, listen("tale.m4b").text) == (0, "Café. Go on.")


def test_the_key_is_as_documented(book):
    book("--chapters", 2)
    recipe = json.loads((file := record_of("gull")).read_text())["recipe"]
    assert (
        file.stem == hashlib.sha256(json.dumps(recipe, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]
    )


def test_chosen_chapters_never_replace_an_m4b_that_has_others(book):
    assert [book("--chapters", chosen).status for chosen in ("2", "2", "1-2")] == [0, 0, 0]
    run = book("--chapters", 2)
    assert (run.status, "'Chapter 1'" in run.told, listen("out.m4b").chapters) == (2, True, CHAPTERS)
    Path("out.m4b").rename("whole.m4b")
    assert (book("--chapters", 2).made, listen("out.m4b").chapters) == (0, CHAPTERS[1:])


def test_a_folder_of_mp3s_grows_chapter_by_chapter(book):
    assert (book("--chapters", 2, output="mp3/").made, book("--chapters", 1, output="mp3").made) == (3, 2)
    files = sorted(Path("mp3").iterdir())
    assert [(file.name, listen(file).text) for file in files] == [
        (f"0{number} {title}.mp3", text) for number, (title, text) in enumerate(CHAPTERS, 1)
    ]


def test_speakers_keep_their_voices_in_any_chapter_and_text_is_never_a_label(book):
    Path("play.md").write_text("# One\n\nAnn: Hi.\n\nBo: Yo.\n\n# Two\n\nBo: [2] is odd.\n\nAnn: Bye.\n")
    assert book("--voice", "b,c", "--chapters", 2, source="play.md").status == 0
    *_, (voice, text), last = listen("out.m4b").runs
    assert (voice, text.endswith("[2] is odd."), last) == (1600, True, (400, "Bye."))
    Path("play.txt").write_text("Speaker 1: Hi.\nSpeaker 2: Hi.\nSpeaker 3: Hi.\n")
    assert book("--voice", "b", source="play.txt", output="three.m4b").made == 3
    assert listen("three.m4b").runs[0] == (400, "Hi.")


def test_a_dry_run_lists_the_book_and_needs_no_model(book):
    run = book("--dry_run", "--model", "/nowhere", url=None)
    assert re.findall(r"(\d) +(\d+) +0:00:\d\d  (.*)", run.out) == [("1", "14", "Chapter 1"), ("2", "10", "Chapter 2")]
    assert ("licence" in run.out, "Making it takes" in run.out, [*Path().iterdir()]) == (
        True,
        True,
        [Path("tides.txt")],
    )


def test_a_terminal_shows_progress_and_a_dry_run_then_knows_the_speed(book, daemon):
    long_book(20, "This is line {} of a long tale.")
    ours, theirs = pty.openpty()
    command, shown = [*BOOK, "long.txt", "-o", "out.m4b", "--url", daemon.url], b""
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}):
        os.close(theirs)
        while b"Pieces:" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert re.search(rb"chapter 1/1 long.*0:0\d:\d\d made, 0:\d\d:\d\d left", shown)
    assert "at the last run's" in book("--dry_run", source="long.txt").out


@pytest.mark.parametrize(
    ("flags", "output", "advice"),
    [
        ([], None, "-o book.m4b"),
        ([], "out.mp3", "end 'out.mp3' in .m4b"),
        ([], "-", "in .m4b"),
        ([], "missing/out.m4b", "a folder that exists"),
        ([], "missing/mp3/", "can be made"),
        ([], "tides.txt/", "can be made"),
        (["--subtitles", "out.txt"], "out.m4b", ".srt or .vtt"),
        (["--seed", -1], "out.m4b", "fixed seed"),
        (["--voice", "nobody"], "out.m4b", "Unknown voice"),
        (["--lora", "french"], "out.m4b", "french"),
        (["--chapters", 3], "out.m4b", "within 1-2"),
        (["--redo", "whale"], "out.m4b", "no piece"),
        (["--workers", 2], "out.m4b", "drop --url"),
        (["--whisper", "x"], "out.m4b", "--verify"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(book, flags, output, advice):
    run = book(*flags, output=output)
    assert (run.status, len(run.told.splitlines()), advice in run.told) == (2, 1, True), run.told
    assert [*Path().iterdir()] == [Path("tides.txt")]
