"""Which of the names that start lines are speakers. When that is in doubt, the script is refused."""

from collections import Counter
from collections.abc import Iterable, Mapping

import regex

from workerpool.errors import InvalidRequest
from workerpool.text.labels import Form, Label, MappedName, Voices, Who, possible_label
from workerpool.text.markup.bare_names import BARE_NAME

# These open a remark or a section, and are taken for a speaker only on better evidence.
_REMARK = regex.compile(
    r"""(?: note|nb|n\.b\.|ps|p\.s\.|tip|hint|warning|caution|important|remember|reminder|example|summary|update|source
          | disclaimer|ingredient|step|part|chapter|section|episode|scene|setting|title|topic|subject|date|time|duration
          | intro|introduction|outro|conclusion|music|sfx|sound|laughter|laugh|applause )s?(?!\w)""",
    regex.VERBOSE,
)
_NOTE = regex.compile(r"note|nb|n\.b\.|ps|p\.s\.|tip|hint|warning")
_FIRST_NAME = regex.compile(r"(.+?)(?:,| [-\u2013—*_])")  # Of `Finn, laughing` or `Finn *laughs*`.
_MAX_LISTED = 12


def find_labels(lines: list[str], voices: Voices) -> tuple[list[Label | None], list[str]]:
    """Each line's label, if it has one under these voices; and warnings about names that are read as text."""
    possible = [possible_label(line, voices) for line in lines]
    labels = [label if label and label.is_certain(voices) else None for label in possible]
    above_speech = _repeated_bare_names(lines) if len(voices) > 1 else []
    if not isinstance(voices, Mapping) and len(voices) > 1 and not any(labels):
        labels = _leading_names(possible, len(voices))
        if not any(labels) and len(candidates := Counter(name.shown for name in above_speech)) > 1:
            raise unclear_names(len(voices), candidates.items())
    found = list(filter(None, labels))
    speakers = {label.who for label in found}
    unknown = [name for name, label in zip(possible, labels, strict=True) if name and not label]
    if any(label.form is not Form.BRACKETS for label in found):
        unknown = [name for name in unknown if name.form is not Form.BRACKETS]
    counts = Counter(name.who for name in unknown)
    strangers = [name for name in unknown if may_be_speaker(name, counts[name.who])] + above_speech
    if isinstance(voices, Mapping):
        check_mapping(voices, speakers, [label for label in found if label.who not in voices] + strangers)
    if len(voices) < 2:
        return labels, []
    known = {label.shown.casefold() for label in found}
    strangers += [name for name in unknown if (first := _FIRST_NAME.match(name.shown)) and first[1].casefold() in known]
    return labels, [
        f"{shown!r} starts {count} line{'s' * (count > 1)} but has no voice, so the turn above goes on. "
        "Map it if it speaks."
        for shown, count in Counter(name.shown for name in strangers).most_common(_MAX_LISTED)
    ]


def labels_and_names(lines: list[str]) -> tuple[list[str], list[str]]:
    """The labels that hold with no voices given, and the names that a mapping would make labels."""
    possible = [label for line in lines if (label := possible_label(line, []))]
    counts = Counter(label.who for label in possible)
    found = [label for label in possible if label.is_certain([]) or may_be_speaker(label, counts[label.who])]
    found = [label for label in found if label.form is not Form.BRACKETS or label.is_certain([])] or found
    first: dict[Who, Label] = {}
    for label in found + _repeated_bare_names(lines):
        first.setdefault(label.who, label)
    labels = [label.shown for label in first.values() if label.is_certain([])]
    return labels, [label.shown for label in first.values() if not label.is_certain([])][:_MAX_LISTED]


def may_be_speaker(name: Label, lines: int) -> bool:
    """Whether words that start this many lines look like somebody's name."""
    return (name.is_like_a_name if lines > 1 else name.is_proper_name) and not _REMARK.match(str(name.who))


def check_mapping(voices: Mapping[Who, str], labelled: set[Who], strangers: list[Label]) -> None:
    """A mapped name with no line, beside a name with no voice, is most likely mistyped."""
    if strangers and (silent := [who for who in voices if who not in labelled]):
        raise InvalidRequest(
            f"voice maps {_listed(map(key_of, silent))}, with no line in the script, and lines start with "
            f"{_listed(name.shown for name in strangers)}, which it does not map. Correct the spelling, map each "
            "speaker, or leave out the names that have no line.",
            param="voice",
        )


def unclear_names(count: int, names: Iterable[tuple[str, int]]) -> InvalidRequest:
    """`names` has each name with the number of lines that it starts."""
    candidates = ", ".join(f"{shown!r} ({lines})" for shown, lines in list(names)[:_MAX_LISTED])
    return InvalidRequest(
        f"Cannot tell which names the {count} voices are for. These start lines: {candidates}. "
        'Give voice as an object from name to voice, or use "Speaker 1:" labels.',
        param="voice",
    )


def key_of(who: Who) -> str:
    """A key of the mapping, for a message."""
    return who.typed if isinstance(who, MappedName) else f"Speaker {who}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, list(dict.fromkeys(names))[:_MAX_LISTED]))


def _repeated_bare_names(lines: list[str]) -> list[Label]:
    """Names that stand alone on several lines, as in a screenplay. One that does so once is more likely a heading."""
    found = (BARE_NAME.fullmatch(line.strip()) for line in lines)
    alone = (line["name"] for line in found if line and line["name"][0].isupper())
    names = [Label(name.casefold(), name, 0, Form.COLON) for name in alone]
    counts = Counter(name.who for name in names)
    return [name for name in names if counts[name.who] > 1 and may_be_speaker(name, counts[name.who])]


def _leading_names(possible: list[Label | None], count: int) -> list[Label | None]:
    """The labels of the `count` names that start the most lines, or none if the text is no dialogue."""
    lines = Counter(name.who for name in possible if name)
    possible = [None if name and lines[name.who] == 1 and _NOTE.fullmatch(str(name.who)) else name for name in possible]
    with_colons = [name if name and name.form is Form.COLON and name.is_like_a_name else None for name in possible]
    in_brackets = [name if name and name.is_like_a_name else None for name in possible]
    # In a script of `Host (Mara):` and `Host (Finn):`, the parentheses hold no direction.
    in_full = [name and name._replace(who=f"{name.who} ({name.aside.casefold()})") for name in with_colons]
    for names in with_colons, in_brackets, in_full:
        ranked = Counter(name.who for name in names if name).most_common(count + _MAX_LISTED)
        if len(ranked) < 2:
            continue
        if len(ranked) < count or (len(ranked) > count and ranked[count - 1][1] == ranked[count][1]):
            shown = {name.who: name.shown for name in reversed(names) if name}
            raise unclear_names(count, ((shown[who], starts) for who, starts in ranked))
        chosen = {who for who, _ in ranked[:count]}
        return [name if name and name.who in chosen else None for name in names]
    return [None] * len(possible)
