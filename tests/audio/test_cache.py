"""One voice's file never holds up another's, and is decoded once."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.audio.sounds import RATE
from tests.audio.test_library import pitch, sample
from tests.http.stage import Stage, ask
from tests.support import until
from workerpool.audio import VoiceLibrary, cache
from workerpool.errors import InvalidRequest

DAMAGED = b"Not audio."


@pytest.fixture
def decoder(monkeypatch):
    """The real decoder, which notes its inputs. It takes up the damaged one only while `go_on` is set."""
    state, run = SimpleNamespace(inputs=[], go_on=threading.Event()), subprocess.run

    def noting(command, *, input, **options):
        state.inputs.append(input)
        if input == DAMAGED:
            state.go_on.wait()
        return run(command, input=input, **options)

    monkeypatch.setattr(subprocess, "run", noting)
    yield state
    state.go_on.set()


def test_requests_for_a_damaged_voice_hold_up_no_other(tmp_path, decoder):
    (tmp_path / "bad.mp3").write_bytes(DAMAGED)
    (tmp_path / "good.flac").write_bytes(sample(300, "FLAC"))
    with Stage(prompted=False, voices=tmp_path) as stage:
        waiting = [ask(stage, text="Hi.", voice="bad") for _ in range(64)]
        until(lambda: decoder.inputs)
        assert [stage.tts("Hi.", voice=name).status for name in ("good", "oak")] == [200, 200]
        decoder.go_on.set()
        assert {connection.getresponse().status for connection in waiting} == {400}
    assert decoder.inputs.count(DAMAGED) == 1


def test_a_failure_is_remembered_until_the_file_changes(tmp_path, decoder):
    decoder.go_on.set()
    library = VoiceLibrary(tmp_path)
    (tmp_path / "ann.flac").write_bytes(DAMAGED)
    for _ in range(3):
        with pytest.raises(InvalidRequest, match="not readable"):
            library.get("ann")
    (tmp_path / "ann.flac").write_bytes(sample(300, "FLAC"))
    with ThreadPoolExecutor(8) as threads:
        assert {pitch(voice) for voice in threads.map(library.get, ["ann"] * 8)} == {300}
    assert len(decoder.inputs) == 2


def test_a_good_file_that_timed_out_is_tried_again_later(tmp_path, monkeypatch):
    library = VoiceLibrary(tmp_path)
    (tmp_path / "ann.flac").write_bytes(sample(300, "FLAC"))
    monkeypatch.setattr(cache, "_DAMAGED_SECONDS", 0)
    with monkeypatch.context() as busy, pytest.raises(InvalidRequest, match="too long"):
        busy.setattr("workerpool.audio.samples._DECODE_TIMEOUT", 0.001)
        library.get("ann")
    assert pitch(library.get("ann")) == 300


@pytest.fixture
def many(tmp_path):
    for number in range(100):
        (tmp_path / f"v{number}.wav").write_bytes(sample(200 + number))
    return [f"v{number}" for number in range(100)]


def test_many_voices_in_rotation_stay_decoded(tmp_path, many):
    library = VoiceLibrary(tmp_path)
    first = [library.get(name) for name in many]
    assert all(library.get(voice.name) is voice for voice in first)


def test_past_its_bytes_the_cache_drops_the_voice_used_longest_ago(tmp_path, many, monkeypatch):
    monkeypatch.setattr(cache, "_CAPACITY_BYTES", 10 * 4 * RATE)
    library = VoiceLibrary(tmp_path)
    busy, idle = map(library.get, many[:2])
    for name in many[2:12]:
        library.get(name)
        assert library.get(busy.name) is busy
    assert library.get(idle.name) is not idle
