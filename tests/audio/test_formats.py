from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from workerpool.audio import Encoding, format_of
from workerpool.audio.formats import FORMATS
from workerpool.errors import InvalidRequest
from workerpool.options import Options


@pytest.mark.parametrize(
    ("arguments", "param", "advice"),
    [
        (("opus", 44_100), "sample_rate", "8000, 12000, 16000, 24000, 48000"),
        (("mp3", 20_000), "sample_rate", "22050"),
        (("mulaw", 24_000), "sample_rate", "use 8000"),
        (("wav", 0), "sample_rate", "8000 to 48000"),
        (("wma",), "format", "flac"),
    ],
)
def test_a_bad_choice_names_the_good_ones(arguments, param, advice):
    with pytest.raises(InvalidRequest, match=advice) as caught:
        Encoding(*arguments)
    assert caught.value.param == param


def test_a_request_can_ask_for_every_format():
    assert get_args(get_type_hints(Options)["format"]) == tuple(FORMATS)


def test_default_rates():
    assert [Encoding(format).rate for format in ("wav", "opus", "mulaw")] == [24_000, 24_000, 8_000]


def test_only_a_copy_is_cheap():
    assert Encoding("wav").is_cheap and Encoding("pcm", 24_000).is_cheap
    assert not any(e.is_cheap for e in (Encoding("flac"), Encoding("pcm", 16_000), Encoding("wav", speed=1.1)))


def test_format_follows_the_extension():
    assert [format_of(Path(name)) for name in ("a.b.MP3", "a.ogg", "a.raw")] == ["mp3", "opus", "pcm"]
    for name in ("book.wma", "wav"):
        with pytest.raises(InvalidRequest, match=r"\.wav, \.pcm, \.mp3"):
            format_of(Path(name))
