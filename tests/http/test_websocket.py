import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.http.socket_client import CANCEL, COMMIT, DONE, Client, audio, config, converse, events, kinds, text
from tests.http.sound import runs, said
from tests.http.stage import FRAME, Stage, problem
from workerpool.messages import Failed


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["Dr. Lee", "3.50", "go.", "Up", "why?", "No!", "a,", "ठीक।", "é\n"]), min_size=1, max_size=8
    ),
    st.sets(st.integers(0, 60)),
)
def test_any_pieces_give_each_word_once_in_order(daemon, words, cuts):
    whole = " ".join(words)
    pieces = [whole[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    items = converse(daemon, config(), *map(text, pieces), DONE)
    assert said(audio(items), "pcm").split() == whole.split()
    count = items[-1]["total_sentences"]
    assert kinds(items) == ["audio.start", "audio", "audio.done"] * count + ["session.done"]
    assert [start["sentence_index"] for start in events(items, "audio.start")] == list(range(count))


def test_a_sentence_is_spoken_as_soon_as_it_is_complete(daemon):
    with Client(daemon) as client:
        client.send(config(session={"voice": "b"}), *map(text, "Dr. Lee paid 3.50. 好。And"))
        first, second = client.until("audio.done"), client.until("audio.done")
        assert (runs(audio(first)), runs(audio(second))) == ([("b", "Dr. Lee paid 3.50.")], [("b", "好.")])
        assert (first[0]["format"], first[0]["sample_rate"]) == ("pcm", 24000)
        assert (first[-1]["total_bytes"], first[-1]["finish_reason"]) == (len(audio(first)), "stop")
        client.send(text(" so. ..."), DONE)
        rest = list(client)
        assert said(audio(rest), "pcm").startswith("And so.")
        assert rest[-1] == {"type": "session.done", "total_sentences": 3, "finish_reason": "stop"}
        assert client.socket.close_code == 1000


@pytest.mark.parametrize(
    ("voice", "one", "two", "expected"),
    [
        (["b", "c"], "Speaker 2", "Speaker 1", "cbc"),
        (["b", "c"], "Speaker 0", "Speaker 1", "bcb"),
        (["b", "c"], "Speaker 1", "Speaker 3", "bcb"),
        ({"Ann": "d", "The Fox": "b"}, "The Fox", "Ann", "bdb"),
        (None, "Speaker 1", "Speaker 2", "a?a"),
        ("b", "Speaker 1", "Speaker 2", "b?b"),  # A bundled voice is none of the tones.
    ],
)
def test_a_speaker_keeps_a_voice_across_sentences(daemon, voice, one, two, expected):
    script = f"{one}: Hi. So.\n{two}: No. Go.\n{one}: Up."
    items = converse(daemon, config(voice=voice), text(script), DONE)
    assert runs(audio(items)) == list(zip(expected, ["Hi. So.", "No. Go.", "Up."], strict=True))


@pytest.mark.parametrize(("one", "two"), [(1, 0), (3, 1), (2, 3)])
def test_a_label_that_changes_a_voice_already_heard_is_an_error(daemon, one, two):
    items = converse(daemon, config(voice=["b", "c"]), text(f"Speaker {one}: Hi.\nSpeaker {two}: No."), DONE)
    [error] = events(items, "error")
    assert (said(audio(items), "pcm"), error["message"].startswith(f"Speaker {two} changes")) == ("Hi.", True)


@pytest.mark.parametrize("rest", ["Finn: No.", "Mara: No.", "Speaker 1: No.", "No."])
def test_a_name_below_a_title_is_read_as_on_tts(daemon, rest):
    script = f"Tides.\nMara: Hi. So.\n{rest}"
    items = converse(daemon, config(voice=["b", "c"]), *map(text, script), DONE)
    assert runs(audio(items)) == runs(daemon.tts(script, voice=["b", "c"], format="pcm").body)


def test_a_name_waits_only_so_long_for_a_second_one(daemon):
    with Client(daemon) as client:
        client.send(config(voice=["b", "c"]), text("Tides.\nMara: Hi.\n"))
        assert said(audio(client.until("audio.done") + client.until("audio.done")), "pcm") == "Tides. Mara: Hi."
        client.send(text("Finn: No."), DONE)
        [error] = events(list(client), "error")
        assert "'Mara' (1), 'Finn' (1)" in error["message"]


CAST = {"Host": "b", "Guest": "c"}


@pytest.mark.parametrize(
    ("voice", "script", "expected"),
    [
        (["b", "c"], "Ingredients:\nFlour: 200 g.", [("b", "Ingredients Flour 200 g")]),
        (["b", "c", "d"], "To do:\nEggs: 2.\n[2] Go.", [("b", "To do Eggs 2"), ("c", "Go")]),
        (["b", "c"], "1: Mix.\nSpeaker 1: So.\n2: Bake.", [("b", "1 Mix So 2 Bake")]),
        ("b", "Speaker 2: Hi.\n[1] A note.", [("b", "Hi 1 A note")]),
        (CAST, "Host: Read the sign. Guest: parking only.", [("b", "Read the sign Guest parking only")]),
        (["b", "c"], "[S1]\nHello.\n[S2]\nHi.\n[S1]", [("b", "Hello"), ("c", "Hi")]),
        (CAST, "Guest: [pause 0s]\nHello.\n**Host**:\nHi.\nGuest:", [("c", "Hello"), ("b", "Hi")]),
    ],
)
def test_labels_are_never_spoken_and_all_else_is(daemon, voice, script, expected):
    items = converse(daemon, config(voice=voice), text(script), DONE)
    assert events(items, "error") == []
    assert [(who, " ".join(re.findall(r"\w+", words))) for who, words in runs(audio(items))] == expected


@pytest.mark.parametrize("incremental", [False, True])  # This model cannot take pieces.
def test_a_commit_ends_a_reply_and_the_next_has_its_own_config(daemon, incremental):
    with Client(daemon) as client:
        client.send(config(voice=["b", "c"], incremental=incremental), text("Speaker 2: One. It is 3."), COMMIT)
        client.send(text("50 more"), COMMIT, COMMIT, config(voice="d"), text("Last"), COMMIT)
        replies = [client.until("input.committed") for _ in range(4)]
        client.send(DONE)
        assert list(client) == [{"type": "session.done", "total_sentences": 4, "finish_reason": "stop"}]
    heard = [runs(pcm) if (pcm := audio(reply)) else [] for reply in replies]
    assert heard == [[("c", "One. It is 3.")], [("b", "50 more")], [], [("d", "Last")]]
    counts = [
        [reply[-1][name] for name in ("segment_index", "segment_sentences", "total_sentences")] for reply in replies
    ]
    assert counts == [[0, 2, 2], [1, 1, 3], [2, 0, 3], [3, 1, 4]]


def test_a_pause_after_the_last_sentence_is_kept(daemon):
    plain, paused = (converse(daemon, config(), text(script), DONE) for script in ("Bye.", "Bye. [pause 0.5s]"))
    assert audio(paused) == audio(plain) + bytes(24000)
    assert paused[-1]["finish_reason"] == "stop"
    assert audio(converse(daemon, config(), text("Bye. [pause 0s]"), DONE)) == audio(plain)
    assert events(converse(daemon, config(), text("Bye. [pause 99s]"), DONE), "error")


def test_without_normalizing_markup_is_read_as_typed(daemon):
    items = converse(daemon, config(normalize=False), text("A <b>$x$</b>."), DONE)
    assert said(audio(items), "pcm") == "A <b>$x$</b>."


def test_names_take_a_lists_voices_in_order(daemon):
    items = converse(daemon, config(voice=["b", "c"]), text("Ann: Hi.\n**Bo (sadly):** No.\nAnn: Up."), DONE)
    assert runs(audio(items)) == [("b", "Hi."), ("c", "No."), ("b", "Up.")]


def test_another_format(daemon):
    assert said(audio(converse(daemon, config(response_format="mp3"), text("To the end"), DONE)), "mp3") == "To the end"


def test_the_next_sentence_is_made_meanwhile_and_cancel_drops_both():
    with Stage() as stage, Client(stage) as client:
        client.send(config(), text("One. Two. Three. Fo"), DONE)
        stage.begin(first := stage.job())
        stage.begin(second := stage.job())
        client.until("audio")
        client.send(CANCEL)
        assert kinds(client.until("audio.cancelled")) == ["audio.cancelled"]
        stage.await_cancel(first)
        stage.await_cancel(second)
        client.send(text("Again."), DONE)
        stage.begin(again := stage.job())
        stage.end(again)
        assert again.turns[0].text == "Again."
        assert kinds(client) == ["audio.start", "audio", "audio.done", "session.done"]


def test_a_hang_up_frees_the_slot():
    with Stage() as stage:
        with Client(stage) as client:
            client.send(config(), text("One. Two"))
            job = stage.job()
        stage.await_cancel(job)


@pytest.mark.parametrize(("fault", "code"), [("failed", "engine_error"), ("length", "cut_speech")])
def test_a_failed_sentence_ends_its_reply_and_the_next_reply_is_spoken(fault, code):
    with Stage() as stage, Client(stage) as client:
        client.send(config(), text("One. Two. Three. "))
        stage.begin(one := stage.job())
        stage.begin(two := stage.job())
        client.until("audio")
        stage.say(Failed(one.id, "It broke.")) if fault == "failed" else stage.end(one, fault)
        error, done = client.until("audio.done")
        stage.await_cancel(two)
        client.send(text("Four. "), COMMIT, text("Next."), DONE)
        stage.begin(following := stage.job())
        stage.end(following)
        rest = list(client)
    assert (error["sentence_index"], error["error"]["code"], done["finish_reason"]) == (0, code, "error")
    assert kinds(rest) == ["input.committed", "audio.start", "audio", "audio.done", "session.done"]
    assert (following.turns[0].text, rest[-1]["finish_reason"], audio(rest)) == ("Next.", "error", FRAME)


def test_a_sentence_that_finds_the_queue_full_asks_again_in_its_turn():
    with Stage(batch_per_worker=1, max_queue=0) as stage, Client(stage) as client, Client(stage) as other:
        other.send(config(), text("Other."), DONE)
        stage.job()
        client.send(config(), text("One. Two."), DONE)
        stage.begin(first := stage.job())
        client.until("audio")
        client.send("nonsense")  # The answer shows that the server has had its turn.
        client.until("error")
        stage.end(first)
        stage.begin(second := stage.job())
        stage.end(second)
        assert list(client)[-1]["finish_reason"] == "stop"


def test_a_drain_finishes_begun_text_and_closes_idle_sockets(monkeypatch):
    monkeypatch.setattr("workerpool.session.conversation.IDLE_SECONDS", 120)
    with Stage(prompted=False) as stage, Client(stage) as talking, Client(stage) as idle:
        talking.send(config(), text("One. Tw"))
        talking.until("audio.done")
        stage.drain()
        assert ([item["error"]["code"] for item in idle], idle.socket.close_code) == (["unavailable"], 1001)
        talking.send(text("o. Three."), DONE)
        assert list(talking)[-1] == {"type": "session.done", "total_sentences": 3, "finish_reason": "stop"}


def test_bad_messages():
    with Stage(prompted=False) as stage:
        skipped = converse(stage, config(), "{", "[]", {"type": "x"}, text(5), text("Hi"), config(), DONE)
        assert (len(events(skipped, "error")), skipped[-1]["total_sentences"]) == (5, 1)
        for messages, param in [
            ([text("Hi.")], "type"),
            ([config(voice="nobody")], "voice"),
            ([config(response_format="x")], "response_format"),
            ([config(incremental="yes")], "incremental"),
            ([config(session={"incremental": 1})], "incremental"),
            ([COMMIT], "type"),
            ([config(), text("a" * (2**20 + 1))], "text"),
        ]:
            [error] = converse(stage, *messages)
            assert error["error"]["param"] == param
        assert "WebSocket" in problem(stage.call("/v1/audio/speech/stream"), 400)["message"]
        with Client(stage) as silent:
            stage.set_client_timeout(0.2)
            silent.send(config())
            [error] = silent
        assert (error["error"]["param"], "No message came" in error["message"]) == (None, True)
