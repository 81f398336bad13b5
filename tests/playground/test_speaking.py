"""The page against the real engine, whose audio spells out what was said and by whom."""

import io
import re
import subprocess
import sys

import psutil
import pytest
import soundfile
from playwright.sync_api import expect

from tests.playground.browser import audio_clock_held, overflows, played, visiting
from tests.playground.steps import as_wav, choose_take, download, offer_sample, speak, voice_of
from tests.support import TONES, heard, until
from tools.readback import voice_sample

MARKUP = "<img src=x onerror=alert(1)>"
_COUNT_RECORDED = """() => {
  const { start } = MediaRecorder.prototype;
  MediaRecorder.prototype.start = function () {
    start.call(this);
    const [track] = this.stream.getAudioTracks();
    const before = track.stats.deliveredFramesDuration;
    window.recordedMs = () => track.stats.deliveredFramesDuration - before;
  };
}"""


@pytest.fixture
def page(browser, daemon):
    with visiting(browser, daemon.url, permissions=["clipboard-read", "clipboard-write", "microphone"]) as opened:
        expect(voice_of(opened, "Speaker 1")).to_have_value("a")
        yield opened


def test_a_dialogue_is_played_and_saved_sample_for_sample(page, daemon):
    script = "Speaker 1: Hi.\nSpeaker 2: Yo."
    page.fill("#text", script)
    page.get_by_label("Speaker 1", exact=True).select_option("d")
    page.get_by_label("Speaker 2", exact=True).select_option("c")
    saved = speak(page)
    expect(page.locator("#deck-status")).to_have_text("Done")
    assert heard(saved) == [("d", "Hi."), ("c", "Yo.")]
    assert played(page)[0] == saved[44:] == daemon.tts(script, voice=["d", "c"], format="pcm").body
    assert page.inner_text("#first-audio").endswith("s")


def test_stop_frees_the_slot(page, daemon):
    worker = psutil.Process(daemon.health()["worker_states"][0]["pid"])
    done = daemon.health()["total_processed"]
    page.fill("#text", "This would go on for minutes. " * 140)
    page.click("#speak")
    expect(page.locator("#first-audio")).to_contain_text("s")
    worker.suspend()  # So that the take cannot end before the click.
    try:
        expect(page.locator("#active")).to_have_text("1")
        page.click("#stop")
    finally:
        worker.resume()
    expect(page.locator("#active")).to_have_text("0")
    assert (daemon.health()["active"], daemon.health()["total_processed"]) == (0, done)
    expect(page.locator("#deck-status")).to_have_text("Stopped")
    expect(page.locator("#error")).to_be_empty()
    expect(page.locator("#download")).to_be_enabled()


def test_another_take_differs_and_the_first_can_be_had_again(page):
    first = speak(page, "Hi.")
    second = speak(page, button="#another")
    assert page.input_value("#seed") != "42"
    assert second != first
    assert heard(second) == heard(first)
    choose_take(page, 1)
    assert download(page).path().read_bytes() == first


def test_copied_code_makes_the_same_audio_whatever_the_text_holds(page, tmp_path):
    page.fill("#seed", "7")
    page.fill("#guidance", "2")
    page.fill("#speed", "1.5")
    saved = speak(page, 'I\'d "$(touch x)" \\ é!')
    for language, interpreter in ("curl", "sh"), ("Python", sys.executable):
        page.get_by_role("button", name=language).click()
        page.click("#copy")
        code = until(lambda name=language: (code := clipboard(page)) and (name == "curl") == ("curl" in code) and code)
        assert all(part in code for part in ('"seed": 7', '"cfg_scale": 2', '"speed": 1.5'))
        subprocess.run([interpreter, "-c", code], cwd=tmp_path, check=True)
        assert [file.name for file in tmp_path.iterdir()] == ["speech.wav"]
        assert (tmp_path / "speech.wav").read_bytes()[44:] == saved[44:]
        (tmp_path / "speech.wav").unlink()


def clipboard(page) -> str:
    return page.evaluate("navigator.clipboard.readText()")


def test_a_preview_speaks_in_the_chosen_voice(page):
    page.select_option("#voice-1", "c")
    preview = page.get_by_label("Preview the voice of Speaker 2")
    with audio_clock_held(page):
        preview.click()
        expect(preview).to_have_attribute("data-icon", "stop")
    expect(preview).to_have_attribute("data-icon", "play")
    samples, _ = soundfile.read(
        io.BytesIO(played(page)[0]), samplerate=24000, channels=1, format="RAW", subtype="PCM_16"
    )
    assert heard(as_wav(samples)) == [("c", "Hello. This is how I sound.")]


def test_an_uploaded_voice_needs_consent_and_then_speaks(page, daemon):
    page.fill("#text", "Me.")
    page.click("#open-add-voice")
    page.set_input_files("#sample-file", {"name": "mine.wav", "mimeType": "audio/wav", "buffer": b"not audio"})
    page.click("#add-voice")
    expect(page.locator("#consent:invalid")).to_be_focused()
    page.check("#consent")
    page.click("#add-voice")
    expect(page.locator("#voice-error")).to_contain_text("audio")
    sample = as_wav(voice_sample(TONES["d"], seconds=1.5))
    page.set_input_files("#sample-file", {"name": "other.wav", "mimeType": "audio/wav", "buffer": sample})
    page.click("#add-voice")
    try:
        voice_of(page, "Narrator").select_option("mine")
        assert heard(speak(page)) == [("d", "Me.")]
    finally:
        daemon.call("/v1/audio/voices/mine", method="DELETE")


def test_a_voice_is_replaced_only_on_request(page, daemon, tones):
    theirs = tones / "taken.wav"
    theirs.write_bytes(before := (tones / "b.wav").read_bytes())  # After the page has read the list.
    try:
        offer_sample(page, "taken")
        expect(page.locator("#voice-error")).to_contain_text("There is a voice called taken")
        assert theirs.read_bytes() == before
        page.check("#replace")
        page.click("#add-voice")
        expect(page.locator("#voice-note")).to_contain_text("replaced/taken/")
        assert heard(daemon.tts("Me.", voice="taken").body) == [("d", "Me.")]
    finally:
        daemon.call("/v1/audio/voices/taken", method="DELETE")


def test_a_voice_can_be_recorded(page, daemon):
    page.click("#open-add-voice")
    page.evaluate(_COUNT_RECORDED)
    page.click("#record")
    expect(page.locator("#sample-name")).to_have_text(re.compile(r"Recording: ([3-9]|\d\d) s"))
    until(lambda: page.evaluate("recordedMs()") >= 3000)  # A starved microphone falls behind the page's timer.
    page.click("#record")
    page.fill("#voice-name", "recorded")
    page.check("#consent")
    page.click("#add-voice")
    page.wait_for_selector("#voice-error:not(:empty), #voice-dialog:not([open])", state="attached")
    assert page.text_content("#voice-error") == ""
    assert daemon.call("/v1/audio/voices/recorded", method="DELETE").status == 200


def test_markup_stays_text(browser, daemon, tones):
    file = tones / f"{MARKUP}.wav"
    file.write_bytes((tones / "b.wav").read_bytes())
    try:
        with visiting(browser, daemon.url, viewport={"width": 320, "height": 640}) as page:
            page.fill("#text", f"Look. {MARKUP}")
            voice_of(page, "Narrator").select_option(label=MARKUP)
            assert page.inner_text("#snippet").count(MARKUP) == 2
            [(voice, said)] = heard(speak(page))
            assert (voice, said) == ("b", "Look.")  # An HTML tag is not spoken.
            expect(page.locator("#turns")).to_contain_text(MARKUP)
            expect(page.locator("#take-facts")).to_contain_text(MARKUP)
            file.unlink()
            page.click("#speak")
            expect(page.locator("#error")).to_contain_text(f"Unknown voice '{MARKUP}'")
            expect(page.locator("main img")).to_have_count(0)
            assert not overflows(page)
    finally:
        file.unlink(missing_ok=True)


def test_the_keyboard_is_enough(page):
    def tab_to(name):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.id") == name:
                return
        pytest.fail(f"Tab never reaches {name}")

    tab_to("text")
    page.keyboard.press("Control+A")
    page.keyboard.type("Keys.")
    expect(voice_of(page, "Narrator")).to_be_visible()
    tab_to("voice-0")
    page.keyboard.type("c")
    expect(page.locator("#speak")).to_be_enabled()
    page.keyboard.press("Control+Enter")
    expect(page.locator("#deck-status")).to_have_text("Done")
    tab_to("seek")
    page.keyboard.press("Home")
    assert page.evaluate("new Promise(requestAnimationFrame).then(() => seek.value)") == "0"
    tab_to("download")
    with page.expect_download() as saved:
        page.keyboard.press("Enter")
    assert heard(saved.value.path().read_bytes()) == [("c", "Keys.")]
