"""Where unfinished text can be divided without changing what a pattern matches in it."""

import regex

from workerpool.text.markup.rewriting import unfinished

# Chinese and Japanese have no spaces, but the cleaner puts one after each of these stops.
_WIDE_STOPS = "。、\uff01\uff0c\uff1b\uff1f"
_LAST_GAP = regex.compile(
    rf"\s++|(?<=[{_WIDE_STOPS}])(?=[[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}]&&\p{{L}}])", regex.V1 | regex.REVERSE
)


def whole_words(text: str) -> str:
    """The text through its last gap between words."""
    gap = _LAST_GAP.search(text)
    return text[: gap.end()] if gap else ""


class PatternBuffer:
    """Holds text back from the word in which an unfinished match begins."""

    def __init__(self, pattern: regex.Pattern[str]) -> None:
        self.held = ""
        self._pattern = pattern

    def settled(self, words: str, *, final: bool) -> str:
        """Add words, and take the text whose matches are certain. A gap must follow `words`, unless it is final."""
        if not (words or final):
            return ""
        text = self.held + words
        end = len(text) if final else self._settled_end(text)
        self.held = text[end:]
        return text[:end]

    def _settled_end(self, text: str) -> int:
        with_gap = text if text[-1] in _WIDE_STOPS else text + " "
        cut_short = unfinished(self._pattern).search(with_gap, partial=True)
        if not cut_short or cut_short.start() >= len(text):
            return len(text)
        end = _gap_before(text, cut_short.start())
        for start, stop in reversed([match.span() for match in self._pattern.finditer(text)]):
            if start < end < stop:
                end = _gap_before(text, start)
        return end


def _gap_before(text: str, at: int) -> int:
    gap = _LAST_GAP.search(text, 0, at)
    return gap.start() if gap else 0
