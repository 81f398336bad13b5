"""From the pieces of a script to who says which words, and where the pauses go."""

from dataclasses import dataclass, field

import regex

from workerpool.messages import Turn
from workerpool.text.breaks import LINE_ENDS
from workerpool.text.cleaning import has_words
from workerpool.text.incremental.patterns import whole_words
from workerpool.text.incremental.turns import CleanedTurns, TypedTurns, Words
from workerpool.text.labels import Label, Who, label_of, may_become_label
from workerpool.text.script import Passage, VoiceOption, voices_of

# Text in doubt is read again with each piece. Past this length, it is read again only once it has grown by an
# eighth, which keeps the time linear.
LONG_DOUBT_CHARS = 2000

_LINE_END = regex.compile(f"\r\n|[{LINE_ENDS}]")


@dataclass
class Settled:
    """More of a script. Its first passage may be only a pause."""

    passages: list[Passage] = field(default_factory=list)
    # In the order of their labels, with those who say nothing. None speaks above the first label.
    speakers: dict[Who | None, int] = field(default_factory=dict)  # Each one's `Turn.speaker`.
    continues: bool = False  # The first turn goes on the last one before it, after one space.


class ScriptStream:
    """Releases words as soon as later text cannot change them. Together they are what `parse_script` gives.

    The exceptions are the rules that look ahead: names are labels only if they are mapped, text above the first
    label has no speaker, and `Dialogue` is left to choose the voices.
    """

    def __init__(self, voice: VoiceOption, *, normalize: bool = True) -> None:
        self._voices = voices_of(voice)
        self._speaker: Who | None = None
        self._turns = CleanedTurns() if normalize else TypedTurns()
        self._line = ""  # What the turns have not taken of the last line.
        self._at_line_start, self._after_cr = True, False
        self._unread: list[str] = []
        self._unread_chars = 0
        self._settled = Settled()
        self._has_words = False

    @property
    def held(self) -> int:
        """How many characters the next `feed` may have to read again."""
        return len(self._line) + self._turns.held + self._unread_chars

    def feed(self, piece: str, *, final: bool = False) -> Settled:
        """Nothing is released before the first word. Raises InvalidRequest for a bad pause tag."""
        in_doubt = self.held - self._unread_chars
        self._unread.append(piece)
        self._unread_chars += len(piece)
        if not final and in_doubt > max(LONG_DOUBT_CHARS, 8 * self._unread_chars):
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

    def _read_lines(self) -> list[str]:
        """Those that have ended. A CRLF is one line end, even in two pieces."""
        if not (text := "".join(self._unread)):
            return []
        *lines, self._line = _LINE_END.split(self._line + (text.removeprefix("\n") if self._after_cr else text))
        self._unread, self._unread_chars, self._after_cr = [], 0, text.endswith("\r")
        return lines

    def _end_line(self, line: str) -> None:
        if self._at_line_start and (label := label_of(line, self._voices)):
            self._change_speaker(label)
            line = line[label.end :]
        self._turns.end_line(line)
        self._at_line_start = True

    def _add_words(self, words: str) -> None:
        if not words:
            return
        label = label_of(words, self._voices) if self._at_line_start else None
        if label:
            self._change_speaker(label)
        elif self._at_line_start and may_become_label(words, self._voices):
            return
        # Until the line's first word is taken, its label stays in it: `[2] ` may yet be `[2] :`.
        if (rest := self._turns.add_words(words[label.end if label else 0 :])) is not None:
            self._line, self._at_line_start = rest + self._line[len(words) :], False

    def _change_speaker(self, label: Label) -> None:
        self._collect(final=True)
        self._speaker = label.who
        self._speaker_index()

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
