"""The page against the real front, on a worker whose pace and faults the test decides."""

import time

import pytest
from playwright.sync_api import expect

from tests.audio.models import REALTIME
from tests.http.stage import FRAME, Stage
from tests.playground.browser import audio_clock_held, played, visiting
from tests.playground.steps import choose_take, download, speak
from tests.support import REALTIME_VOICES
from workerpool.messages import Audio, Loading


@pytest.fixture
def stage():
    with Stage() as running:
        yield running


@pytest.fixture
def page(browser, stage):
    with visiting(browser, stage.url) as opened:
        yield opened


def begin(page, stage, text):
    page.fill("#text", text)
    page.click("#speak")
    job = stage.job()
    stage.begin(job)
    expect(page.locator("#first-audio")).to_contain_text("s")
    return job


def test_a_fast_stream_plays_before_it_ends_and_escape_cancels_it(page, stage):
    job = begin(page, stage, "Some words. " * 20)
    stage.say(Audio(job.id, FRAME * 200))
    expect(page.locator("#deck-status")).to_have_text("Playing while it is made")
    expect(page.locator("#time")).not_to_contain_text("0:00 /")
    page.keyboard.press("Escape")
    stage.await_cancel(job)
    expect(page.locator("#deck-status")).to_have_text("Stopped")


def test_a_slow_stream_is_buffered_and_plays_without_a_gap(page, stage):
    with audio_clock_held(page):
        job = begin(page, stage, "Slow and steady.")
        for sent in range(1, 15):
            time.sleep(0.3)
            if sent == 10:  # At this pace, a start with fewer than nine frames would run dry.
                expect(page.locator("#deck-status")).to_contain_text("slower than real time")
                assert played(page) == (b"", 0)
            stage.say(Audio(job.id, FRAME))
        stage.end(job)
        expect(page.locator("#deck-status")).to_have_text("Playing")
    expect(page.locator("#deck-status")).to_have_text("Done")
    assert played(page) == (FRAME * 15, 0)


def test_a_stream_that_runs_dry_goes_on_from_the_same_sample(page, stage):
    job = begin(page, stage, "Some words. " * 20)
    page.get_by_label("Play now").click()
    expect(page.locator("#deck-status")).to_contain_text("Buffering")  # A frame read in two pieces adds a reason.
    rest = b"\x03\x04" * 5000
    stage.say(Audio(job.id, rest))
    stage.end(job)
    expect(page.locator("#deck-status")).to_have_text("Done")
    assert played(page) == (FRAME + rest, 1)


def test_the_buffer_is_enough_at_any_steady_pace_and_small_at_a_fast_one(page):
    outcomes = page.evaluate(
        """async () => {
          const { secondsToHold } = await import("/static/buffering.js");
          return [0.1, 0.5, 0.8, 0.95, 1, 1.2, 5].map((pace) => {
            let made = 0;
            while (made < 60 && made < secondsToHold(pace, made, 60)) made += 1 / 7.5;
            return [pace, made];
          });
        }"""
    )
    for pace, held in outcomes:
        assert (60 - held) / pace < 60, "the last audio comes before it is due"
        assert held < (0.5 if pace > 1.1 else 60 * (1 - pace) + 7)


def test_a_cut_stream_is_an_error_and_its_audio_is_kept(page, stage):
    stage.end(begin(page, stage, "Hello."), "length")
    expect(page.locator("#error")).to_contain_text("cut short")
    saved = download(page)
    assert saved.suggested_filename == "hello-take-1-partial.wav"
    assert saved.path().read_bytes()[44:] == FRAME


def test_an_earlier_take_plays_while_another_is_made(page, stage):
    stage.end(begin(page, stage, "First."))
    expect(page.locator("#deck-status")).to_have_text("Done")
    job = begin(page, stage, "Second.")
    choose_take(page, 1)
    expect(page.locator("#deck-status")).to_have_text("Done")
    stage.say(Audio(job.id, FRAME))
    stage.end(job)
    choose_take(page, 2)
    assert download(page).path().read_bytes()[44:] == FRAME * 2
    job = begin(page, stage, "Third.")
    choose_take(page, 1)
    expect(page.locator("#deck-status")).to_have_text("Done")
    page.click("#stop")
    stage.await_cancel(job)


def test_three_takes_are_made_at_once_and_leaving_them_needs_a_yes(page):
    for number in 1, 2, 3:
        page.click("#speak")
        expect(page.locator("#takes [data-state=streaming]")).to_have_count(number)
    page.click("#speak")
    expect(page.locator("#error")).to_contain_text("3 takes are being made")
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()


def test_meeting_the_server_leaves_a_requests_error(page, stage):
    stage.end(begin(page, stage, "Hello."), "length")
    expect(page.locator("#error")).to_contain_text("cut short")
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "late"}]}))
    page.route("**/health", lambda route: route.abort(), times=1)
    expect(page.locator("#model")).to_have_text("late")
    expect(page.locator("#error")).to_contain_text("cut short")


def test_meeting_the_server_clears_its_own_error(browser):
    with Stage(warm=False) as stage, visiting(browser, stage.url) as page:
        page.route("**/v1/models", lambda route: route.abort())
        page.reload()
        expect(page.locator("#error")).to_contain_text("cannot be reached")
        page.unroute("**/v1/models")
        stage.get_ready()
        expect(page.locator("#error")).to_be_empty()


def test_the_strip_follows_the_server_from_loading_to_gone(browser):
    with Stage(warm=False) as stage, visiting(browser, stage.url) as page:
        stage.say(Loading("downloading", 0.25))
        expect(page.locator("#loading-stage")).to_have_text("downloading: 25%")
        expect(page.locator("#speak")).to_be_disabled()
        stage.get_ready("compiled")
        page.click("#speak")
        expect(page.locator("#loading")).to_be_hidden()
        expect(page.locator("#queued")).to_have_text("1")
        stage.begin(stage.job())
        expect(page.locator("#workers")).to_have_text("cpu · compiled · 1 active")
        stage.pool.stop()
        stage.leave.set()
        expect(page.locator("#server-status")).to_have_text("Not reachable")


def test_a_dialogue_is_cast_as_the_server_would_cast_it(browser):
    with Stage(voice="oak") as stage, visiting(browser, stage.url) as page:
        page.fill("#text", "Speaker 1: A.\nSpeaker 2: B.\nSpeaker 3: C.\nSpeaker 4: D.")
        for row, voice in enumerate(stage.pool.library.cast([None] * 4)):
            expect(page.locator(f"#voice-{row}")).to_have_value(voice.name)


def test_the_voices_follow_the_model(browser, tmp_path):
    (tmp_path / "heard.wav").touch()
    (tmp_path / "made.pt").symlink_to(REALTIME_VOICES / "hz200.pt")
    with (
        Stage(prompted=False, warm=False, capabilities=REALTIME, voices=tmp_path) as stage,
        visiting(browser, stage.url) as page,
    ):
        expect(page.locator("#voice-0")).to_contain_text("heard")
        stage.get_ready()
        expect(page.locator("#voice-0 option")).to_have_text(["made"])
        expect(page.locator("#voice-1")).to_have_value("made")


def test_it_asks_for_the_key_keeps_the_one_that_works_and_leaves_it_out_of_the_code(browser):
    with Stage(prompted=False, api_key="open-sesame") as stage, visiting(browser, stage.url) as page:
        page.fill("#key", "wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#key-error")).to_contain_text("does not accept")
        page.fill("#key", "open-sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#key-dialog")).to_be_hidden()
        page.click("#ask-key")
        page.fill("#key", "open-sesam")
        page.keyboard.press("Enter")
        expect(page.locator("#key-error")).to_contain_text("does not accept")
        page.click("#cancel-key")
        speak(page)
        page.reload()
        expect(page.locator("#takes button")).to_have_count(1)
        speak(page)
        expect(page.locator("#snippet")).to_contain_text("$WORKERPOOL_API_KEY")
        assert "sesame" not in page.content()


def test_the_policy_forbids_inline_code_and_markup_from_strings(browser, stage):
    policy = stage.call("/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    with browser.new_page() as page:
        page.goto(stage.url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>bold</b>'")
