"""The labels of a script that arrives a line at a time, so that no rule can see all of it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from workerpool.errors import InvalidRequest
from workerpool.text.cleaning import has_words
from workerpool.text.labels import Form, Label, Voices, Who, possible_label
from workerpool.text.pauses import PAUSE_TAG
from workerpool.text.speakers import check_mapping, may_be_speaker, unclear_names

MAX_AWAITED_CHARS = 10_000  # How much text may wait for a second name.


@dataclass
class ListedNames:
    """The names that have taken a list's voices. Streams that share one keep each name's voice."""

    shown: dict[Who, str] = field(default_factory=dict)  # In the list's order.
    first_aside: str = ""  # What the first name had in parentheses.


class StreamLabels:
    """Names take a list's voices in order of appearance. A name that may get the wrong voice is refused."""

    def __init__(self, voices: Voices, names: ListedNames | None = None) -> None:
        self._voices = voices
        self._certain: set[Who] = set()
        self._names = names or ListedNames()
        self._lines = Counter[Who]()
        self._shown = dict(self._names.shown)  # Every name that may be a speaker's.
        self._has_words = self._has_colons = self._took_a_name = False
        self._second_name_follows = self._spoke_a_name = False

    def awaits_second_name(self, unread: Iterable[str]) -> bool:
        """Whether these lines should wait. Below other text, a first name is a label only if a second one follows."""
        if isinstance(self._voices, Mapping) or len(self._voices) < 2 or self._certain or self._names.shown:
            return False
        first: Who | None = None
        is_below_text, waiting = self._has_words, 0
        for line in unread:
            label = possible_label(line, self._voices)
            if waiting > MAX_AWAITED_CHARS or (label and label.is_certain(self._voices)):
                return False
            if label and label.form is Form.COLON and may_be_speaker(label, 1):
                self._second_name_follows = first not in (None, label.who)
                if self._second_name_follows or not is_below_text:
                    return False
                first = label.who
            is_below_text = is_below_text or has_words(PAUSE_TAG.sub("", line))
            waiting += 0 if first is None else len(line) + 1
        return first is not None and waiting <= MAX_AWAITED_CHARS

    def read(self, line: str) -> Label | None:
        """Give it each line once, or the start of each. Raises InvalidRequest."""
        label = possible_label(line, self._voices)
        if label and label.is_certain(self._voices):
            self._add_certain(label)
        elif label:
            label = self._add_name(label) if len(self._voices) > 1 and label.is_like_a_name else None
        self._has_words = self._has_words or has_words(PAUSE_TAG.sub("", line))
        self._has_colons = self._has_colons or bool(label and label.form is not Form.BRACKETS)
        return label

    def _add_certain(self, label: Label) -> None:
        if self._took_a_name:  # Those names were text after all, and have gone unspoken.
            raise self._unclear()
        if isinstance(self._voices, Mapping) and isinstance(label.who, str) and label.who not in self._voices:
            check_mapping(self._voices, self._certain, [label])
        self._certain.add(label.who)

    def _add_name(self, name: Label) -> Label | None:
        if name.form is Form.BRACKETS and self._has_colons:
            return None
        self._lines[name.who] += 1
        if not may_be_speaker(name, self._lines[name.who]):
            return None
        self._shown.setdefault(name.who, name.shown)
        if isinstance(self._voices, Mapping):
            check_mapping(self._voices, self._certain, [name])
            return None
        return None if self._certain else self._place_in_list(name)

    def _place_in_list(self, name: Label) -> Label | None:
        if name.form is Form.BRACKETS or not name.is_proper_name:
            if len(self._shown) > 1 or self._lines[name.who] > 1:
                raise self._unclear()
            return None
        placed = self._names.shown
        if name.aside and placed.keys() <= {name.who}:  # `Host (Mara)` and `Host (Finn)` may be two speakers.
            if self._names.first_aside not in ("", name.aside):
                raise self._unclear()
            self._names.first_aside = name.aside
        if name.who not in placed:
            if len(placed) == len(self._voices):
                if self._lines[name.who] >= min(self._lines[who] for who in placed):
                    raise self._unclear()
                return None
            if self._spoke_a_name:  # That name was a label after all.
                raise self._unclear()
            placed[name.who] = name.shown
            self._spoke_a_name = len(placed) == 1 and self._has_words and not self._second_name_follows
        if self._spoke_a_name:
            return None  # The only name is text.
        self._took_a_name = True
        return name._replace(who=list(placed).index(name.who) + 1)

    def _unclear(self) -> InvalidRequest:
        return unclear_names(len(self._voices), ((shown, self._lines[who]) for who, shown in self._shown.items()))
