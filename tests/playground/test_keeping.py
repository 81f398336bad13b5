"""The user's work outlasts a reload, a slip of the hand, another tab, and storage that fails."""

import pytest
from playwright.sync_api import expect

from tests.http.stage import FRAME, Stage
from tests.playground.browser import played, visiting
from tests.playground.steps import choose_take, download, speak, voice_of
from tests.support import until

BLOCK_STORAGE = """
for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("Access is denied.", "SecurityError"); } });
}
"""
FILL_STORAGE = """() => {
  for (let size = 2 ** 23; size >= 1; size /= 2) {
    try { localStorage.filler = (localStorage.filler ?? "") + "x".repeat(size); } catch {}
  }
}"""
WOULD_ASK = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"


@pytest.fixture(scope="module")
def stage():
    with Stage(prompted=False) as running:
        yield running


@pytest.fixture
def page(browser, stage):
    with visiting(browser, stage.url) as opened:
        yield opened


def reload(page):
    until(lambda: not page.evaluate(WOULD_ASK))
    page.reload()


def test_script_cast_settings_and_takes_survive_a_reload(browser, daemon):
    with visiting(browser, daemon.url) as page:
        first = speak(page, "Hi.")
        page.fill("#text", "Ann: Hi.\nconstructor: Yo.")
        voice_of(page, "constructor").select_option("c")
        settings = {"#seed": "7", "#speed": "1.5", "#guidance": "2"}
        for field, value in settings.items():
            page.fill(field, value)
        page.select_option("#solver", "sde")
        second, code = speak(page), page.inner_text("#snippet")
        reload(page)
        expect(voice_of(page, "constructor")).to_have_value("c")
        assert {field: page.input_value(field) for field in settings} == settings
        assert (page.inner_text("#snippet"), page.input_value("#solver")) == (code, "sde")
        assert download(page).path().read_bytes() == second
        assert played(page) == (b"", 0)
        choose_take(page, 1)
        expect(page.locator("#deck-status")).to_have_text("Done")
        assert played(page)[0] == first[44:]


def test_an_example_can_be_undone_even_after_a_reload_and_undoing_loses_nothing(page):
    page.fill("#text", "Mine.")
    page.get_by_role("button", name="Story").click()
    page.get_by_role("button", name="Greeting").click()
    reload(page)
    page.click("#undo")
    expect(page.locator("#text")).to_have_value("Mine.")
    expect(page.locator("#undo")).to_be_hidden()
    page.get_by_role("button", name="Story").click()
    page.fill("#text", "Mine too.")
    for text in "Mine.", "Mine too.":
        page.click("#undo")
        expect(page.locator("#text")).to_have_value(text)


def test_takes_stay_until_they_are_deleted_and_each_has_its_own_file_name(page):
    names = []
    for _ in range(6):
        speak(page, "Speaker 1: Héllo, ../wide world!")
        names.append(download(page).suggested_filename)
    page.once("dialog", lambda asked: asked.dismiss())
    page.click("#delete")
    reload(page)
    expect(page.locator("#takes button")).to_have_count(6)
    page.once("dialog", lambda asked: asked.accept())
    page.click("#delete")
    expect(page.locator("#takes button")).to_have_count(5)
    reload(page)
    expect(page.locator("#takes button")).to_have_count(5)
    speak(page, "Hello, wide world!")
    assert names[0].endswith("llo-wide-world-take-1.wav")
    assert len(set(names)) == 6
    assert download(page).suggested_filename == "hello-wide-world-take-7.wav"


def test_the_settings_and_the_code_follow_the_chosen_take(page):
    page.fill("#text", "First.")
    voice_of(page, "Narrator").select_option("ivy")
    speak(page)
    code = page.inner_text("#snippet")
    page.fill("#speed", "2")
    voice_of(page, "Narrator").select_option("oak")
    speak(page, "Second.", button="#another")
    choose_take(page, 1)
    assert [page.input_value(field) for field in ("#seed", "#speed", "#text")] == ["42", "1", "Second."]
    assert page.inner_text("#snippet") == code
    page.click("#reuse")
    expect(page.locator("#snippet-of")).to_have_text("The next take")
    expect(page.locator("#snippet")).to_have_text(code)
    page.click("#undo")
    expect(page.locator("#snippet")).to_contain_text("Second.")


def test_tabs_share_their_work_and_one_can_undo_what_the_other_replaced(page, stage):
    other = page.context.new_page()
    other.goto(stage.url)
    speak(page, "From the first tab.")
    expect(other.locator("#text")).to_have_value("From the first tab.")
    expect(other.locator("#takes button")).to_have_count(1)
    other.fill("#seed", "9")
    speak(other, "From the second tab.")
    expect(page.locator("#takes button")).to_have_text(["Take 1", "Take 2"])
    expect(page.locator("#seed")).to_have_value("9")
    expect(page.locator("#script-note")).to_have_text("Changed in another tab.")
    other.once("dialog", lambda asked: asked.accept())
    other.click("#delete")
    expect(page.locator("#takes button")).to_have_text(["Take 1"])
    page.click("#undo")
    expect(other.locator("#text")).to_have_value("From the first tab.")


def test_with_storage_blocked_the_page_works_and_says_what_it_cannot_keep(page):
    page.add_init_script(BLOCK_STORAGE)
    page.reload()
    expect(page.locator("#voice-1")).to_have_value("rowan")
    assert not page.evaluate(WOULD_ASK)
    assert speak(page, "Hi.").endswith(FRAME)
    expect(page.locator("#unsaved")).to_contain_text("will not survive a reload")
    expect(page.locator("#unsaved")).to_contain_text("take 1")
    assert page.evaluate(WOULD_ASK)


def test_full_storage_is_reported_until_there_is_room(page):
    page.evaluate(FILL_STORAGE)
    page.fill("#text", "Hi.")
    expect(page.locator("#unsaved")).to_contain_text("will not survive a reload")
    page.evaluate("localStorage.removeItem('filler')")
    page.fill("#text", "Hello.")
    expect(page.locator("#unsaved")).to_be_empty()


def test_a_take_that_does_not_fit_is_reported_and_can_be_downloaded(browser, stage):
    with visiting(browser, stage.url, before=no_room(stage.url)) as page:
        assert speak(page, "Hi.").endswith(FRAME)
        expect(page.locator("#unsaved")).to_contain_text("take 1")
        assert page.evaluate(WOULD_ASK)


def no_room(origin):
    quota = {"origin": origin, "quotaSize": 1}
    return lambda page: page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)


@pytest.mark.parametrize("damage", ["{", '{"seed": {}, "@speaker 1": null}', "[null]"])
def test_damaged_storage_leaves_a_page_that_works(page, damage):
    names = ["script", "earlier-scripts", "chosen-voices", "dealt-voices", "settings", "takes-made"]
    page.evaluate("(items) => Object.assign(localStorage, items)", {f"workerpool:/:{name}": damage for name in names})
    page.reload()
    page.click("#reset")
    assert speak(page, "Speaker 1: Hi.").endswith(FRAME)
