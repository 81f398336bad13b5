import pytest

from workerpool.loadtest.calling import base_address


@pytest.mark.parametrize(
    ("url", "base"),
    [
        ("localhost:8000", "http://localhost:8000"),
        ("http://localhost:8000/v1/", "http://localhost:8000"),
        ("https://localhost/my%20tts/v1", "https://localhost/my%20tts"),
        ("http://v1/", "http://v1"),
    ],
)
def test_an_address_loses_only_its_ending(url, base):
    assert base_address(url) == base
