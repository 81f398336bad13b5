"""Each protocol says the exact text in the right voice, on real workers of both model families."""

import pytest
from wyoming.audio import AudioStart
from wyoming.info import Describe, Info
from wyoming.tts import Synthesize, SynthesizeVoice

from tests.http.socket_client import CLOSE, COMMIT, Client, audio, config, events, kinds, text
from tests.http.sound import runs, said
from tests.session.clients import WyomingClient, cancel, create, payload, realtime, responses, streamed, types, update
from tests.support import READBACK, REALTIME_READBACK, REALTIME_VOICES, Daemon, free_port, until

LONG = "This goes on and on for quite a while. " * 200
TENTH = bytes(4800)


@pytest.fixture(scope="module", params=[READBACK, REALTIME_READBACK], ids=["long-form", "realtime"])
def server(request, tones):
    """The default voice is heard as `a`, and `other` as `b`."""
    folder, default, other = (tones, "a", "b") if request.param == READBACK else (REALTIME_VOICES, "hz200", "hz400")
    port = free_port()
    with Daemon("--voices", folder, "--voice", default, "--wyoming_port", port, model=request.param) as daemon:
        daemon.default, daemon.other, daemon.wyoming = default, other, port
        yield daemon


def heard(pcm):
    """Some models leave no space between two sentences."""
    return [(voice, words.replace(" ", "")) for voice, words in runs(pcm)]


def test_a_last_sentence_is_spoken_with_nothing_after_it(server):
    with Client(server) as client:
        client.send(config(), text("We open at nine."))
        assert runs(audio(client.until("audio.done"))) == [("a", "We open at nine.")]
        client.send(text(" Come by"), COMMIT, CLOSE)
        rest = list(client)
        assert (runs(audio(rest)), client.socket.close_code) == ([("a", "Come by")], 1000)
    assert kinds(rest)[-2:] == ["input.committed", "session.done"]
    assert events(rest, "input.committed")[0]["segment_sentences"] == 2


def test_realtime_reads_each_response_in_its_voice(server):
    with realtime(server) as client:
        client.send(update(), create("Hi. It is 3.50.", None, 1), create("😀", None, 2), create("Bye", server.other, 3))
        client.send(update(voice=server.other, format={"type": "audio/pcmu"}), create("By phone.", None, 4))
        ended = responses(client, 4)
    assert [(context, response["status"]) for context, response in ended.items()] == [
        (context, "completed") for context in (1, 2, 3, 4)
    ]
    assert (heard(ended[1]["pcm"]), runs(ended[3]["pcm"])) == ([("a", "Hi.Itis3.50.")], [("b", "Bye")])
    assert ended[2]["pcm"] == TENTH
    assert said(ended[4]["pcm"], "mulaw") == "By phone."


def test_realtime_is_interrupted_and_goes_on(server):
    with realtime(server) as client:
        client.send(create(LONG, None, 1), create("Never.", None, 2))
        items = client.until("response.output_audio.delta")
        while len(events(items, "response.created")) < 2:
            items += client.until("response.created")
        first, second = events(items, "response.created")
        client.send(cancel(second), cancel(first), create("Go on.", None, 3))
        ended = responses(client, 3)
    assert [response["status"] for response in ended.values()] == ["cancelled", "cancelled", "completed"]
    assert (ended[2]["pcm"], runs(ended[3]["pcm"])) == (b"", [("a", "Go on.")])


def test_wyoming_lists_the_voices_with_the_default_first(server):
    with WyomingClient(server.wyoming) as client:
        client.send(Describe())
        [program] = Info.from_event(client.until("info")[0]).tts
    names = [voice.name for voice in program.voices]
    assert (program.supports_synthesize_streaming, names[0]) == (True, server.default)
    assert sorted(names) == sorted(voice["id"] for voice in server.call("/v1/audio/voices").json["voices"])
    assert "en" in program.voices[0].languages


def test_wyoming_whole(server):
    with WyomingClient(server.wyoming) as client:
        client.send(Synthesize("The door is open. Shut it", SynthesizeVoice(server.other, "en")), Synthesize("* * *"))
        speech, silence = client.until("audio-stop"), client.until("audio-stop")
    assert types(speech) == types(silence) == ["audio-start", "audio-chunk", "audio-stop"]
    assert AudioStart.from_event(speech[0]) == AudioStart(24000, 2, 1)
    assert (heard(payload(speech)), payload(silence)) == ([("b", "Thedoorisopen.Shutit")], TENTH)


def test_wyoming_streamed_speaks_before_the_stop_and_says_each_word_once(server):
    start, first, *rest = streamed("It is on. It co", "sts 3.", "50 now", voice=server.other)
    with WyomingClient(server.wyoming) as client:
        client.send(start, first)
        seen = client.until("audio-chunk")
        client.send(*rest)
        seen += client.until("synthesize-stopped")
    assert types(seen) == ["audio-start", "audio-chunk", "audio-stop", "synthesize-stopped"]
    assert heard(payload(seen)) == [("b", "Itison.Itcosts3.50now")]


def test_wyoming_is_interrupted_by_a_hang_up(server):
    before = server.health()["total_processed"]
    with WyomingClient(server.wyoming) as client:
        client.send(Synthesize(LONG))
        client.until("audio-chunk")
    with WyomingClient(server.wyoming) as client:
        client.send(Synthesize("Go on."))
        assert runs(payload(client.until("audio-stop"))) == [("a", "Go on.")]
    until(lambda: (health := server.health())["active"] + health["queue_size"] == 0)
    assert server.health()["total_processed"] - before < 100
