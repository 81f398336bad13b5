"""One folder, and models that take different kinds of voice."""

import pytest
from msgspec.structs import replace

from tests.audio.models import CLONING, FOREIGN_PROMPT, PIPER, REALTIME, prompt
from tests.audio.test_library import BUNDLED, CONSENT, OPENAI, contents, names_of, pitch, sample
from workerpool.audio import VoiceLibrary, official
from workerpool.audio.prompts import load_prompt
from workerpool.errors import InvalidRequest, SetupError, Unavailable
from workerpool.model.random import RANDOM_MODELS, random_voice


@pytest.fixture
def folder(tmp_path):
    """`both` has a file of each kind, `heard` only a recording, and `made` only a prompt."""
    (folder := tmp_path / "voices").mkdir()
    files = {"both.wav": sample(300), "heard.wav": sample(400), "both.pt": prompt(200), "made.PT": prompt(400)}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def library_for(model, folder, default=None):
    library = VoiceLibrary(folder, default and str(default))
    library.use(model)
    return library


def test_each_model_uses_and_lists_its_own(folder):
    assert VoiceLibrary(folder).names() == sorted(["both", "heard", "made", *BUNDLED])
    assert library_for(CLONING, folder).names() == sorted(["both", "heard", *BUNDLED])
    assert library_for(REALTIME, folder).names() == ["both", "made"]
    assert library_for(PIPER, folder).names() == BUNDLED
    assert pitch(library_for(CLONING, folder).get("both")) == 300
    assert library_for(REALTIME, folder).get("both") == load_prompt("both", prompt(200))
    assert library_for(PIPER, folder).get("alloy").bundled


@pytest.mark.parametrize(
    ("model", "name", "data", "hint"),
    [
        (REALTIME, "heard", sample(400), "cannot clone"),
        (CLONING, "made", prompt(400), "takes recordings"),
        (PIPER, "heard", sample(400), "Choose a bundled voice"),
        (PIPER, "made", prompt(400), "Choose a bundled voice"),
        (replace(REALTIME, context=90), "made", prompt(400), "too long"),
        (REALTIME, "foreign", FOREIGN_PROMPT.read_bytes(), "another model"),
    ],
    ids=range(6),
)
def test_a_voice_that_does_not_suit_is_refused_however_it_comes(folder, tmp_path, model, name, data, hint):
    (folder / "foreign.pt").symlink_to(FOREIGN_PROMPT)
    library, before = library_for(model, folder), contents(folder)
    for param, action in ("voice", lambda: library.get(name)), ("audio_sample", lambda: library.add("x", data, "Yes")):
        with pytest.raises(InvalidRequest, match=hint) as caught:
            action()
        assert caught.value.param == param
    assert contents(folder) == before
    (file := tmp_path / "hazel.bin").write_bytes(data)
    for default in name, file:
        with pytest.raises(SetupError, match=f"default voice.*{hint}"):
            library_for(model, folder, default)


def test_adding_and_removing_leave_the_other_kind(tmp_path):
    cloning, realtime = library_for(CLONING, tmp_path), library_for(REALTIME, tmp_path)
    cloning.add("ann.pt", sample(200), "Another person.")
    for _ in range(2):
        cloning.add("ann", sample(300), "The recording.")
        realtime.add("ann", prompt(400), "The prompt.")
    assert (tmp_path / "ann.pt").read_bytes() == prompt(400)
    statements = {file.name: file.read_text() for file in tmp_path.glob("*.txt")}
    assert statements == {
        "ann.consent.txt": "The recording.",
        "ann.pt-consent.txt": "The prompt.",
        "ann.pt.consent.txt": "Another person.",
    }
    cloning.remove("ann.pt")
    with pytest.raises(InvalidRequest, match="--kind"):
        VoiceLibrary(tmp_path).remove("ann")
    realtime.remove("ann")
    with pytest.raises(InvalidRequest, match="only a recording"):
        realtime.remove("ann")
    assert contents(tmp_path) == ["ann.consent.txt", "ann.wav"]
    realtime.add("ann", prompt(400), "The prompt.")
    cloning.remove("ann")
    assert contents(tmp_path) == ["ann.pt", "ann.pt-consent.txt"]


def test_a_prompt_leaves_a_bundled_voice_of_its_name_alone(folder):
    VoiceLibrary(folder).add("alloy", prompt(800), CONSENT)
    assert library_for(CLONING, folder, "alloy").cast([None])[0].bundled
    assert library_for(REALTIME, folder, "alloy").cast([None]) == [load_prompt("alloy", prompt(800))]


def test_a_model_without_built_in_voices_casts_the_users_own(folder):
    (folder / "another.pt").symlink_to(FOREIGN_PROMPT)
    (folder / "bad.pt").write_bytes(b"Not a voice.")
    assert names_of(library_for(REALTIME, folder).cast([None, None])) == ["both", "made"]
    assert names_of(library_for(REALTIME, folder, "made").cast([None, None])) == ["made", "both"]
    with pytest.raises(InvalidRequest, match="more speakers"):
        library_for(REALTIME, folder).cast([None] * 3)
    for name in "alloy", "hazel", "en-Carter_man":
        with pytest.raises(InvalidRequest, match=r"another model\. The voices are another, bad, both, made"):
            library_for(REALTIME, folder).get(name)
    with pytest.raises(InvalidRequest, match=r"Copy a NAME\.pt"):
        library_for(REALTIME, folder / "empty").cast([None])


def test_a_models_own_voice_stands_in_for_every_built_in_one(folder):
    own = load_prompt("own", prompt(800))
    library = library_for(replace(REALTIME, own_voice=own), folder)
    assert library.names_by_preference() == ["own", "both", "made"]
    assert library.cast([None] * 4) == [own] * 4
    assert {library.get(name) for name in ["own", *BUNDLED, *OPENAI.split()]} == {own}
    assert names_of(library.cast(["made", None])) == ["made", "own"]


def test_the_default_may_be_a_prompt_file(folder, tmp_path):
    (file := tmp_path / "me.pt").write_bytes(prompt(800))
    library = library_for(REALTIME, folder, file)
    assert library.names_by_preference() == ["me", "both", "made"]
    assert library.cast([None]) == [load_prompt("me", prompt(800))]


def test_a_default_needs_only_the_models_kind_to_be_usable(folder):
    (folder / "both.pt").write_bytes(b"Not a voice.")
    assert pitch(library_for(CLONING, folder, "both").cast([None])[0]) == 300
    with pytest.raises(SetupError, match="'both' is unusable"):
        library_for(REALTIME, folder, "both")


def test_an_official_name_waits_for_the_model_to_be_known(folder):
    library = VoiceLibrary(folder, "en-Emma_woman")
    with pytest.raises(Unavailable, match="still loading"):
        library.cast([None])
    for model in CLONING, REALTIME:
        with pytest.raises(SetupError, match="another model"):
            library.use(model)


def test_the_random_models_voice_can_be_named_before_loading(folder):
    own = random_voice(RANDOM_MODELS["random-realtime"])
    library = VoiceLibrary(folder, own.name)
    with pytest.raises(Unavailable, match="still loading"):  # `say` goes on to load the model after this error.
        library.get(own.name)
    with pytest.raises(SetupError, match="Unknown voice"):
        library.use(CLONING)
    library.use(replace(REALTIME, prompt_shape=official.SHAPE, own_voice=own))
    assert library.cast([None, own.name]) == [own, own]
