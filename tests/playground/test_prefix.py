"""The page at a path prefix, through a real nginx with a bare `proxy_pass`."""

import shutil

from playwright.sync_api import expect

from tests.http.stage import FRAME, Stage
from tests.http.test_nginx import nginx
from tests.playground.browser import visiting
from tests.playground.steps import expect_turns, offer_sample, speak, voice_of

SITE = """
server {
    listen 80;
    location = / { default_type text/html; return 200 "Home"; }
    location /tts/ { proxy_pass http://127.0.0.1:8000/; }
    location /other/ { proxy_pass http://127.0.0.1:8000/; }
}
"""


def test_every_call_stays_under_the_prefix_and_each_prefix_has_its_own_work(browser, tones, tmp_path):
    name, odd = "Zoé 1", "50% #1?"
    (tmp_path / "voices").mkdir()
    shutil.copy(tones / "b.wav", tmp_path / "voices" / f"{odd}.wav")
    with (
        Stage(prompted=False, voices=tmp_path / "voices") as stage,
        nginx(SITE, stage, tmp_path) as proxy,
        visiting(browser, proxy.url.removesuffix("tts")) as page,
    ):
        page.goto(proxy.url)
        offer_sample(page, name)
        expect(page.locator("#voice-dialog")).to_be_hidden()  # Until then the page behind it takes no typing.
        page.fill("#text", "Hi.")
        voice_of(page, "Narrator").select_option(name)
        expect_turns(page, ("Speaker 1", name, "Hi."))
        assert speak(page).endswith(FRAME)
        expect(page.locator("#snippet")).to_contain_text(f"{proxy.url}/tts")
        page.click("#open-remove-voice")
        page.get_by_role("radio", name=odd).check()
        page.click("#remove-voice")
        expect(page.locator("#voice-note")).to_have_text(f"Removed {odd}.")

        page.click("#open-add-voice")
        page.set_input_files("#sample-file", {"name": "big.wav", "mimeType": "audio/wav", "buffer": bytes(2**21)})
        page.check("#consent")
        page.click("#add-voice")
        expect(page.locator("#voice-error")).to_contain_text("client_max_body_size")

        page.goto(proxy.url.replace("/tts", "/other/"))
        expect(page.locator("#turns li")).to_have_count(3)
        expect(page.locator("#takes button")).to_have_count(0)
