"""A voice's name in either Unicode form, and with a comma."""

import unicodedata

import pytest

from tests.audio.test_library import CONSENT, contents, pitch, sample
from workerpool.audio import VoiceLibrary, split_names
from workerpool.errors import InvalidRequest, NameTaken

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "Zoé") for form in ("NFC", "NFD"))
FORMS = {"argvalues": [COMPOSED, DECOMPOSED], "ids": ["composed", "decomposed"]}


def put(folder, name, hz, extension="wav"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.{extension}").write_bytes(sample(hz, extension.upper()))
    (folder / f"{name}.consent.txt").write_text(f"Agreed at {hz}.")


@pytest.mark.parametrize("saved", **FORMS)
@pytest.mark.parametrize("typed", **FORMS)
class TestEitherForm:
    def test_finds_the_voice(self, tmp_path, saved, typed):
        put(tmp_path, saved, 200)
        library = VoiceLibrary(tmp_path, default=typed)
        assert library.names_by_preference()[:2] == [COMPOSED, "hazel"]
        assert (library.get(typed).name, pitch(library.get(typed))) == (COMPOSED, 200)
        with pytest.raises(InvalidRequest, match="default voice"):
            library.remove(saved)

    def test_finds_a_default_file(self, tmp_path, saved, typed):
        put(tmp_path, saved, 200)
        assert pitch(VoiceLibrary(tmp_path / "voices", str(tmp_path / f"{saved}.wav")).get(typed)) == 200

    @pytest.mark.parametrize("extension", ["wav", "flac"])
    def test_replaces_it_and_keeps_the_old_files(self, tmp_path, saved, typed, extension):
        put(tmp_path, saved, 200, extension)
        library, before = VoiceLibrary(tmp_path), contents(tmp_path)
        with pytest.raises(NameTaken):
            library.add(typed, sample(300), CONSENT, replace=False)
        assert contents(tmp_path / library.add(typed, sample(300), CONSENT)) == before
        assert (pitch(library.get(saved)), len(contents(tmp_path))) == (300, 3)
        assert [file.read_text() for file in tmp_path.glob("*.txt")] == [CONSENT]
        assert library.add(saved, sample(300), CONSENT) is None

    def test_removes_it_with_its_old_versions(self, tmp_path, saved, typed):
        put(tmp_path, saved, 200)
        put(tmp_path / "replaced" / saved / "20260101T000000Z", saved, 300)
        VoiceLibrary(tmp_path).remove(typed)
        assert contents(tmp_path) == []


def test_of_files_in_both_forms_the_composed_one_counts_and_a_replacement_keeps_both(tmp_path):
    put(tmp_path, DECOMPOSED, 200)
    put(tmp_path, COMPOSED, 300)
    library, before = VoiceLibrary(tmp_path), contents(tmp_path)
    assert pitch(library.get(DECOMPOSED)) == 300
    assert contents(tmp_path / library.add(DECOMPOSED, sample(400), CONSENT)) == before
    assert (pitch(library.get(DECOMPOSED)), len(contents(tmp_path))) == (400, 3)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a, b", ["a", "b"]),
        ("a,,b", ["a", "", "b"]),
        ("Smith, Jo", ["Smith, Jo"]),
        ("Smith,Jo", ["Smith", "Jo"]),
        ("a, Smith, Jo ,b", ["a", "Smith, Jo", "b"]),
        ("Smith, Jo, Jr,Smith, Jo", ["Smith, Jo, Jr", "Smith, Jo"]),
        (f"{DECOMPOSED}, calm,a", [f"{DECOMPOSED}, calm", "a"]),
    ],
)
def test_a_comma_in_a_listed_name_belongs_to_it(text, names):
    assert split_names(text, ["Smith", "Jo", "Smith, Jo", "Smith, Jo, Jr", f"{COMPOSED}, calm"]) == names
