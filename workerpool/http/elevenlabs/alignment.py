"""When each character is said.

The models mark where a turn ends, and nothing inside it. So each sentence is made as a job of its own, and its
characters share its time evenly.
"""

import difflib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from workerpool.messages import Turn
from workerpool.pool import Prepared
from workerpool.text.breaks import sentence_ends
from workerpool.text.cleaning import has_words
from workerpool.text.lexicon import as_written, part_of
from workerpool.text.script import Passage

UNSPOKEN_WORDS = 200  # How many words of labels, addresses and tags may come before a sentence.

_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")
_AFTER_A_WORD = regex.compile(r"[^\s\p{L}\p{N}]*\s*")


class Character(NamedTuple):
    text: str
    start: float  # Seconds.
    end: float


Timed = tuple[list[Character], list[Character]]  # Of the text as it was sent, and as it was cleaned.


def spread(text: str, start: float, end: float) -> list[Character]:
    step = (end - start) / max(1, len(text))
    return [Character(letter, start + at * step, start + (at + 1) * step) for at, letter in enumerate(text)]


def by_sentence(prepared: Prepared) -> Prepared:
    """A job for each sentence. The marks inside a longer job need not match its turns, but its end is certain."""
    passages: list[Passage] = []
    for passage in prepared.passages:
        jobs = [[sentence] for turn in passage.turns for sentence in _sentences(turn)] or [[]]
        passages += [*map(Passage, jobs[:-1]), Passage(jobs[-1], passage.pause)]
    return prepared.with_script(passages, prepared.voices)


def _sentences(turn: Turn) -> Iterator[Turn]:
    text, start = turn.text, 0
    for end in sentence_ends(text):
        if has_words(text[start:end]) and has_words(text[end:]):
            yield part_of(turn, start, end)
            start = end + text.startswith(" ", end)
    yield part_of(turn, start, len(text))


class Aligner:
    """Times a request's text, both as it was sent and as it was cleaned, while its sentences are finished."""

    def __init__(self, text: str, prepared: Prepared) -> None:
        self._text, self._words = text, list(_WORD.finditer(text))
        self._sentences = [as_written(turn) for passage in prepared.passages for turn in passage.turns]
        self.sentence_count = self._word_count = self._characters = 0  # How many of each have been timed.

    def advance(self, spans: Sequence[tuple[float, float]], seconds: float | None = None) -> Timed:
        """The characters that these jobs' spans newly time. With the `seconds` of the whole audio, all the rest."""
        sent: list[Character] = []
        cleaned: list[Character] = []
        for start, end in spans[self.sentence_count :]:
            sentence = self._sentences[self.sentence_count]
            self.sentence_count += 1
            before, said = self._take(sentence)
            sent += spread(before, start, start) + spread(said, start, end)
            cleaned += spread(sentence + " " * (self.sentence_count < len(self._sentences)), start, end)
        if seconds is not None:
            sent += spread(self._text[self._characters :], spans[-1][1] if spans else 0, seconds)
        return sent, cleaned

    def _take(self, sentence: str) -> tuple[str, str]:
        """The sent text up to the end of this cleaned sentence: what is not spoken before it, and then itself."""
        wanted = _WORD.findall(sentence)
        nearby = self._words[self._word_count : self._word_count + 2 * len(wanted) + UNSPOKEN_WORDS]
        if not (span := _find(wanted, [word[0] for word in nearby])):
            return "", ""
        after = _AFTER_A_WORD.match(self._text, nearby[span[-1]].end())
        assert after
        start, first, self._characters = self._characters, nearby[span[0]].start(), after.end()
        self._word_count += span[-1] + 1
        return self._text[start:first], self._text[first : self._characters]


def _find(wanted: list[str], words: list[str]) -> range:
    """Where the wanted words are. Cleaning may have changed some of them, and dropped others between them."""
    if words[: len(wanted)] == wanted:
        return range(len(wanted))
    *blocks, _ = difflib.SequenceMatcher(None, wanted, words).get_matching_blocks()
    return range(blocks[0].b, blocks[-1].b + blocks[-1].size) if blocks else range(0)
