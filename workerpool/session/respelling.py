"""Applies a lexicon to words that arrive a few at a time."""

from workerpool.messages import Turn
from workerpool.text import Settled
from workerpool.text.cleaning import has_words
from workerpool.text.lexicon import Lexicon
from workerpool.text.script import Passage


class Respeller:
    """Holds back the last words of a turn for as long as they could start a longer entry."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._held = Settled()
        self._begun = False

    def feed(self, settled: Settled, *, final: bool) -> Settled:
        if not (settled.passages or final):
            return settled
        whole = _joined(self._held, settled)
        ready, self._held = (whole, Settled()) if final else self._divided(whole)
        self._begun = self._begun or any(has_words(turn.text) for part in ready.passages for turn in part.turns)
        if not (self._begun or final):  # A request cannot start with only a pause.
            ready, self._held = Settled([], whole.speakers), whole
        return Settled(self._lexicon.respell(ready.passages), ready.speakers, ready.continues)

    def _divided(self, whole: Settled) -> tuple[Settled, Settled]:
        """What later words cannot change, and the rest."""
        *passages, open_passage = whole.passages
        if open_passage.pause or not open_passage.turns:
            return whole, Settled()
        *turns, last = open_passage.turns
        if (end := self._lexicon.settled_length(last.text)) == len(last.text):
            return whole, Settled()
        continues = bool(end) or (whole.continues and not passages and not turns)
        rest = Turn(0, last.text[end + 1 :] if end else last.text)
        turns += [Turn(last.speaker, last.text[:end])] if end else []
        passages += [Passage(turns)] if turns else []
        held = Settled([Passage([rest])], {list(whole.speakers)[last.speaker]: 0}, continues)
        return Settled(passages, whole.speakers, whole.continues), held


def _joined(held: Settled, more: Settled) -> Settled:
    if not held.passages:
        return more
    speakers = dict(held.speakers)
    indexes = [speakers.setdefault(who, len(speakers)) for who in more.speakers]
    before = list(held.passages)
    after = [Passage([Turn(indexes[t.speaker], t.text) for t in p.turns], p.pause) for p in more.passages]
    if more.continues and after and after[0].turns and not before[-1].pause:
        (*earlier, last), (first, *later) = before.pop().turns, after[0].turns
        after[0] = Passage([*earlier, Turn(last.speaker, f"{last.text} {first.text}"), *later], after[0].pause)
    return Settled(before + after, speakers, held.continues)
