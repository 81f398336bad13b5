"""Many callers at once on the readback checkpoint, whose audio spells what was said."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.http.stage import ask
from tests.support import TONES, heard, until


def test_48_requests_at_once_each_get_their_own_words_and_voice(daemon):
    def call(number):
        text, voice = f"Caller {number} says {'ha' * (number % 5)}.", list(TONES)[number % 4]
        reply = daemon.tts(text, voice=voice, ddpm_steps=1 + number % 13, seed=number)
        return heard(reply.body), [(voice, text)]

    with ThreadPoolExecutor(48) as threads:
        for got, wanted in threads.map(call, range(48)):
            assert got == wanted


def test_a_short_request_sent_during_a_long_one_finishes_first(daemon):
    text = " ".join(["A long chapter goes on and on."] * 12)
    until(lambda: daemon.health()["active"] == 0)
    with closing(ask(daemon, text=" ".join([text] * 20), voice="c")):  # Too long to end while the test is held up.
        until(lambda: daemon.health()["active"] == 1)
        chapter = ask(daemon, text=text, voice="a")
        assert heard(daemon.tts("Hi.", voice="b").body) == [("b", "Hi.")]
        assert heard(chapter.getresponse().read()) == [("a", text)]
        assert daemon.health()["active"] == 1
    until(lambda: daemon.health()["active"] == 0)
