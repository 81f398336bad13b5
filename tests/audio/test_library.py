import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from tests.audio.models import PIPER
from tests.audio.sounds import RATE, pitch_of, sound_file, tone
from workerpool.audio import BUNDLED_FOLDER, VoiceLibrary, cache, load_sample
from workerpool.errors import InvalidRequest, SetupError

BUNDLED = ["hazel", "ivy", "oak", "rowan"]
OPENAI = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
CONSENT = "Recorded with permission."


def sample(hz, format="WAV"):
    return sound_file((tone(1, hz) * 32768).astype(np.int16), format=format)


def pitch(voice):
    return pitch_of(np.frombuffer(voice.data, np.float32))


def names_of(voices):
    return [voice.name for voice in voices]


def contents(folder):
    return sorted(file.name for file in folder.iterdir() if file.name != ".lock")


@pytest.fixture
def library(tmp_path):
    return VoiceLibrary(tmp_path)


@pytest.mark.parametrize(
    ("default", "expected"),
    [
        (None, "hazel ann bo rowan ivy oak"),
        ("bo", "bo ann hazel rowan ivy oak"),
        ("sage", "ivy ann bo hazel rowan oak"),
        ("{}/me.wav", "me ann bo hazel rowan ivy oak"),
    ],
)
def test_the_order_of_preference_starts_at_the_default_voice(tmp_path, default, expected):
    (folder := tmp_path / "voices").mkdir()
    for file in folder / "ann.wav", folder / "bo.wav", tmp_path / "me.wav":
        file.write_bytes(sample(300))
    library = VoiceLibrary(folder, default and default.format(tmp_path))
    assert library.names_by_preference() == expected.split()
    assert sorted(expected.split()) == library.names()


def test_bundled_voices_need_no_folder(tmp_path):
    library = VoiceLibrary(tmp_path / "absent")
    assert library.names() == BUNDLED == sorted(json.loads((BUNDLED_FOLDER / "voices.json").read_text()))
    for name in BUNDLED:
        samples, rate = soundfile.read(BUNDLED_FOLDER / f"{name}.wav", dtype="float32")
        assert rate == RATE and 8 < len(samples) / RATE < 13
        assert library.get(name).data == samples.tobytes()
        assert library.get(name).bundled
    assert contents(tmp_path) == []


def test_openai_names_stand_for_bundled_voices(library):
    assert {library.get(name).name for name in OPENAI.split()} == set(BUNDLED)


@pytest.mark.parametrize("name", ["hazel", "alloy"])
def test_the_library_shadows_a_built_in_name(library, name):
    library.add(name, sample(300), CONSENT)
    assert (pitch(library.get(name)), library.get(name).bundled) == (300, False)
    assert library.get("nova").bundled
    library.remove(name)
    assert library.get(name).bundled


def test_the_stored_format(tmp_path):
    folder = tmp_path / "new" / "voices"
    VoiceLibrary(folder).add("Zoë 2.b", sample(300, "FLAC"), "Oui,\nd'accord ✓")
    assert contents(folder) == ["Zoë 2.b.consent.txt", "Zoë 2.b.wav"]
    assert (folder / "Zoë 2.b.consent.txt").read_bytes() == "Oui,\nd'accord ✓".encode()
    assert (folder / "Zoë 2.b.wav").read_bytes() == sample(300)


def test_storing_loses_nothing(library):
    data = sound_file(np.pad(tone(2, rate=44_100), 44_100), 44_100, "PCM_24")
    library.add("हिन्दी", data, CONSENT)
    assert library.get("हिन्दी").data == load_sample(data).tobytes()


def test_files_put_there_by_hand(library, tmp_path):
    for file in ("Ann (take 2).WAV", "bo.wav", ".hidden.wav", "._bo.wav", "notes.txt", "wav"):
        (tmp_path / file).write_bytes(sample(300))
    (tmp_path / "bo.mp3").write_bytes(sample(400))
    (tmp_path / "folder.wav").mkdir()
    (tmp_path / "dangling.wav").symlink_to("nowhere")
    (tmp_path / "broken.wav").write_bytes(sound_file(tone(0.1)))
    assert library.names() == ["Ann (take 2)", "bo", "broken", *BUNDLED]
    assert pitch(library.get("Ann (take 2)")) == pitch(library.get("bo")) == 300
    with pytest.raises(InvalidRequest, match="'broken' is unusable"):
        library.get("broken")


def test_adding_and_removing_cover_every_extension(library, tmp_path):
    for file in ("ann.flac", "ann.WAV", "ann.b.wav", "anna.wav"):
        (tmp_path / file).write_bytes(sample(300))
    library.add("ann", sample(400), CONSENT)
    assert contents(tmp_path) == ["ann.b.wav", "ann.consent.txt", "ann.wav", "anna.wav", "replaced"]
    (tmp_path / "ann.mp3").write_bytes(sample(300))
    library.remove("ann")
    assert contents(tmp_path) == ["ann.b.wav", "anna.wav"]


@pytest.mark.parametrize("settling", [0, 2])
def test_a_replaced_voice_is_never_stale(library, tmp_path, monkeypatch, settling):
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", settling)
    digests = set()
    for hz in range(200, 220):
        VoiceLibrary(tmp_path).add("ann", sample(hz), CONSENT)
        assert pitch(library.get("ann")) == hz
        assert library.get("ann") is library.get("ann")
        digests.add(library.get("ann").digest)
    assert len(digests) == 20
    (tmp_path / "ann.wav").unlink()
    with pytest.raises(InvalidRequest, match="Unknown voice"):
        library.get("ann")


def test_an_edit_in_place_is_seen_though_size_and_time_stay(library, tmp_path):
    for hz in range(200, 250):
        (tmp_path / "ann.wav").write_bytes(sample(hz))
        os.utime(tmp_path / "ann.wav", (0, 0))
        assert pitch(library.get("ann")) == hz


def test_fronts_that_share_a_folder_see_only_whole_voices(library, tmp_path):
    library.add("ann", sample(200), "200")

    def work(hz):
        VoiceLibrary(tmp_path).add("ann", sample(hz), str(hz))
        return {pitch(library.get("ann")) for _ in range(5)}

    with ThreadPoolExecutor(4) as threads:
        assert set().union(*threads.map(work, range(200, 224))) <= set(range(200, 224))
    assert contents(tmp_path) == ["ann.consent.txt", "ann.wav", "replaced"]
    assert pitch(library.get("ann")) == int((tmp_path / "ann.consent.txt").read_text())


@pytest.mark.parametrize(
    "name",
    ["", "..", "../ann", "a/b", "a\\b", ".ann", "ann ", "ann\n", "a\0b", "a,b", "[a", "a" * 65, "𐐀" * 64, "\ud800"],
)
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(InvalidRequest) as caught:
        VoiceLibrary(tmp_path / "voices").add(name, sample(300), CONSENT)
    assert caught.value.param == "name"
    assert contents(tmp_path) == []


def test_a_name_is_never_a_path(tmp_path):
    (tmp_path / "voices").mkdir()
    (tmp_path / "outside.wav").write_bytes(sample(300))
    library = VoiceLibrary(tmp_path / "voices")
    for name in ("../outside", str(tmp_path / "outside"), str(tmp_path / "outside.wav"), "", "a\0", "\ud800" * 9999):
        for action in (library.get, library.remove):
            with pytest.raises(InvalidRequest, match="The voices are hazel, ivy, oak, rowan") as caught:
                action(name)
            assert len(caught.value.message.encode()) < 1000
    assert (tmp_path / "outside.wav").exists()


def test_a_failed_add_changes_nothing(library, tmp_path, monkeypatch):
    library.add("ann", sample(300), CONSENT)
    for data, consent in [(sample(400), " "), (sample(400), "\ud800"), (sound_file(tone(0.5)), "Yes.")]:
        with pytest.raises(InvalidRequest):
            library.add("ann", data, consent)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device", str(tmp_path))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SetupError, match="No space left") as caught:
        library.add("ann", sample(400), "Yes.")
    assert str(tmp_path) not in caught.value.message
    assert contents(tmp_path) == ["ann.consent.txt", "ann.wav"]
    assert (pitch(library.get("ann")), (tmp_path / "ann.consent.txt").read_text()) == (300, CONSENT)


def test_a_folder_that_cannot_be_made_still_serves(tmp_path):
    (tmp_path / "file").touch()
    library = VoiceLibrary(tmp_path / "file" / "voices")
    assert library.get("oak").bundled
    with pytest.raises(SetupError, match="--voices"):
        library.add("ann", sample(300), CONSENT)


@pytest.mark.parametrize(
    ("default", "wanted", "cast"),
    [
        (None, [None] * 4, ["hazel", "rowan", "ivy", "oak"]),
        ("ivy", [None] * 4, ["ivy", "hazel", "rowan", "oak"]),
        (None, [None, "alloy", None, "rowan"], ["ivy", "hazel", "oak", "rowan"]),
        ("ann", ["oak", None, None], ["oak", "hazel", "rowan"]),
        ("ann", [None, "ann", "ann"], ["hazel", "ann", "ann"]),
    ],
)
def test_left_over_speakers_get_distinct_voices(library, tmp_path, default, wanted, cast):
    library.add("ann", sample(300), CONSENT)
    assert names_of(VoiceLibrary(tmp_path, default).cast(wanted)) == cast


def test_voices_can_run_out(library):
    with pytest.raises(InvalidRequest, match="more speakers"):
        library.cast([None] * 5)


def test_the_default_may_be_a_file(tmp_path):
    (tmp_path / "me.wav").write_bytes(sample(300))
    library = VoiceLibrary(tmp_path / "voices", str(tmp_path / "me.wav"))
    assert library.default_name == "me" and "me" in library.names()
    assert pitch(library.cast([None])[0]) == pitch(library.get("me")) == 300
    with pytest.raises(InvalidRequest, match="another name"):
        library.add("me", sample(400), CONSENT)


def test_a_default_file_inside_the_folder_can_be_replaced(tmp_path):
    (tmp_path / "me.wav").write_bytes(sample(300))
    library = VoiceLibrary(tmp_path, str(tmp_path / "me.wav"))
    library.add("me", sample(400), CONSENT)
    assert pitch(library.cast([None])[0]) == 400


def test_an_unusable_default_stops_the_start(tmp_path):
    (tmp_path / "short.wav").write_bytes(sound_file(tone(0.1)))
    for default in ("nobody", "short", str(tmp_path / "short.wav"), str(tmp_path / "absent.wav"), str(tmp_path)):
        with pytest.raises(SetupError, match="default voice"):
            VoiceLibrary(tmp_path, default)


def test_bundled_and_default_voices_cannot_be_removed(library, tmp_path):
    library.add("ann", sample(300), CONSENT)
    for name, reason in [("oak", "bundled"), ("ann", "default")]:
        with pytest.raises(InvalidRequest, match=reason):
            VoiceLibrary(tmp_path, "ann").remove(name)


def test_a_decoder_that_cannot_start_is_not_a_missing_voice(library, tmp_path, monkeypatch):
    (tmp_path / "ada.flac").write_bytes(sample(200, "FLAC"))
    monkeypatch.setattr("sys.executable", str(tmp_path / "gone"))
    with pytest.raises(SetupError, match="Python cannot be started"):
        library.get("ada")


def test_piper_does_not_list_a_bundled_name_that_it_would_refuse(library):
    library.add("rowan", sample(300), CONSENT)
    library.use(PIPER)
    assert [library.get(name).name for name in library.names_by_preference()] == ["hazel", "ivy", "oak"]


def test_a_voices_digest_does_not_depend_on_the_decoders_last_bits(tmp_path, monkeypatch):
    (tmp_path / "ann.flac").write_bytes(sample(200, "FLAC"))
    here = VoiceLibrary(tmp_path).get("ann")
    monkeypatch.setattr(cache, "load_sample", lambda data: np.nextafter(load_sample(data), np.float32(1)))
    elsewhere = VoiceLibrary(tmp_path).get("ann")
    assert (here.data != elsewhere.data, here.digest) == (True, elsewhere.digest)
