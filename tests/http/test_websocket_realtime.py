"""Incremental replies on real workers of the Realtime model."""

import random

import numpy as np
import pytest

from tests.http.socket_client import COMMIT, DONE, Client, audio, config, converse, kinds, text
from tests.http.sound import runs
from tests.support import REALTIME_READBACK, REALTIME_VOICES, Daemon
from tools import parity_cases

VOICES = ["hz200", "hz400"]
SCRIPT = (
    "[pause 0.3s]\n**Speaker 2:** A *fine* [map](https://x.example). [pause 0.5s] So “it” is.\r\nSpeaker 1:\n- Yes 😀"
)


@pytest.fixture(scope="module")
def readback():
    with Daemon("--voices", REALTIME_VOICES, "--voice", VOICES[0], model=REALTIME_READBACK) as running:
        yield running


def in_pieces(whole, seed):
    rng, at = random.Random(seed), 0
    while at < len(whole):
        yield text(whole[at : (at := at + rng.randint(1, 9))])


def spoken(daemon, whole, cuts=0, **options):
    items = converse(daemon, config(incremental=True, **options), *in_pieces(whole, cuts), DONE)
    assert kinds(items) == ["audio.start", "audio", "audio.done", "session.done"]
    assert items[-2]["total_bytes"] == len(audio(items))
    return audio(items)


def assert_same_audio(pcm, reply):
    """Frames are decoded in groups that depend on timing, which can round a sample the other way."""
    assert (reply.status, len(pcm)) == (200, len(reply.body))
    assert np.abs(np.frombuffer(pcm, np.int16).astype(int) - np.frombuffer(reply.body, np.int16)).max() <= 1


@pytest.mark.parametrize("seed", range(3))
def test_a_script_in_random_pieces_has_the_audio_of_the_whole(readback, seed):
    pcm = spoken(readback, SCRIPT, seed, voice=VOICES)
    assert runs(pcm) == [("b", 'A fine map. So "it" is.'), ("a", "Yes")]
    assert_same_audio(pcm, readback.tts(SCRIPT, voice=VOICES, format="pcm"))


def test_without_normalizing_it_is_read_as_typed(readback):
    typed = "A *fine*  day [pause 1s]\r\nto go"
    pcm = spoken(readback, typed, normalize=False)
    assert runs(pcm)[0][1].split() == typed.split()
    assert_same_audio(pcm, readback.tts(typed, normalize=False, format="pcm"))


def test_audio_comes_before_the_sentence_is_complete(readback):
    with Client(readback) as client:
        for words in "We open at nine", "And we close at five":
            client.send(config(incremental=True), text(words + " on w"))
            start = client.until("audio")
            client.send(text("eekdays."), COMMIT)
            reply = start + client.until("input.committed")
            assert kinds(reply) == ["audio.start", "audio", "audio.done", "input.committed"]
            assert runs(audio(reply)) == [("a", words + " on weekdays.")]


def test_max_seconds_cuts_each_reply(readback):
    whole = "This is much longer than one second. "
    with Client(readback) as client:
        client.send(config(incremental=True, max_seconds=1))
        for _ in range(2):
            client.send(text(whole))
            reply = client.until("audio.done")
            client.send(text("And so is this."), COMMIT)
            assert (reply[-1]["finish_reason"], kinds(client.until("input.committed"))) == (
                "length",
                ["input.committed"],
            )
            assert_same_audio(audio(reply), readback.tts(whole, max_seconds=1, format="pcm"))


def test_the_audio_is_the_whole_texts_where_every_weight_matters():
    with Daemon(
        "--voices", parity_cases.REALTIME_VOICES, "--voice", "wren", model=parity_cases.REALTIME_CHECKPOINT
    ) as daemon:
        for case in parity_cases.REALTIME_CASES:
            options = parity_cases.options(case)
            whole = options.pop("text")
            assert_same_audio(spoken(daemon, whole, **options), daemon.tts(whole, format="pcm", **options))
        marked = "**Speaker 1:** The *old* ferry. [pause 0.2s] It left."
        assert_same_audio(spoken(daemon, marked, max_seconds=8), daemon.tts(marked, max_seconds=8, format="pcm"))
