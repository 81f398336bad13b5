"""Who says each block. Labels count only in a script, so that a novel may quote one."""

from collections.abc import Mapping
from typing import NamedTuple

from workerpool.book.sources.manuscript import Block, Kind, Manuscript, Markup, ends_a_sentence
from workerpool.text.cleaning import has_words
from workerpool.text.labels import MAX_LABEL_CHARS, Label, Voices, Who, label_of
from workerpool.text.markup import without_markup
from workerpool.text.script import first_speaker
from workerpool.text.speakers import find_labels

_FEW_LABELS = 3
_MAX_PARAGRAPHS_A_TURN = 4  # On average, in a script of names.


class Casting(NamedTuple):
    parts: list[tuple[Who, Block]]  # With the labels taken out.
    labelled: dict[Who, str]  # Each speaker as shown, in order of first appearance.
    is_script: bool


def with_names_as_labels(blocks: list[Block], voices: Voices) -> list[Block]:
    """A speaker's name above a speech looks like a heading, and must not be taken for one."""

    def is_name(block: Block) -> bool:
        is_bare_line = len(block.text) < MAX_LABEL_CHARS and not {":", "\n"} & set(block.text)
        return block.kind is not Kind.CHAPTER and is_bare_line and _is_whole_label(block.text, voices)

    if len(voices) < 2:
        return blocks
    return [Block(Kind.PARAGRAPH, f"{block.text}:") if is_name(block) else block for block in blocks]


def cast_blocks(book: Manuscript, voices: Voices) -> Casting:
    paragraphs = [block.text for block in book.blocks if block.kind is Kind.PARAGRAPH]
    lines = [_lines(text, voices, normalize=False) for text in paragraphs]
    labels, _ = find_labels([line for paragraph in lines for line in paragraph], voices)
    if _is_script(lines, labels, voices):
        return _cast_script(book, voices)
    if label := next(filter(None, labels), None):
        book.warnings.append(
            f"This reads as prose, so labels such as {label.shown!r} are spoken as text. "
            'If it is a script, give --voice as an object, such as {"Mara": "hazel", "2": "rowan"}.'
        )
    who, shown = first_speaker([], voices)
    return Casting([(who, block) for block in book.blocks], {who: shown}, is_script=False)


def _is_whole_label(text: str, voices: Voices) -> bool:
    label = label_of(f"{text}:", voices)
    return label is not None and label.end > len(text)


def _lines(text: str, voices: Voices, *, normalize: bool) -> list[str]:
    """With one voice, no rule finds a label that is not at the start of a line already."""
    return (without_markup(text, voices, normalize=normalize) if normalize or len(voices) > 1 else text).split("\n")


def _is_script(paragraphs: list[list[str]], labels: list[Label | None], voices: Voices) -> bool:
    """The more the caller's voices fit the labels, the less of the text they need to cover."""
    found = list(filter(None, labels))
    if not found or isinstance(voices, Mapping):
        return any(label.who in voices for label in found)
    lines = [line for paragraph in paragraphs for line in paragraph]
    opens_with_label = not any(map(ends_a_sentence, lines[: labels.index(found[0])]))
    if isinstance(found[0].who, int):
        fits_voices = len(voices) > 1 and len({label.who for label in found}) > 1
        if fits_voices or (opens_with_label and (found[0].who < 2 or len(found) > 1)):
            return True
    elif len(found) > _FEW_LABELS and len(paragraphs) <= len(found) * _MAX_PARAGRAPHS_A_TURN:
        return True
    return (opens_with_label or len(found) > 1) and 2 * len(found) > len(paragraphs)


def _cast_script(book: Manuscript, voices: Voices) -> Casting:
    lines = [
        _lines(block.text, voices, normalize=book.markup is Markup.TYPED) if block.kind is Kind.PARAGRAPH else []
        for block in book.blocks
    ]
    labels, warnings = find_labels([line for paragraph in lines for line in paragraph], voices)
    book.warnings += warnings
    who, shown = first_speaker(labels, voices)
    narrator = who  # The first speaker reads the headings.
    casting = Casting([], {who: shown}, is_script=True)
    remaining = iter(labels)
    for block, paragraph in zip(book.blocks, lines, strict=True):
        turns: list[tuple[Who, list[str]]] = [(who, [])] if paragraph else [(narrator, [block.text])]
        for line, label in zip(paragraph, remaining, strict=False):
            if label:
                who = label.who
                casting.labelled.setdefault(who, label.shown)
                turns.append((who, []))
            turns[-1][1].append(line[label.end :] if label else line)
        for speaker, turn in turns:
            if has_words(text := "\n".join(turn)) or not paragraph:
                casting.parts.append((speaker, block._replace(text=text)))
    return casting
