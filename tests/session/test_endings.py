"""How a reply ends: by `session.close`, a quiet spell, a failure or a limit."""

import time

import pytest

from tests.http.socket_client import CANCEL, CLOSE, COMMIT, DONE, Client, audio, config, converse, events, kinds, text
from tests.http.stage import FRAME, Stage
from tests.pool.puppets import ONE_SPEAKER
from workerpool.messages import Append, Job
from workerpool.text import SentenceStream


@pytest.fixture
def stage():
    with Stage(prompted=False, capabilities=ONE_SPEAKER) as running:
        yield running


def spoken(items):
    return [start["sentence_text"] for start in events(items, "audio.start")]


def test_a_close_finishes_what_is_committed_and_drops_the_rest(stage):
    items = converse(stage, config(), text("One"), COMMIT, text("Tw"), CLOSE)
    assert (spoken(items), kinds(items)[-2:]) == (["One"], ["input.committed", "session.done"])
    assert spoken(converse(stage, config(), text("One"), DONE, CLOSE)) == ["One"]
    assert kinds(converse(stage, CLOSE)) == ["session.done"]


COMPLETE = ["Hi.", "Is it 5?", "No.", 'He said "Stop!"', "**Done.**", "Well...", "It is $5 today.", "So am I.", "Go! "]
OPEN = ["Hi", "It is 3.", "Ask Dr.", "Ask J.", "At 9 p.m.", "Nuts, etc.", "Go,", "See [this one.", '[{"text": "Hi.']


@pytest.mark.parametrize("voice", [None, ["a", "b"]])
@pytest.mark.parametrize("written", COMPLETE + OPEN)
def test_what_looks_like_a_complete_sentence(written, voice):
    stream = SentenceStream(voice)
    sentences = [sentence for character in written for sentence in stream.feed(character)]
    if stream.looks_complete:
        sentences += stream.end_sentence()
        assert not stream.looks_complete
    assert sentences == ([written.strip()] if written in COMPLETE else [])


def test_the_line_goes_on_after_a_quiet_spell(stage):
    with Client(stage) as client:
        client.send(config(voice={"Host": "ivy", "Guest": "oak"}), text("Host: Read the sign."))
        client.until("audio.done")
        client.send(text(" Guest: parking only."), DONE)
        list(client)
    assert [job.voices[0].name for job in stage.commands if isinstance(job, Job)] == ["ivy", "ivy"]


def test_a_number_waits_and_an_incremental_reply_stays_open(stage, monkeypatch):
    monkeypatch.setattr("workerpool.session.by_sentence.QUIET_SECONDS", 0.01)
    with Client(stage) as number, Client(stage) as incremental:
        number.send(config(), text("It is 3."))
        incremental.send(config(incremental=True), text("We are open."))
        incremental.until("audio")
        time.sleep(0.2)  # Past the quiet spell.
        assert not any(command.final for command in stage.commands if isinstance(command, Job | Append))
        number.send(text("50."), DONE)
        assert spoken(list(number)) == ["It is 3.50."]


@pytest.mark.parametrize("later", [["Lost.\n", "Next.\n"], ["Lo", "st.\r\nNext.\n"]])
def test_a_client_that_never_commits_is_heard_again_on_the_line_after_a_failure(stage, later):
    with Client(stage) as client:
        client.send(config(), text("[pause 99s] Bad.\n"))
        client.until("audio.done")
        client.send(text("[pause 99s] Worse. "))
        assert kinds(client.until("audio.done")) == ["audio.start", "error", "audio.done"]
        client.send(*map(text, later), DONE)
        assert spoken(list(client)) == ["Next."]


def test_once_a_client_commits_a_failure_lasts_until_its_next_commit(stage):
    with Client(stage) as client:
        client.send(config(), COMMIT, text("[pause 99s] Bad.\n"))
        client.until("audio.done")
        client.send(text("Lost.\n"), COMMIT, text("Next."), DONE)
        assert spoken(list(client)) == ["Next."]


def test_the_options_of_waiting_replies_are_limited():
    large = config(lexicon={f"word{number}": "said " * 20 for number in range(1000)})
    with Stage() as stage, Client(stage) as client:
        client.send(large, *[text("Hi."), COMMIT] * 20, "not JSON")
        assert "JSON" in client.until("error")[-1]["message"]
        client.send(*[large, text("Hi."), COMMIT] * 10, CANCEL, DONE)
        assert [event["error"]["code"] for event in events(client, "error")] == ["too_large"]


@pytest.mark.parametrize("pause", ["[pause 1s]", '<break time="1s"/>', "[pause 0.5s] [pause 500ms]"])
def test_a_pause_before_a_name_inside_a_line_is_silence_and_changes_no_voice(stage, pause):
    line = f"Host: Read it. {pause} Guest: parking only."
    items = converse(stage, config(voice={"Host": "ivy", "Guest": "oak"}), text(line), DONE)
    jobs = [(job.voices[0].name, job.turns[0].text) for job in stage.commands if isinstance(job, Job)]
    assert jobs == [("ivy", "Read it."), ("ivy", "Guest, parking only.")]
    assert audio(items) == FRAME + bytes(48_000) + FRAME
