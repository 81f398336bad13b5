"""Stored takes of real speech into finished files."""

import contextlib
import threading
import tracemalloc

import msgspec
import numpy as np
import pytest
import soundfile

from tests.book.audio import listen, picture, rms_db
from workerpool.audio import BUNDLED_FOLDER
from workerpool.book import outputs
from workerpool.book.document import Book, Chapter, Cover, Piece
from workerpool.book.making import Kept
from workerpool.book.outputs import Mp3Folder, OneFile
from workerpool.book.store import Recipe, Record, Store
from workerpool.book.tagged import M4B, TaggedFile, is_usable

SPEECH = soundfile.read(BUNDLED_FOLDER / "hazel.wav", frames=4 * 24000)[0]
SPEECH /= np.abs(SPEECH).max()


def master(form, path, chapters, cover=None, speed=1, only=None):
    """`chapters` maps each title to the samples of its pieces."""
    piece, store = Piece("Words.", 0, 0.6), Store(path)
    book = Book("Tïtle", "Author", "", cover, [], [Chapter(title, [piece]) for title in chapters], [], [])
    with store.locked(), contextlib.closing(form(path, book, store, speed)) as output:
        added = []
        for number, pieces in enumerate(chapters.values(), 1):
            kept = []
            for at, samples in enumerate(pieces):
                record = Record(Recipe(f"{number} {at}", "", "", 0, 1, 1, "ode"))
                store.add(record, 0, (samples * 32767).astype("<i2").tobytes(), 1, cut=False)
                kept.append(Kept(piece, record.recipe, record.takes[0]))
            if number in (only or [number]):
                added.append(output.add(number, kept))
        for future in added:
            future.result()
        assert only or not path.exists()
        output.publish()
    return output


def test_loudness_is_even_and_a_takes_own_silence_adds_nothing_to_a_pause(tmp_path):
    pieces = [SPEECH, np.pad(0.03 * SPEECH, 48000), 0.3 * SPEECH]
    placed = master(OneFile, tmp_path / "a.m4b", {"One": pieces}).placed
    heard = listen(tmp_path / "a.m4b")
    assert np.ptp([rms_db(heard.between(each.start, each.end)) for each in placed]) < 0.5
    assert np.ptp([each.end - each.start for each in placed]) < 0.25
    assert placed[1].start - placed[0].end == pytest.approx(0.6)


def test_chapters_are_mastered_side_by_side_and_join_in_order_at_their_times(tmp_path, monkeypatch):
    encode, last_is_done = outputs._encode, threading.Event()

    def first_ends_last(master, path, *rest):
        assert path.stem != "1" or last_is_done.wait(30)
        mastered = encode(master, path, *rest)
        if path.stem == "12":
            last_is_done.set()
        return mastered

    monkeypatch.setattr(outputs, "_encode", first_ends_last)
    monkeypatch.setattr(outputs.os, "cpu_count", lambda: 2)
    hums = {f"Hum {number}": [0.5 * np.sin(np.arange(2400 * number) / 10)] for number in range(1, 13)}
    output = master(OneFile, tmp_path / "a.m4b", hums)
    heard = listen(tmp_path / "a.m4b")
    assert len(heard.samples) / heard.rate == pytest.approx(output.seconds, abs=0.001)
    for number, ((title, start, end), placed) in enumerate(zip(heard.marks, output.placed, strict=True), 1):
        first, last = start + np.flatnonzero(np.abs(heard.between(start, end)) > 0.05)[[0, -1]] / heard.rate
        assert title == f"Hum {number}"
        assert (first, last, last - first) == pytest.approx((placed.start, placed.end, number / 10), abs=0.005)


def test_every_mp3_meets_the_rules_of_acx(tmp_path):
    clicks = 0.05 * SPEECH
    clicks[::6000] = 1
    steady = 0.5 * np.sin(np.arange(24000 * 8) / 10)
    chapters = {"Usual": [SPEECH, 0.1 * SPEECH], "A lone heading": [SPEECH[:20000]], "Peaks": [clicks], "Hum": [steady]}
    cover = Cover(picture("mjpeg"), "image/jpeg")
    master(Mp3Folder, tmp_path / "mp3", chapters, cover)
    for number, (title, file) in enumerate(zip(chapters, sorted((tmp_path / "mp3").iterdir()), strict=True), 1):
        heard = listen(file)
        assert (file.name, heard.rate, heard.bit_rate) == (f"0{number} {title}.mp3", 44100, 192000)
        assert (-23 < rms_db(heard.samples) < -18, np.abs(heard.samples).max() < 10 ** (-3 / 20)) == (True, True)
        first, last = np.flatnonzero(np.abs(heard.samples) > 0.001)[[0, -1]] / heard.rate
        assert (0.5 < first < 1, 1 < len(heard.samples) / heard.rate - last < 5) == (True, True)
        tags = {"title": title, "album": "Tïtle", "artist": "Author", "track": f"{number}/4"}
        assert (heard.tags.items() >= tags.items(), heard.cover) == (True, cover.data)


def test_speed_shortens_the_speech_and_its_pauses(tmp_path):
    slow, fast = (master(OneFile, tmp_path / f"{n}.m4b", {"One": [SPEECH] * 2}, speed=n).placed for n in (1, 2))
    assert (fast[1].end - fast[0].start) / (slow[1].end - slow[0].start) == pytest.approx(0.5, abs=0.01)


def test_a_title_cannot_leave_the_folder_or_break_a_name(tmp_path):
    master(Mp3Folder, tmp_path / "mp3", {"../a/b: c?": [SPEECH], "é" * 300: [SPEECH], "...": [SPEECH]})
    names = sorted(file.name for file in (tmp_path / "mp3").iterdir())
    assert names == ["01 a b c.mp3", f"02 {'é' * 50}.mp3", "03.mp3"]


def test_only_our_own_outdated_mp3s_are_deleted(tmp_path):
    folder, short = tmp_path / "mp3", [SPEECH[:30000]]
    master(Mp3Folder, folder, dict.fromkeys(["Renamed", "Edited", "Not chosen", "Gone"], short))
    (folder / "02 Edited.mp3").write_bytes(b"the user's own mix")
    (folder / "01 Song.mp3").write_bytes(b"a song")
    master(Mp3Folder, folder, dict.fromkeys(["New", "Newer", "Not chosen"], short), only=[1, 2])
    names = sorted(file.name for file in folder.iterdir())
    assert names == ["01 New.mp3", "01 Song.mp3", "02 Edited.mp3", "02 Newer.mp3", "03 Not chosen.mp3"]
    assert [file.chapter for file in Store(folder).index.written] == [1, 2, 3]


def test_memory_does_not_grow_with_a_chapter(tmp_path):
    def peak(count):
        tracemalloc.start()
        try:
            master(OneFile, tmp_path / f"{count}.m4b", {"One": [SPEECH] * count})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3) * 1.3 > peak(30)


def test_more_chapters_than_the_simpler_of_an_m4bs_two_lists_holds(tmp_path):
    chapters = [(f"Psalm {number}", 2400 * number) for number in range(300)]
    with contextlib.closing(TaggedFile(tmp_path / "a.m4b", M4B, {}, Cover(picture("png"), "image/png"))) as file:
        file.write(np.zeros(2400 * 300, np.float32))
        file.finish(chapters)
    assert [(title, round(start * 24000)) for title, start, _ in listen(tmp_path / "a.m4b").marks] == chapters


def test_a_damaged_cover_is_found_beforehand():
    cover = Cover(picture("png"), "image/png")
    assert [is_usable(msgspec.structs.replace(cover, data=cover.data[:size])) for size in (None, 12, 0)] == [1, 0, 0]
