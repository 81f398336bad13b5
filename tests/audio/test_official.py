import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from tests.audio.mirror import mirror  # noqa: F401 (a fixture)
from tests.audio.models import FOREIGN_PROMPT, REALTIME, prompt
from tests.audio.test_kinds import library_for
from tests.audio.test_library import CONSENT, contents, names_of, sample
from tests.support import until
from workerpool.audio import Loading, official, without_waiting
from workerpool.audio.prompts import load_prompt, shape_of
from workerpool.errors import InvalidRequest, Unavailable

# ruff: noqa: F811 (the imported fixture is an argument)

CAST = ["en-Carter_man", "en-Emma_woman", "en-Davis_man", "en-Grace_woman"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "voices"


@pytest.fixture
def library(mirror, folder):
    return library_for(REALTIME, folder)


@pytest.fixture
def offline(mirror, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(official.MIRROR_VARIABLE, f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


def test_the_hash_is_gits():
    assert official.blob_id(b"hello\n") == "ce013625030ba8dba906f756967f9e9ca394464a"


def test_a_voice_is_downloaded_once_and_only_when_needed(library, mirror, folder):
    library.add("ann", prompt(6400), CONSENT)
    assert library.names_by_preference()[:5] == [CAST[0], "ann", *CAST[1:]]
    assert len(library.names()) == 26
    assert library.cast(["ann"]) and mirror.asked == []
    with ThreadPoolExecutor(8) as threads:
        voices = set(threads.map(library.get, ["fr-Spk0_man"] * 8))
    assert voices == {load_prompt("fr-Spk0_man", prompt(1600))} == {library_for(REALTIME, folder).get("fr-Spk0_man")}
    assert mirror.asked == ["fr-Spk0_man"]
    assert contents(mirror.cache) == ["fr-Spk0_man.pt"]


def test_who_stands_for_whom(library, folder):
    library.add("ann", prompt(6400), CONSENT)
    assert names_of(library.cast([None] * 4)) == CAST
    assert names_of(library.cast([None, "onyx", "nova", None])) == [CAST[2], CAST[0], CAST[1], CAST[3]]
    assert names_of(library_for(REALTIME, folder, "fr-Spk0_man").cast([None, None])) == ["fr-Spk0_man", CAST[0]]
    assert library_for(REALTIME, folder, "sage").names_by_preference()[0] == "en-Grace_woman"
    for sex, names in (
        ("_woman", "hazel ivy alloy coral marin nova sage shimmer"),
        ("_man", "rowan oak ash ballad cedar echo fable onyx verse"),
    ):
        assert all(library.get(name).name.endswith(sex) for name in names.split())


def test_the_users_recording_is_not_swapped_for_the_official_voice_of_its_name(library, folder):
    folder.mkdir()
    (folder / "alloy.wav").write_bytes(sample(300))
    with pytest.raises(InvalidRequest, match="cannot clone"):
        library.get("alloy")


def test_nothing_is_downloaded_for_another_model_or_one_with_its_own_voice(mirror, folder):
    foreign = load_prompt("own", FOREIGN_PROMPT.read_bytes())
    library = library_for(replace(REALTIME, prompt_shape=shape_of(foreign)), folder)
    for names in [None], ["alloy"], ["en-Carter_man"]:
        with pytest.raises(InvalidRequest):
            library.cast(names)
    own = load_prompt("own", prompt(6400))
    assert library_for(replace(REALTIME, own_voice=own), folder).cast([None, "alloy", None]) == [own] * 3
    assert mirror.asked == []


def test_a_damaged_cache_is_mended_and_an_unwritable_one_is_done_without(library, mirror):
    (mirror.cache / "en-Emma_woman.pt").mkdir(parents=True)
    (mirror.cache / "en-Carter_man.pt").write_bytes(prompt(6400))
    assert library.cast([None, None]) == [load_prompt(CAST[0], prompt(100)), load_prompt(CAST[1], prompt(200))]
    assert (mirror.cache / "en-Carter_man.pt").read_bytes() == prompt(100)
    assert contents(mirror.cache) == ["en-Carter_man.pt", "en-Emma_woman.pt"]


@pytest.mark.parametrize("cause", ["recorded hash", "too large", "status 404", "too slow"])
def test_a_failure_is_remembered_and_leaves_other_voices_alone(library, mirror, monkeypatch, cause):
    name = "en-Emma_woman"
    with monkeypatch.context() as patch:
        match cause:
            case "recorded hash":
                mirror.files[name] = prompt(6400)
            case "too large":
                mirror.files[name] = bytes(26 * 2**20)
            case "status 404":
                del mirror.files[name]
            case "too slow":
                mirror.slow.add(name)
                patch.setattr(official, "_DOWNLOAD_SECONDS", 0.2)
        for _ in range(3):
            with pytest.raises(Unavailable, match=cause):
                library.get("nova")
    assert mirror.asked.count(name) <= 1
    assert library.get("rowan").name == "en-Carter_man"
    assert contents(mirror.cache) == ["en-Carter_man.pt"]


def test_a_slow_download_holds_up_nothing_else(library, mirror):
    mirror.slow.add("en-Emma_woman")
    with pytest.raises(Loading) as caught, without_waiting():
        library.get("nova")
    until(lambda: mirror.asked)
    assert not caught.value.finished.cancel()
    assert library.get("rowan").name == "en-Carter_man"
    mirror.go_on.set()
    caught.value.finished.result()
    with without_waiting():
        assert library.get("nova").name == "en-Emma_woman"


def test_with_no_network_the_users_voices_serve_but_never_for_a_name(library, offline, caplog):
    library.add("ann", prompt(3200), CONSENT)
    library.add("bo", prompt(6400), CONSENT)
    for _ in range(2):
        assert names_of(library.cast([None, None])) == library.names_by_preference()[:2] == ["ann", "bo"]
    assert caplog.text.count("The default voice is 'ann'") == 1
    for names in ["alloy"], ["en-Carter_man"], [None] * 3:
        with pytest.raises(Unavailable, match="cannot be reached"):
            library.cast(names)


def test_with_no_network_and_no_voice_one_line_says_what_to_copy(library, offline, folder):
    with pytest.raises(Unavailable, match=r"Copy https://\S+/en-Carter_man\.pt into the voice folder") as caught:
        library.cast([None])
    assert "\n" not in caught.value.message
    library.add("ann", prompt(3200), CONSENT)
    (folder / "en-Carter_man.pt").write_bytes(prompt(100))
    assert library.cast([None]) == library.cast(["onyx"]) == [load_prompt("en-Carter_man", prompt(100))]


def test_an_unreachable_host_is_left_alone_for_a_while(library, mirror, offline, monkeypatch):
    library.add("ann", prompt(3200), CONSENT)
    assert names_of(library.cast([None])) == ["ann"]
    monkeypatch.setenv(official.MIRROR_VARIABLE, mirror.url)
    mirror.cache.mkdir(parents=True)
    (mirror.cache / "en-Davis_man.pt").write_bytes(prompt(400))
    with pytest.raises(Unavailable):
        library.get("nova")
    assert library.get("oak").name == "en-Davis_man"
    assert mirror.asked == []
    later = official.time.monotonic() + 61
    monkeypatch.setattr(official, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert names_of(library.cast([None])) == ["ann"]
    assert library.get("nova").name == "en-Emma_woman"
    assert mirror.asked == ["en-Emma_woman"]
    mirror.slow.add("en-Carter_man")
    with without_waiting():
        with pytest.raises(Loading):
            library.get("en-Carter_man")
        assert names_of(library.cast([None])) == ["ann"]
    mirror.go_on.set()
    assert library.cast(["en-Carter_man"]) == library.cast([None])
