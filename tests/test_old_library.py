"""A voice folder that release 0.1.0 wrote opens whole."""

import shutil

import pytest
import soundfile

from tests.support import FIXTURES, Daemon, heard
from workerpool.audio import VoiceLibrary

STORED = FIXTURES / "library-0.1.0"
# The tone of each voice. `ivy` hides a bundled voice, and `none` has since got a meaning of its own.
VOICES = {"ann": "a", "Dr. Lee-2": "b", "小明": "c", "ivy": "d", "bob": "b", "none": "c", "cy": "a"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "voices")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_every_voice_is_listed_and_speaks_and_no_file_changes(folder):
    with Daemon("--voices", folder, compiled=False) as daemon:
        assert {voice["id"] for voice in daemon.call("/v1/audio/voices").json["voices"]} >= set(VOICES)
        for name, tone in VOICES.items():
            assert heard(daemon.tts("Hi.", voice=name).body) == [(tone, "Hi.")], name
    assert contents(folder) == contents(STORED)


@pytest.mark.parametrize("name", ["ann", "Dr. Lee-2"], ids=["16 bits", "floats"])
def test_the_model_hears_the_stored_samples(folder, name):
    samples, _ = soundfile.read(folder / f"{name}.wav", dtype="float32")
    assert VoiceLibrary(folder).get(name).data == samples.tobytes()


def test_a_voice_is_removed_with_its_consent(folder):
    VoiceLibrary(folder).remove("小明")
    assert set(contents(STORED)) - set(contents(folder)) == {"小明.wav", "小明.consent.txt"}
