"""Replacing a voice destroys nothing, and removing it leaves nothing."""

import errno
import logging
import os
import shutil
from pathlib import Path

import pytest

from tests.audio.models import prompt
from tests.audio.test_library import contents, pitch, sample
from workerpool.audio import VoiceLibrary
from workerpool.errors import NameTaken, SetupError


def files_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def write_all(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "stored"),
    [
        (
            {
                "ann.wav": sample(200),
                "ann.flac": sample(300, "FLAC"),
                "ann.MP3": b"Damaged.",
                "ann.consent.txt": b"Old",
            },
            sample(400),
            ["ann.consent.txt", "ann.wav"],
        ),
        ({"ann.consent.txt": b"Old"}, sample(400), ["ann.consent.txt", "ann.wav"]),
        ({"ann.PT": prompt(200), "ann.pt-consent.txt": b"Old"}, prompt(400), ["ann.pt-consent.txt", "ann.pt"]),
    ],
    ids=["recordings", "consent alone", "prompt"],
)
def test_what_a_voice_displaces_is_kept(tmp_path, monkeypatch, caplog, old, new, stored, hard_links):
    caplog.set_level(logging.INFO)
    if not hard_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    write_all(tmp_path, old)
    kept = VoiceLibrary(tmp_path).add("ann", new, "New")
    moved = {f"{kept}/{name}": data for name, data in old.items()}
    assert files_in(tmp_path) == moved | dict(zip(stored, [b"New", new], strict=True))
    assert kept.startswith("replaced/ann/") and kept in caplog.text


def test_each_version_is_a_voice_folder_of_its_own(tmp_path):
    library = VoiceLibrary(tmp_path)
    first, *kept = (library.add("ann", sample(hz), str(hz)) for hz in (200, 300, 400, 500))
    assert first is None
    assert [pitch(VoiceLibrary(tmp_path / each).get("ann")) for each in kept] == [200, 300, 400]
    assert [(tmp_path / each / "ann.consent.txt").read_text() for each in kept] == ["200", "300", "400"]
    before = files_in(tmp_path)
    assert library.add("ann", sample(500), "500") is None
    assert files_in(tmp_path) == before


def test_links_are_kept_and_their_targets_untouched(tmp_path):
    (folder := tmp_path / "voices").mkdir()
    (tmp_path / "master.flac").write_bytes(sample(300, "FLAC"))
    (folder / "ann.flac").symlink_to("../master.flac")
    (folder / "ann.wav").symlink_to(tmp_path / "unmounted.wav")
    kept = folder / VoiceLibrary(folder).add("ann", sample(400), "Yes")
    assert (kept / "ann.flac").read_bytes() == sample(300, "FLAC")
    assert (kept / "ann.wav").readlink() == tmp_path / "unmounted.wav"
    VoiceLibrary(folder).remove("ann")
    assert files_in(tmp_path) == {"master.flac": sample(300, "FLAC")}


def test_nothing_is_replaced_if_the_old_files_cannot_be_kept(tmp_path, monkeypatch):
    write_all(tmp_path, old := {"ann.wav": sample(200), "ann.consent.txt": b"Old"})
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(shutil, "copy2", failing(errno.ENOSPC))
    with pytest.raises(SetupError, match="No space"):
        VoiceLibrary(tmp_path).add("ann", sample(400), "New")
    assert files_in(tmp_path) == old


def test_a_taken_name_can_be_refused(tmp_path):
    write_all(tmp_path, old := {"ann.flac": sample(200, "FLAC"), "bo.pt": prompt(200)})
    library = VoiceLibrary(tmp_path)
    for name, data in ("ann", sample(400)), ("bo", prompt(400)), ("hazel", sample(400)):
        with pytest.raises(NameTaken) as caught:
            library.add(name, data, "Yes", replace=False)
        assert (caught.value.status, caught.value.param) == (409, "name")
    assert files_in(tmp_path) == old
    assert library.add("bo", sample(400), "Yes", replace=False) is None


def test_removing_takes_the_old_versions_of_that_name_and_kind(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    library = VoiceLibrary(tmp_path)
    for hz in 200, 400:
        library.add("ann", prompt(hz), "Yes")
        library.add("anna", sample(hz), "Yes")
    (tmp_path / "replaced/ann/mine").mkdir()
    (tmp_path / "replaced/ann/mine/ann.wav").write_bytes(b"Put here by hand.")
    others = files_in(tmp_path)
    for hz in 200, 300, 400:
        library.add("ann", sample(hz), "Yes")
    library.remove("ann", "recording")
    assert files_in(tmp_path) == others
    assert "Removed the voice 'ann' and its old versions (2)" in caplog.text


def test_old_versions_can_be_removed_after_the_voice_was_deleted_by_hand(tmp_path):
    library = VoiceLibrary(tmp_path)
    for hz in 200, 300:
        library.add("ann", sample(hz), "Yes")
    (tmp_path / "ann.wav").unlink()
    library.remove("ann")
    assert contents(tmp_path) == []


@pytest.mark.parametrize("when", ["opened", "changed"])
def test_only_our_own_stale_temporary_files_are_swept(tmp_path, when):
    library = VoiceLibrary(tmp_path)
    stale, fresh, foreign = f".{'a0' * 16}.tmp", f".{'b1' * 16}.tmp", ".syncthing.ann.wav.tmp"
    write_all(tmp_path, dict.fromkeys([stale, fresh, foreign], b"RIFF"))
    for name in stale, foreign:
        os.utime(tmp_path / name, (0, 0))
    VoiceLibrary(tmp_path) if when == "opened" else library.add("ann", sample(200), "Yes")
    assert {file.name for file in tmp_path.glob(".*.tmp")} == {fresh, foreign}


def test_the_subfolders_belong_to_whoever_the_voice_folder_does(tmp_path):
    (tmp_path / "ann.wav").write_bytes(sample(200))
    tmp_path.chmod(0o2770)
    if os.geteuid() == 0:
        os.chown(tmp_path, 65534, 65534)
    kept = tmp_path / VoiceLibrary(tmp_path).add("ann", sample(400), "New")
    statuses = [folder.stat() for folder in (tmp_path, kept, *kept.parents[:2])]
    assert len({(status.st_mode, status.st_uid, status.st_gid) for status in statuses}) == 1


def test_a_removal_that_cannot_see_the_old_versions_fails(tmp_path, monkeypatch):
    library, iterdir = VoiceLibrary(tmp_path), Path.iterdir
    for hz in 200, 400:
        library.add("ann", sample(hz), "Mine")
    monkeypatch.setattr(Path, "iterdir", lambda at: (failing(errno.EACCES) if "replaced" in str(at) else iterdir)(at))
    with pytest.raises(SetupError, match="Permission denied"):
        library.remove("ann")


def test_an_old_version_does_not_change_with_the_file_that_it_linked_to(tmp_path):
    (voices := tmp_path / "voices").mkdir()
    (master := tmp_path / "master.wav").write_bytes(sample(200))
    (voices / "ann.wav").symlink_to(master)
    kept = VoiceLibrary(voices).add("ann", sample(400), "New")
    master.write_bytes(b"Edited.")
    assert (voices / kept / "ann.wav").read_bytes() == sample(200)


def test_a_link_to_a_replaced_voice_follows_it(tmp_path):
    (tmp_path / "ann.flac").write_bytes(sample(200, "FLAC"))
    (tmp_path / "narrator.flac").symlink_to("ann.flac")
    (library := VoiceLibrary(tmp_path)).add("ann", sample(400), "New")
    assert library.get("narrator").digest == library.get("ann").digest
