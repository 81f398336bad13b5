"""From the pieces of a script to who says which words, and where the pauses go."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from workerpool.messages import Turn
from workerpool.text.cleaning import has_words
from workerpool.text.incremental.patterns import whole_words
from workerpool.text.incremental.turns import CleanedTurns, TypedTurns, Words
from workerpool.text.labels import MAX_LABEL_CHARS, Who, label_in_doubt, possible_label
from workerpool.text.markup import MarkupStream
from workerpool.text.markup.rewriting import LONG_DOUBT_CHARS
from workerpool.text.script import Passage, VoiceOption, voices_of
from workerpool.text.stream_labels import ListedNames, StreamLabels


@dataclass
class Settled:
    """More of a script. Its first passage may be only a pause."""

    passages: list[Passage] = field(default_factory=list)
    # In the order of their labels, with those who say nothing. None speaks above the first label.
    speakers: dict[Who | None, int] = field(default_factory=dict)  # Each one's `Turn.speaker`.
    continues: bool = False  # The first turn goes on the last one before it, after one space.


class ScriptStream:
    """Releases words as soon as later text cannot change them. Together they are what `parse_script` gives.

    The exceptions are the rules that look ahead: `StreamLabels` decides which names are labels, text above the
    first label has no speaker, and `Dialogue` is left to choose the voices. And if a line's last word has gone out
    at a space, the stop that ends the line comes after that space.
    """

    def __init__(self, voice: VoiceOption, *, normalize: bool = True, names: ListedNames | None = None) -> None:
        self._voices = voices_of(voice)
        self._markup = MarkupStream(self._voices, normalize=normalize, holds_spaces=False)
        self._labels = StreamLabels(self._voices, names)
        self._speaker: Who | None = None
        self._turns = CleanedTurns() if normalize else TypedTurns()
        self._line = ""  # What the turns have not taken of the last line.
        self._at_line_start = True
        self._unjudged: str | None = None  # The first words of a line that went out before any colon came.
        self._unread: list[str] = []
        self._unread_chars = 0
        self._settled = Settled()
        self._has_words = False

    @property
    def held(self) -> int:
        """How many characters the next `feed` may have to read again."""
        return self._markup.held + len(self._line) + self._turns.held + self._unread_chars

    def feed(self, piece: str, *, final: bool = False) -> Settled:
        """Nothing is released before the first word. Raises InvalidRequest for a bad pause tag or an unclear name."""
        piece = self._markup.feed(piece, final=final)
        in_doubt = len(self._line) + self._turns.held
        self._unread.append(piece)
        self._unread_chars += len(piece)
        if not final and in_doubt > max(LONG_DOUBT_CHARS, 8 * self._unread_chars):
            return Settled()
        if self._labels.awaits_second_name(self._unlabelled_lines(final=final)) and not final:
            return Settled()
        for line in self._read_lines():
            self._end_line(line)
        if final:
            self._end_line(self._line)
            self._line = ""
        self._add_words(whole_words(self._line))
        self._collect(final=final)
        if not self._has_words:
            return Settled()
        settled, self._settled = self._settled, Settled()
        return settled

    def _unlabelled_lines(self, *, final: bool) -> Iterator[str]:
        """Those that `StreamLabels` has yet to read."""
        text = self._line + "".join(self._unread)
        first, *others = (text if final else whole_words(text)).split("\n")
        if self._at_line_start:
            yield first
        elif self._unjudged is not None:
            yield self._unjudged + first
        yield from others

    def _read_lines(self) -> list[str]:
        """Those that have ended."""
        *lines, self._line = (self._line + "".join(self._unread)).split("\n")
        self._unread, self._unread_chars = [], 0
        return lines

    def _end_line(self, line: str) -> None:
        if self._at_line_start:
            line = self._after_label(line)
        elif self._unjudged is not None:
            self._labels.read(self._unjudged + line)  # It has no label, but it may start with a name to refuse.
        self._turns.end_line(line)
        self._at_line_start, self._unjudged = True, None

    def _add_words(self, words: str) -> None:
        if not words or (self._at_line_start and label_in_doubt(words, self._voices)):
            return
        self._line = self._line[len(words) :]
        if self._at_line_start and possible_label(words, self._voices):
            words = self._after_label(words)
        elif self._at_line_start:
            self._unjudged = ""
        self._at_line_start = False
        if (rest := self._turns.add_words(words)) is None:
            rest = words
        elif self._unjudged is not None:
            self._unjudged = (self._unjudged + words)[:MAX_LABEL_CHARS]
        self._line = rest + self._line

    def _after_label(self, start: str) -> str:
        if not (label := self._labels.read(start)):
            return start
        self._collect(final=True)
        self._speaker = label.who
        self._speaker_index()
        return start[label.end :]

    def _speaker_index(self) -> int:
        return self._settled.speakers.setdefault(self._speaker, len(self._settled.speakers))

    def _collect(self, *, final: bool) -> None:
        passages = self._settled.passages
        for part in self._turns.take(final=final):
            if isinstance(part, Words):
                self._add_turn(part)
            else:
                last = passages.pop() if passages else Passage([])
                passages.append(Passage(last.turns, last.pause + part))

    def _add_turn(self, words: Words) -> None:
        settled = self._settled
        self._has_words = self._has_words or has_words(words.text)
        if not settled.passages:
            settled.continues = words.continues
        settled.passages.append(Passage([Turn(self._speaker_index(), words.text)]))
