import importlib.util

import numpy as np
import pytest
import soundfile

from tests.book.audio import OPENING
from workerpool.audio import BUNDLED_FOLDER
from workerpool.audio.whisper import Whisper
from workerpool.book.judging import best, doubt, hear
from workerpool.book.store import Hearing, Take

TEXT = "This sentence is about three seconds in length."


def take(seconds, mismatch=None, cut=False):
    return Take(0, seconds, cut, 0, None if mismatch is None else Hearing("whisper", "other words", mismatch))


@pytest.mark.parametrize(
    ("text", "seconds"), [(TEXT, 2.2), (TEXT, 6), ("No.", 0.3), ("Well" + "." * 60, 0.5), ("今天天气很好。", 1.2)]
)
def test_quick_and_slow_readers_raise_no_doubt(text, seconds):
    assert doubt(take(seconds), text) is None


def test_the_best_take_is_the_one_without_doubt_or_else_the_nearest():
    assert best([take(1.7), take(9), take(3, cut=True)], TEXT) == take(9)
    assert best([take(0.4), take(10, cut=True), take(1.5)], TEXT) == take(1.5)
    assert best([take(3, 0.9), take(4, 0.2), take(3, 0.5)], TEXT) == take(4, 0.2)
    assert best([take(0)], TEXT) is None


def test_whisper_hears_all_of_a_take_that_is_longer_than_its_window():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    whisper = Whisper("openai/whisper-tiny", "--verify")
    speech = soundfile.read(BUNDLED_FOLDER / "hazel.wav", dtype="int16")[0]
    last = "I usually choose a quiet chair and enjoy the view."
    long = np.concatenate([np.zeros(24000 * 26, np.int16), speech[: 24000 * 4], speech[round(24000 * 7.7) :]])
    assert len(long) > 24000 * 33
    assert hear(whisper, long.tobytes(), "en-GB", [f"{OPENING} ({last})"]).mismatch < 0.1
