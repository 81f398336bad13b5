"""Who says what, and the voices and adapters of each kind of model."""

import importlib.util
import shutil

import msgspec
import pytest
from playwright.sync_api import expect

from tests.http.stage import Stage
from tests.playground.browser import overflows, visiting
from tests.playground.steps import expect_turns, offer_sample, speak, voice_of
from tests.pool.puppets import LONG_FORM
from tests.support import REALTIME_READBACK, REALTIME_VOICES, Daemon, heard, until
from workerpool.messages import Job

LONG_NAMES = [f"the-same-long-start-of-a-name-that-ends-otherwise-{number}" for number in (1, 2)]


@pytest.fixture
def stage(tmp_path):
    tuned = msgspec.structs.replace(LONG_FORM, adapters=tuple(LONG_NAMES), adapter_digests=("1", "2"))
    with Stage(prompted=False, capabilities=tuned, voices=tmp_path) as running:
        yield running


@pytest.fixture
def page(browser, stage):
    with visiting(browser, stage.url, viewport={"width": 360, "height": 740}) as opened:
        expect(opened.locator("#voice-1")).to_have_value("rowan")
        yield opened


def last_job(stage) -> Job:
    return [command for command in stage.commands if isinstance(command, Job)][-1]


def test_the_page_shows_the_servers_reading(page):
    for script in "- **Ann (softly):** Hi.\n[00:07] Bo: *Yo*.", "[Ann] Hi.\n[Bo] Yo.", "<v Ann>Hi.\n<v Bo>Yo.":
        page.fill("#text", "")
        expect_turns(page)
        page.fill("#text", script)
        expect_turns(page, ("Ann", "hazel", "Hi."), ("Bo", "rowan", "Yo."))
    page.fill("#text", "Speaker 1: Hi.\nSpeaker 2: Yo.\nMara: No.")
    expect(page.locator("#warnings")).to_contain_text("'Mara' starts 1 line but has no voice")
    voice_of(page, "Mara").select_option("oak")
    expect_turns(page, ("Speaker 1", "hazel", "Hi."), ("Speaker 2", "rowan", "Yo."), ("Mara", "oak", "No."))
    page.fill("#text", "".join(f"Speaker {number}: Hi.\n" for number in range(1, 6)))
    expect(page.locator("#warnings")).to_contain_text("5 speakers")
    expect_turns(page)


def test_a_voice_follows_its_speakers_name(browser, daemon):
    with visiting(browser, daemon.url) as page:
        page.fill("#text", "Ann: Hi.\nBo: Yo.")
        expect(voice_of(page, "Ann")).to_have_value("a")
        page.fill("#text", "Bo: Yo.\nAnn: Hi.")
        expect_turns(page, ("Bo", "hazel", "Yo."), ("Ann", "a", "Hi."))
        voice_of(page, "Bo").select_option("c")
        assert heard(speak(page, "ANN: Hi.\nbo: Yo.")) == [("a", "Hi."), ("c", "Yo.")]
        for name in "ANN", "bo":
            voice_of(page, name).select_option(label="Read as text")
        assert heard(speak(page)) == [("a", "ANN: Hi. bo: Yo.")]
        voice_of(page, "bo").select_option("d")
        page.click("#reuse")
        expect_turns(page, ("Speaker 1", "a", "ANN: Hi. bo: Yo."))


def test_a_new_voice_recasts_nobody_and_a_removed_one_is_not_stood_in_for(page, stage, tmp_path):
    offer_sample(page, "mine")
    expect(page.locator("#voice-0")).to_contain_text("mine")
    page.fill("#text", "Speaker 1: A.\nSpeaker 2: B.\nSpeaker 3: C.")
    expect_turns(page, ("Speaker 1", "hazel", "A."), ("Speaker 2", "rowan", "B."), ("Speaker 3", "ivy", "C."))
    voice_of(page, "Speaker 2").select_option("mine")
    for button, left in ("#cancel-remove", 1), ("#remove-voice", 0):
        page.click("#open-remove-voice")
        expect(page.locator("#own-voices label")).to_have_text(["mine"])
        page.check("#own-voices input")
        page.click(button)
        expect(page.locator("#remove-dialog")).to_be_hidden()
        assert len(list(tmp_path.glob("*.wav"))) == left
    expect(page.locator("#voice-1 option:checked")).to_have_text("mine (missing)")
    page.click("#speak")
    expect(page.locator("#error")).to_contain_text("Unknown voice 'mine'")
    expect(page.locator("#takes button")).to_have_count(0)


def test_cancel_withdraws_leave_to_replace_a_voice_and_stops_the_upload(page, tones, tmp_path):
    shutil.copy(tones / "b.wav", theirs := tmp_path / "taken.wav")
    offer_sample(page, "taken")
    page.check("#replace")
    held = []
    page.route("**/v1/audio/voices", lambda route: held.append(route), times=1)
    page.click("#add-voice")
    until(lambda: page.title() and held)  # Playwright runs handlers only during a call.
    with page.expect_event("requestfailed"):
        page.click("#cancel-voice")
    expect(page.locator("#voice-note")).to_contain_text("Cancelled")
    offer_sample(page, "taken")
    expect(page.locator("#voice-error")).to_contain_text("There is a voice called taken")
    expect(page.locator("#replace")).not_to_be_checked()
    assert theirs.read_bytes() == (tones / "b.wav").read_bytes()


def test_long_names_are_shown_whole(page, tones, tmp_path):
    for name in LONG_NAMES:
        shutil.copy(tones / "b.wav", tmp_path / f"{name}.wav")
    speakers = "Professor Bartholomew Featherstone", "Professor Bartholomew Featherstein"
    page.fill("#text", "".join(f"{speaker}: Hi.\n" for speaker in speakers))
    page.reload()
    for speaker, name in zip(speakers, LONG_NAMES, strict=True):
        voice_of(page, speaker).select_option(name)
    page.select_option("#lora", LONG_NAMES[1])
    speak(page)
    expect(page.locator("#cast label")).to_have_text(speakers)
    expect(page.locator(".whole")).to_have_text([*LONG_NAMES, LONG_NAMES[1]])
    cut = "(nodes) => nodes.filter((node) => node.scrollWidth > node.clientWidth).length"
    assert page.locator("#cast label, .whole").evaluate_all(cut) == 0
    assert not overflows(page)


def test_an_adapter_and_a_solver_can_be_chosen(page, stage):
    expect(page.locator("#abilities")).to_have_text("4 voices · 2 adapters · Clones a voice from a recording")
    page.select_option("#lora", LONG_NAMES[0])
    page.select_option("#solver", "sde")
    page.fill("#text", "Hi.")
    voice_of(page, "Narrator").select_option("none")
    speak(page)
    assert [voice.name for voice in last_job(stage).voices] == ["none"]
    assert (last_job(stage).lora, last_job(stage).solver) == (LONG_NAMES[0], "sde")
    page.click("#reset")
    speak(page)
    assert (last_job(stage).lora or None, last_job(stage).solver) == (None, "ode")


def test_the_realtime_model_takes_prompts_and_one_voice_is_enough_for_a_dialogue(browser, tmp_path):
    shutil.copy(REALTIME_VOICES / "hz200.pt", tmp_path)
    with (
        Daemon("--voices", tmp_path, model=REALTIME_READBACK, compiled=False) as daemon,
        visiting(browser, daemon.url) as page,
    ):
        expect(page.locator("#abilities")).to_have_text("1 voice · Takes .pt voice files, and does not clone")
        assert heard(speak(page, "Speaker 1: Hi.\nSpeaker 2: Yo.")) == [("a", "Hi. Yo.")]
        page.click("#open-add-voice")
        expect(page.locator("#record")).to_be_hidden()
        page.set_input_files("#sample-file", REALTIME_VOICES / "hz400.pt")
        expect(page.locator("#sample-player")).to_be_hidden()
        page.check("#consent")
        page.click("#add-voice")
        voice_of(page, "Speaker 2").select_option("hz400")
        assert heard(speak(page)) == [("a", "Hi."), ("b", "Yo.")]


@pytest.mark.skipif(not importlib.util.find_spec("piper"), reason="needs the piper extra")
def test_piper_offers_no_upload_and_speaks_the_sample_dialogue_beside_uploaded_voices(browser, tones, tmp_path):
    for name in "aaron", "hazel":  # The second hides the default voice.
        shutil.copy(tones / "a.wav", tmp_path / f"{name}.wav")
    with Daemon("--voices", tmp_path, model="piper") as daemon, visiting(browser, daemon.url) as page:
        expect(page.locator("#abilities")).to_have_text("3 voices · Does not clone")
        for control in "#open-add-voice", "#open-remove-voice", "#guidance", "#solver", "#seed":
            expect(page.locator(control)).to_be_hidden()
        seconds = len(speak(page)) / 48_000
        assert seconds > 5
        expect(page.locator("#take-facts")).to_contain_text("rowan, ivy")
