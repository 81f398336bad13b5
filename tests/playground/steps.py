"""What a user does on the page."""

import io

import soundfile
from playwright.sync_api import expect

from tests.support import TONES
from tools.readback import voice_sample


def speak(page, text=None, button="#speak") -> bytes:
    """The file that the page offers once the take is made."""
    if text:
        page.fill("#text", text)
    takes = page.locator("#takes button")
    before = takes.count()
    page.click(button)
    page.locator(f"#takes button:nth-child({before + 1}), #error:not(:empty)").first.wait_for()
    assert page.text_content("#error") == ""
    return download(page).path().read_bytes()


def download(page):
    with page.expect_download() as started:
        page.click("#download")
    return started.value


def choose_take(page, number):
    page.get_by_role("button", name=f"Take {number}").click()


def voice_of(page, speaker):
    return page.get_by_label(speaker, exact=True)


def expect_turns(page, *turns):
    """Each is (speaker, voice, text)."""
    expect(page.locator("#turns li")).to_have_text([f"{speaker} {voice}{text}" for speaker, voice, text in turns])


def offer_sample(page, name, tone="d"):
    """Fill in the dialog for a new voice, and submit it."""
    page.click("#open-add-voice")
    sample = as_wav(voice_sample(TONES[tone], seconds=1.5))
    page.set_input_files("#sample-file", {"name": f"{name}.wav", "mimeType": "audio/wav", "buffer": sample})
    page.check("#consent")
    page.click("#add-voice")


def as_wav(samples) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, samples, 24000, format="WAV")
    return file.getvalue()
