"""Turns other tools' formats into plain lines, with each label at the start of one.

Whole texts and streams pass through the same rules, before any label is read. Every repeat in a rule is bounded,
or possessive and unable to pass the next place where its pattern could start. That keeps the time linear.
"""

from workerpool.text.labels import Voices
from workerpool.text.markup import bare_names, json_script, latex, layout, markdown, subtitles, tags
from workerpool.text.markup.rewriting import Rewriter

__all__ = ["MarkupStream", "without_markup"]


class MarkupStream:
    def __init__(self, voices: Voices, *, normalize: bool, holds_spaces: bool = True) -> None:
        """Without `normalize`, only the rules that find labels apply."""
        rules = [layout.LINE_ENDS, json_script.TURNS]
        if normalize:
            rules += [subtitles.CUES, tags.rule_for(voices), markdown.UNSPOKEN, markdown.TABLES, latex.MATH]
            rules += [layout.OPENING_PAUSES]
        if len(voices) > 1:
            rules += [layout.INLINE_LABELS, bare_names.rule_for(voices)]
        self._rewriters = [Rewriter(rule, holds_spaces=holds_spaces) for rule in rules]

    @property
    def held(self) -> int:
        return sum(rewriter.held for rewriter in self._rewriters)

    def feed(self, piece: str, *, final: bool = False) -> str:
        """Every line end is a line feed. After the `final` piece, the stream can be used again."""
        for rewriter in self._rewriters:
            piece = rewriter.feed(piece, final=final)
        return piece


def without_markup(text: str, voices: Voices, *, normalize: bool) -> str:
    """A whole text. Raises InvalidRequest for a JSON script that cannot be read."""
    lines = MarkupStream(voices, normalize=normalize).feed(
        markdown.without_named_references(text) if normalize else text, final=True
    )
    json_script.check_all_read(text, lines)
    return lines
