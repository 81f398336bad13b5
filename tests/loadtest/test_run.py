"""Whole runs, through real sockets."""

import asyncio
import json
import re
import subprocess
import sys
import threading

import pytest
import soundfile

from tests.http.stage import FRAME, Stage
from tests.playground.browser import chromium, overflows, visiting
from tests.support import READBACK, free_port, heard, until
from workerpool.errors import SetupError
from workerpool.loadtest import LoadSettings, run
from workerpool.loadtest.client import Record, poisson_arrivals
from workerpool.messages import Audio, Job

MARKUP = '"><img src=x onerror=alert(1)> [bold]'


def measure(server, folder, api_key=None, **flags) -> tuple[int, dict]:
    load = LoadSettings(url=server.url, json=str(folder / "out.json"), **flags)
    status = asyncio.run(run(load, server.url, api_key, None))
    return status, json.loads((folder / "out.json").read_text())


@pytest.fixture
def records(monkeypatch) -> list[Record]:
    """The client's records, while it is still filling them in."""
    made = []

    def record(*args, **fields):
        made.append(Record(*args, **fields))
        return made[-1]

    monkeypatch.setattr("workerpool.loadtest.client.Record", record)
    return made


def test_the_command_starts_a_server_and_keeps_everything_but_the_key(tmp_path):
    flags = ["--test", "--model", READBACK, "--no_compile", "--concurrent", "2", "--api_key", "open-sesame"]
    files = ["--json", "new/out.json", "--report", "new/out.html", "--save", "audio"]
    command = [sys.executable, "-m", "workerpool", *flags, *files]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    data, page = ((tmp_path / "new" / name).read_text() for name in ("out.json", "out.html"))
    assert "sesame" not in data + page + done.stdout + done.stderr
    assert "2 at once: 0 of 2 finished" in done.stderr
    for heading in ("Completed", "Errors", "Wall s", "Audio s/s", "Req/s", "RTF", "Speed-up", "p95", "Stalls"):
        assert heading in done.stdout
        assert heading in page
    assert "--no_compile" in page
    assert "None" not in page, "a flag that is left to the model or the machine is not shown"
    sentence = re.search("This server held .*", done.stdout)[0]
    assert done.stdout.index(sentence) < done.stdout.index("Completed")
    assert page.index(sentence) < page.index("Best throughput")

    _, pair = json.loads(data)["rungs"]
    assert pair["audio_seconds"] == pytest.approx(2 * 40 / 7.5)
    assert len({record["text"] for record in pair["records"]}) == 2
    for index, record in enumerate(pair["records"]):
        [(_, said)] = heard((tmp_path / "audio" / "concurrent-2" / f"{index:03}.wav").read_bytes())
        assert said.strip() == record["text"][:39].strip()
        assert 0 <= record["queue_seconds"] + record["prefill_seconds"] <= record["chunks"][0][0] + 0.002


def test_a_given_text_is_spoken_to_its_end_at_poisson_arrivals(daemon, tmp_path):
    text = "This is longer than the standard forty frames."
    status, results = measure(daemon, tmp_path, text=text, rate=20, arrivals=3, save=str(tmp_path))
    alone, open_loop = results["rungs"]
    assert (status, alone["requests"], open_loop["completed"], open_loop["rate"]) == (0, 1, 3, 20)
    for record, due in zip(open_loop["records"], poisson_arrivals(20, 3), strict=True):
        assert record["sent"] >= due - 0.002
    assert heard((tmp_path / "rate-20" / "002.wav").read_bytes()) == [("a", text)]


@pytest.mark.parametrize(
    ("priority", "sent"), [(None, (True, False)), ("live", (True, True)), ("batch", (False, False))]
)
def test_the_priority_reaches_the_server(priority, sent, tmp_path):
    with Stage(prompted=False) as stage:
        assert measure(stage, tmp_path, concurrent=2, priority=priority)[0] == 0
    _, *jobs = (command for command in stage.commands if isinstance(command, Job))
    assert [(job.listener, job.live) for job in jobs] == [sent] * 3


def test_more_requests_than_a_client_pools_by_default_are_open_at_once(tmp_path):
    with Stage(batch_per_worker=128) as stage:

        def worker():
            for count in 1, 1, 120:
                for job in [stage.job() for _ in range(count)]:
                    stage.begin(job)
                    stage.end(job)

        threading.Thread(target=worker, daemon=True).start()
        status, results = measure(stage, tmp_path, rate=100_000, arrivals=120)
    assert (status, results["rungs"][1]["completed"]) == (0, 120)


def test_faults_fail_the_run_and_show_in_a_report_that_keeps_text_as_text(records, tmp_path, capsys):
    with Stage() as stage:

        def worker():
            for begun, ending in enumerate(["stop", "stop", "length", "stop"], 1):
                stage.begin(job := stage.job())
                until(lambda begun=begun: sum(bool(record.chunks) for record in records) == begun)
                threading.Event().wait(0.6)  # Longer than a frame lasts.
                stage.say(Audio(job.id, FRAME))
                stage.end(job, ending)

        threading.Thread(target=worker, daemon=True).start()
        flags = {"text": MARKUP, "buffer_ms": 0, "report": str(tmp_path / "out.html"), "save": str(tmp_path)}
        status, results = measure(stage, tmp_path, concurrent=2, **flags)
        assert all(command.listener for command in stage.commands if isinstance(command, Job))
    alone, pair = results["rungs"]
    assert (status, pair["completed"], pair["errors"], alone["stalls"], alone["listeners_held"]) == (1, 1, 1, 1, 0)
    assert "1 failed. The stream was cut." in capsys.readouterr().out
    assert soundfile.info(tmp_path / "concurrent-1" / "000.wav").frames == 6400

    url, phone = (tmp_path / "out.html").as_uri(), {"width": 320, "height": 640}
    with chromium() as browser, visiting(browser, url, viewport=phone) as page:
        assert page.locator(".request").count() == 3
        assert page.locator("rect.failed").count() == 1
        assert page.locator("rect.stall").count() == alone["stalls"] + pair["stalls"]
        assert page.locator("img").count() == 0
        assert f"--text {MARKUP}" in page.inner_text("dl")
        assert not overflows(page)


def test_a_wrong_key_address_or_text_is_named(tmp_path):
    with Stage(prompted=False, api_key="right") as stage:
        for url, key, text, complaint in (
            (stage.url, "wrong", None, "401.*--api_key"),
            (stage.url, "right", "?!", "nothing to say"),
            (stage.url + "/tts", "right", None, "not a workerpool server"),
            (stage.url.replace("//", "//me:right@"), None, None, "address alone"),
            (f"127.0.0.1:{free_port()}", None, None, "No server answers"),
            ("http://", None, None, "such as http"),
        ):
            with pytest.raises(SetupError, match=complaint):
                asyncio.run(run(LoadSettings(text=text), url, key, None))
        assert measure(stage, tmp_path, "right", concurrent=1)[0] == 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"report": "."}, "--report.*is a folder"),
        ({"json": "file/out.json"}, "--json.*is a file"),
        ({"save": "file"}, "--save.*is a file"),
        ({"json": "out", "report": "./out"}, "same file"),
        ({"arrivals": 5}, "needs --rate"),
        ({"listeners": True, "rate": 1}, "different tests"),
        ({"listeners": True, "max_seconds": 29}, "must hear 30 s"),
        ({"text": " "}, "empty"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(flags, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=complaint):
        LoadSettings(**flags)
