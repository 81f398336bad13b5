"""No cut speech passes for whole, on a checkpoint that ends at `~` and runs away with a `^`."""

import http.client
import json
import re
import subprocess
import sys

import pytest

from tests.http.stage import ask, problem
from tests.support import FIXTURES, Daemon, heard
from workerpool import EngineError, TTSServer
from workerpool.cli import main

REST = "And this goes on for a good while longer than the first."
# The second passage of each fails.
TOO_SOON = f"One. [pause 0.1s] Private.~\nSpeaker 1: {REST}\nSpeaker 2: {REST}"
RUNS_AWAY = "One. [pause 0.1s] Private^ [pause 0.1s] Three."
NAMED = r"Passage 2 \('Private"

each_fault = pytest.mark.parametrize("text", [TOO_SOON, RUNS_AWAY], ids=["too soon", "runs away"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    subprocess.run([sys.executable, "-B", FIXTURES / "readback" / "faulty.py", folder], check=True, timeout=120)
    return folder


@pytest.fixture(scope="module")
def faulty(checkpoint, tones):
    with Daemon("--voices", tones, "--voice", "a", "--ddpm_steps", 1, model=checkpoint) as running:
        yield running


@pytest.fixture(scope="module")
def server(checkpoint):
    with TTSServer(model_path=checkpoint, ddpm_steps=1, compile_model=False) as running:
        yield running


def retakes(daemon):
    return float(re.search(rb"\nworkerpool_retakes_total (\S+)", daemon.call("/metrics").body)[1])


def aborted_body(connection):
    response = connection.getresponse()
    assert response.status == 200
    with pytest.raises(http.client.IncompleteRead) as raised:
        response.read()
    return raised.value.partial


@each_fault
def test_a_whole_reply_is_tried_three_times_and_then_is_an_error(faulty, text):
    before = retakes(faulty)
    error = problem(reply := faulty.tts(text), 500)
    assert (error["code"], reply.headers["x-should-retry"]) == ("cut_speech", "false")
    assert re.match(NAMED, error["message"])
    assert retakes(faulty) == before + 2
    assert "Passage 2" in faulty.log
    assert "Private" not in faulty.log


@each_fault
def test_a_stream_is_aborted(faulty, text):
    assert aborted_body(ask(faulty, text=text, stream=True, format="pcm"))


@each_fault
def test_openais_events_end_in_the_error(faulty, text):
    body = aborted_body(ask(faulty, "/v1/audio/speech", input=text, stream_format="sse"))
    assert b"speech.audio.done" not in body
    assert re.match(NAMED, json.loads(body.rpartition(b"data: ")[2])["error"]["message"])


def test_openais_audio_is_aborted_or_refused(faulty):
    assert aborted_body(ask(faulty, "/v1/audio/speech", input=TOO_SOON))
    whole = faulty.call("/v1/audio/speech", {"input": TOO_SOON, "stream": False})
    assert re.match(NAMED, problem(whole, 500)["message"])


@pytest.mark.parametrize(("unsaid", "status"), [(20, 200), (24, 500)])
def test_a_turn_with_no_end_mark_needs_a_frame_for_three_letters(faulty, unsaid, status):
    """It makes ten frames, with the space before the turn."""
    assert faulty.tts("abcdefghi~" + "x" * unsaid).status == status


def test_the_callers_own_choices_end_cleanly(faulty):
    as_typed = faulty.tts(f"One.~ {REST}", normalize=False)
    assert (as_typed.headers["X-Finish-Reason"], heard(as_typed.body)) == ("stop", [("a", "One.")])
    for stream in False, True:
        assert len(faulty.tts("Hi^", max_seconds=2, stream=stream, format="pcm").body) == 2 * 48_000


@each_fault
def test_python_raises(server, text):
    request = server.submit(text)
    for wait in lambda: request.result(120), lambda: list(server.stream(text)):
        with pytest.raises(EngineError, match=NAMED) as raised:
            wait()
        assert not raised.value.retryable
    assert (request.audio, request.finish_reason) == (None, None)


@pytest.mark.parametrize(("text", "remote"), [(TOO_SOON, False), (RUNS_AWAY, True)], ids=["here", "on a server"])
def test_say_fails_and_subtitles_nothing_that_was_not_said(faulty, checkpoint, text, remote, tmp_path, capsys):
    subtitles = tmp_path / "out.srt"
    source = ("--url", faulty.url) if remote else ("--model", checkpoint)
    assert main(list(map(str, ["say", text, "-o", tmp_path / "out.wav", "--subtitles", subtitles, *source]))) == 1
    assert re.search(NAMED, capsys.readouterr().err)
    assert not subtitles.exists() or not re.search("longer|Three", subtitles.read_text())
