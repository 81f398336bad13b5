"""Headless Chromium, and a record of what a page sends to the loudspeaker."""

import contextlib
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000  # It only keeps a broken test from hanging.
FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--use-fake-device-for-media-stream",
)
_TAP = """
window.pieces = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  pieces.push({ at: Math.round(when * this.buffer.sampleRate), samples: this.buffer.getChannelData(0).slice() });
  start.call(this, when);
};
"""
_HOLD = """() => {
  const { resume } = AudioContext.prototype;
  AudioContext.prototype.resume = function () {
    window.release = () => (AudioContext.prototype.resume = resume).call(this);
    return this.suspend();
  };
}"""


@contextlib.contextmanager
def chromium():
    """It runs an event loop in this thread, so keep it no longer than a module."""
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@contextlib.contextmanager
def visiting(browser, url, before=lambda page: None, **options):
    """A page that must throw nothing, break no policy, and load nothing from elsewhere."""
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(_TAP)
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith((url, "blob:", "data:")) or faults.append(sent.url))
        before(page)
        page.goto(url)
        yield page
        assert not faults


@contextlib.contextmanager
def audio_clock_held(page):
    """Playback that is asked for in the block stays at its first sample until the block ends."""
    page.evaluate(_HOLD)
    yield
    page.evaluate("release()")


def played(page) -> tuple[bytes, int]:
    """The PCM that was played since the last call, and the number of gaps or overlaps in it."""
    pieces = page.evaluate("pieces.splice(0).map(({at, samples}) => [at, samples.map((s) => s * 32768).join()])")
    starts = [at for at, _ in pieces]
    audio = [np.array(samples.split(","), dtype=np.int16) for _, samples in pieces]
    gaps = sum(at + len(piece) != following for at, piece, following in zip(starts, audio, starts[1:], strict=False))
    return b"".join(piece.tobytes() for piece in audio), gaps


def overflows(page) -> bool:
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
