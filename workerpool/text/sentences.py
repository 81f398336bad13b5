"""Sentences out of text that arrives in pieces."""

import regex

from workerpool.text.breaks import MAX_TURN_CHARS, last_lesser_break, sentence_ends
from workerpool.text.labels import disarm_start
from workerpool.text.markup import MarkupStream
from workerpool.text.pauses import PAUSE_TAG
from workerpool.text.script import VoiceOption, is_speakable, voices_of

# Only a link, or text with no spaces, gets this far without a cut.
MAX_BUFFER_CHARS = 4000

_GAP = regex.compile(r"\s|(?<=[\uff0c、])\w")
# The start of a pause tag or a link that has not ended yet. One that is this long is ordinary text.
_IN_A_TAG = regex.compile(r"(?<=\[[^\[\]]{0,200}+|\]\([^()]{0,200}+|<(?i:break|v )[^<>]{0,60})")
# A direction may hold a stop, as in `Finn (sighs. Then loudly):`.
_IN_A_LABEL = regex.compile(r"(?<=^\n[^\n:(]{1,60}\([^()\n]{0,100})(?!\n)")
_STOP = regex.compile(r"(?:[!?]|(?<!\d)\.)[\"'”\u2019»)\]*_`]{0,4}\s*\Z", regex.REVERSE)
# Only the next word shows whether these end a sentence. With no next word, they do.
_LIKELY_STOP = regex.compile(r"(?:[!?]|\.\.|\bNo\.)\W*\Z", regex.REVERSE)
_OPEN_MARKUP = regex.compile(r"[\[{<|$\\]")
_RECENT_CHARS = 600


class SentenceStream:
    """Releases each sentence once it is certainly complete. Where the pieces were cut makes no difference.

    Each sentence is a script of its own. What has nothing to say, such as a label or a pause tag alone on its
    line, goes out with the next sentence. The request's `voice` option decides what a label is.
    """

    def __init__(self, voice: VoiceOption = None, *, normalize: bool = True) -> None:
        self.voices = voices_of(voice)
        self._markup = MarkupStream(self.voices, normalize=normalize)
        self._buffer = "\n"  # A sentence that starts a line keeps the line end before it.
        self._wordless = ""
        self._recent = "\n"  # The end of the text, as it came.

    @property
    def held(self) -> int:
        """How many characters of unfinished markup, such as a table, the next call may have to read."""
        return self._markup.held

    @property
    def looks_complete(self) -> bool:
        """Whether the text ends in a stop that follows no digit or abbreviation, and is inside no markup."""
        text = self._recent
        if not _STOP.search(text) or not (self.held or self._buffer.strip()):
            return False
        if self.held > len(text) or _OPEN_MARKUP.search(text, len(text) - self.held):
            return False
        text = text.rstrip()
        is_stop = _LIKELY_STOP.search(text) or any(sentence_ends(text + " ", len(text)))
        return (
            bool(is_stop)
            and not _IN_A_TAG.match(text, len(text))
            and not _IN_A_LABEL.match(self._buffer, len(self._buffer))
        )

    def feed(self, piece: str) -> list[str]:
        self._recent = (self._recent + piece)[-_RECENT_CHARS:]
        return self._split(self._markup.feed(piece))

    def end_sentence(self) -> list[str]:
        """Release a sentence that `looks_complete`. What follows goes on in the same line."""
        return self._split(self._markup.feed("", final=True)) + self._release(len(self._buffer))

    def flush(self) -> list[str]:
        """Whatever is left, speakable or not. The stream can then be used again."""
        sentences = self.end_sentence()
        rest, self._wordless = self._wordless.strip(), ""
        self._buffer = self._recent = "\n"
        return [*sentences, rest] if rest else sentences

    def _split(self, piece: str) -> list[str]:
        sentences: list[str] = []
        taken = 0
        while taken < len(piece):
            seen = len(self._buffer)
            more = piece[taken : taken + min(MAX_BUFFER_CHARS - seen, 256)]
            self._buffer += more
            taken += len(more)
            while end := self._first_end(seen):
                sentences += self._release(end)
                seen = 0
        return sentences

    def _first_end(self, seen: int) -> int:
        """Where to cut the buffer, or 0. Its first `seen` characters are known to call for no cut."""
        text = self._buffer
        end = next((end for end in sentence_ends(text, seen) if self._may_cut(end)), 0)
        gaps = _GAP.finditer(text, max(seen, MAX_TURN_CHARS), end or len(text))
        end = next((gap.start() for gap in gaps if self._may_cut(gap.start())), end)
        return end or (last_lesser_break(text) if len(text) == MAX_BUFFER_CHARS else 0)

    def _may_cut(self, at: int) -> bool:
        return at > 0 and not (_IN_A_TAG.match(self._buffer, at) or _IN_A_LABEL.match(self._buffer, at))

    def _release(self, end: int) -> list[str]:
        text, self._buffer = self._buffer[:end], self._buffer[end:]
        if text[:1] != "\n":
            start = 0  # After any pause tags, which would be spoken if their brackets were disarmed too.
            while pause := PAUSE_TAG.match(text, len(text) - len(text[start:].lstrip())):
                start = pause.end()
            text = text[:start] + disarm_start(text[start:], self.voices)
        self._wordless += text
        if len(self._wordless) < MAX_BUFFER_CHARS and not is_speakable(text.lstrip(), self.voices):
            return []
        sentence, self._wordless = self._wordless.strip(), ""
        return [sentence] if sentence else []


def split_sentences(text: str) -> list[str]:
    """For text that has been cleaned already."""
    stream = SentenceStream(normalize=False)
    return stream.feed(text) + stream.flush()
