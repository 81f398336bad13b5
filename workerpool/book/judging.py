"""Whether a take can be right for its text, and which of several is best."""

import math
from collections.abc import Iterable

import regex

from workerpool.audio.shaper import Shaper
from workerpool.audio.whisper import WHISPER_RATE, Whisper, word_errors
from workerpool.book.store import Hearing, Take
from workerpool.text.duration import usual_seconds

# As multiples of the usual length. The fastest readers reach about 0.7, and a short text varies most.
SHORTEST, LONGEST, SPARE_SECONDS = 0.55, 2.2, 3
MOST_MISMATCH = 0.1
FORGIVEN_LETTERS = 3  # Whisper often misspells a name, which would condemn any short piece.

_UNSPOKEN = regex.compile(r"[^\p{L}\p{M}\p{N}]+")


def longest_seconds(text: str) -> float:
    """A take is stopped here."""
    return LONGEST * usual_seconds(text) + SPARE_SECONDS


def doubt(take: Take, text: str) -> str | None:
    """What seems wrong with it, in words for the user."""
    if take.cut:
        return f"ran on for {longest_seconds(text):.0f} s, and was cut"
    if take.seconds < SHORTEST * (usual := _seconds_of_words(text)):
        return f"takes {take.seconds:.1f} s, where {usual:.1f} s is usual"
    if take.heard and take.heard.mismatch > MOST_MISMATCH:
        return f"was heard as {take.heard.text!r}"
    return None


def best(takes: Iterable[Take], text: str) -> Take | None:
    """One with no doubt, or else the nearest to the text in its words and then its length. Never a silent one."""

    def faults(take: Take) -> tuple[bool, float, float]:
        mismatch = take.heard.mismatch if take.heard else 0
        return bool(doubt(take, text)), mismatch, abs(math.log(take.seconds / _seconds_of_words(text)))

    return min((take for take in takes if take.seconds), key=faults, default=None)


def hear(whisper: Whisper, pcm: bytes, language: str, texts: Iterable[str]) -> Hearing:
    """Whisper may spell a word as it is written or as the lexicon says it, so the nearest of `texts` counts.

    Letters are compared, not words: some languages have no spaces, and a misspelt name is mostly right.
    """
    shaper = Shaper(WHISPER_RATE, 1)
    transcript = whisper.transcribe(shaper.feed(pcm) + shaper.finish(), language)
    heard = "".join(whisper.words(transcript))

    def mismatch(text: str) -> float:
        said = "".join(whisper.words(text))
        return max(0, word_errors(said, heard) - FORGIVEN_LETTERS) / max(1, len(said))

    return Hearing(whisper.name, transcript, round(min(map(mismatch, texts)), 3))


def _seconds_of_words(text: str) -> float:
    return usual_seconds(_UNSPOKEN.sub(" ", text).strip())
