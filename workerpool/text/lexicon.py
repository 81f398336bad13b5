"""Pronunciations: whole words, and what the model reads in their place."""

import bisect
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
import regex

from workerpool.errors import InvalidRequest, SetupError, TooLarge
from workerpool.messages import Turn
from workerpool.settings import expand_home
from workerpool.text.breaks import MAX_TURN_CHARS
from workerpool.text.cleaning import clean, has_words, plain, visible
from workerpool.text.decoding import decode_text
from workerpool.text.labels import disarm_turn
from workerpool.text.pauses import PAUSE_TAG
from workerpool.text.script import Passage

MAX_ENTRIES = 5000
MAX_LEXICON_CHARS = 250_000
MAX_FILE_BYTES = 2**21
MAX_ENTRY_CHARS = 200  # On either side.
MAX_ENTRY_TOKENS = 16  # Matching looks this far ahead of each token.
MAX_GROWTH_BYTES = 2**20

# Where a script has no spaces, a word may start at any letter.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\w--[{_UNSPACED}\p{{Hangul}}]]"  # Korean writes its endings straight after a Latin word.
_CUT_WITH_NO_SPACE = regex.compile(rf"[{_UNSPACED}—]")
_TWO_LETTERS = regex.compile(rf"{_LETTER}{{2}}", regex.V1)
# "don't" and "3.5" are one word each, but "Ann's" is "Ann" and "'s".
_TOKEN = regex.compile(
    rf"""
    {_LETTER}++ (?: (?: ['\u2019] (?![sS](?!{_LETTER})) | (?<=\d)[.,](?=\d) ) {_LETTER}++ )*+
    | ['\u2019][sS](?!{_LETTER}) | \p{{Hangul}}++ | \s++ | .\p{{M}}*+
    """,
    regex.V1 | regex.VERBOSE,
)


class _Swap(NamedTuple):
    """Where a pronunciation is in the model's text, and where its word ends in the written one."""

    start: int
    end: int
    written_end: int


class RespeltTurn(Turn, frozen=True):
    """Its `text` is what the model reads."""

    written: str
    swaps: tuple[_Swap, ...] = ()

    def written_offset(self, offset: int) -> int:
        if not (count := bisect.bisect_left(self.swaps, offset, key=lambda swap: swap.start)):
            return offset
        swap = self.swaps[count - 1]
        return swap.written_end + max(0, offset - swap.end)


def as_written(turn: Turn) -> str:
    return turn.written if isinstance(turn, RespeltTurn) else turn.text


def part_of(turn: Turn, start: int, end: int) -> Turn:
    """A slice of the model's text. If it divides a pronunciation, the written word goes with the first part."""
    text = turn.text[start:end].rstrip(" ")
    if not isinstance(turn, RespeltTurn):
        return Turn(turn.speaker, text)
    return RespeltTurn(turn.speaker, text, turn.written[turn.written_offset(start) : turn.written_offset(end)].strip())


class Lexicon:
    """An entry in lower case matches in any case, and one with a capital only as it is. The longest match wins."""

    def __init__(self, entries: Iterable[tuple[str, str]] = (), under: "Lexicon | None" = None) -> None:
        """These entries win over those `under` them. Raises InvalidRequest for a bad one."""
        own: dict[str, str] = {}
        self._starts: set[str] = set(under._starts) if under else set()  # Each entry's first tokens, in lower case.
        for word, said in entries:
            tokens, said = _checked_entry(word, said)
            if own.setdefault("".join(tokens), said) != said:
                raise _bad_entry(word, "has two pronunciations; keep one")
            self._starts.update(itertools.accumulate(token.lower() for token in tokens))
        inherited = under._said.items() if under else ()
        self._said: dict[str, str] = {word: said for word, said in inherited if word.lower() not in own} | own

    def with_entries(self, entries: Mapping[str, str] | None) -> "Lexicon":
        if not entries:
            return self
        if len(entries) > MAX_ENTRIES or sum(map(len, [*entries, *entries.values()])) > MAX_LEXICON_CHARS:
            limits = f"{MAX_ENTRIES:,} entries or {MAX_LEXICON_CHARS:,} characters"
            raise TooLarge(f"The lexicon has over {limits}; keep the words that you need.", param="lexicon")
        return Lexicon(entries.items(), under=self)

    def respell(self, passages: list[Passage]) -> list[Passage]:
        """The passages as the model should read them. A pronunciation is never looked up again."""
        if not self._said:
            return passages
        growth = 0

        def respelt(turn: Turn) -> Turn:
            nonlocal growth
            text, length, taken = turn.text, 0, 0
            pieces: list[str] = []
            swaps: list[_Swap] = []
            for start, end, said in self._matches(text):
                # A sign may touch a word, as in "R&D", but its pronunciation must not.
                before = text[taken:start] or (pieces[-1] if pieces else "")
                said = _gap(before, said) + said + _gap(said, text[end : end + 1])
                growth += len(said.encode()) - len(text[start:end].encode())
                if growth > MAX_GROWTH_BYTES:
                    raise TooLarge("The lexicon adds over 1 MiB to the text; split the text.", param="lexicon")
                pieces += [text[taken:start], said]
                length += start - taken + len(said)
                swaps.append(_Swap(length - len(said), length, taken := end))
            if not swaps:
                return turn
            return RespeltTurn(turn.speaker, disarm_turn("".join(pieces) + text[taken:]), text, tuple(swaps))

        return [
            Passage([*map(respelt, self._with_whole_phrases(passage.turns))], passage.pause) for passage in passages
        ]

    def settled_length(self, text: str) -> int:
        """How much of a text is said the same whatever words follow it. A space comes next, or nothing is left."""
        if not self._said:
            return len(text)
        tokens, offsets = _tokens(text + " ")
        settled = at = 0
        while at < len(tokens):
            if len(tokens) - at < MAX_ENTRY_TOKENS and "".join(map(str.lower, tokens[at:])) in self._starts:
                return settled
            if tokens[at] == " " and text[offsets[at] : offsets[at] + 1] == " ":
                settled = offsets[at]
            at = self._longest(tokens, at)[0]
        return len(text)

    def _with_whole_phrases(self, turns: list[Turn]) -> list[Turn]:
        """Where the cut in a long turn divides an entry, the cut moves to just before it."""
        moved = turns[:1]
        for turn in turns[1:]:
            before, text = moved[-1].text, turn.text
            if moved[-1].speaker == turn.speaker and len(before) + len(text) >= MAX_TURN_CHARS:
                joined = before + ("" if _CUT_WITH_NO_SPACE.match(before[-1:]) else " ") + text
                matches = self._matches(joined[: len(before) + 2 * MAX_ENTRY_CHARS])
                cut = next((start for start, end, _ in matches if start < len(before) < end), 0)
                if has_words(before[:cut]):
                    moved[-1], turn = Turn(turn.speaker, before[:cut].rstrip()), Turn(turn.speaker, joined[cut:])
            moved.append(turn)
        return moved

    def _matches(self, text: str) -> Iterator[tuple[int, int, str]]:
        tokens, offsets = _tokens(text)
        at = 0
        while at < len(tokens):
            end, said = self._longest(tokens, at)
            if said:
                yield offsets[at], offsets[end], said
            at = end

    def _longest(self, tokens: list[str], at: int) -> tuple[int, str | None]:
        """The end of the longest entry that starts at this token, and how it is said. With none, the token's end."""
        found: tuple[int, str | None] = at + 1, None
        words = lower = ""
        for end, token in enumerate(tokens[at : at + MAX_ENTRY_TOKENS], at + 1):
            words, lower = words + token, lower + token.lower()
            if lower not in self._starts:
                break
            if said := self._said.get(words) or self._said.get(lower):
                found = end, said
        return found


def read_lexicon(path: str) -> dict[str, str]:
    """The checked entries of a JSON file. Raises SetupError."""
    try:
        with expand_home(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise TooLarge("It is over 2 MiB.")
        text, guessed = decode_text(data)
        if guessed:  # A list of names gives little to guess from, and a misread entry would never match.
            raise InvalidRequest("Save it as UTF-8 text.")
        entries = msgspec.json.decode(text, type=dict[str, str])
        Lexicon().with_entries(entries)
    except OSError as error:
        problem = f"{error.strerror}."
    except InvalidRequest as error:
        problem = "Save it as UTF-8 text." if error.param == "text" else error.message
    except ValueError as error:
        problem = f'Write one JSON object, such as {{"SQL": "sequel"}}. This is not one: {error}.'
    else:
        return entries
    raise SetupError(f"--lexicon: cannot use {path!r}. {problem}", param="lexicon")


def _gap(left: str, right: str) -> str:
    return " " if _TWO_LETTERS.match(left[-1:] + right[:1]) else ""


def _tokens(text: str) -> tuple[list[str], list[int]]:
    """Words, signs and gaps in one spelling each; and where each starts, then where the last one ends."""
    tokens: list[str] = _TOKEN.findall(text)
    offsets = list(itertools.accumulate(map(len, tokens), initial=0))
    spellings = {token: _spelling(token) for token in set(tokens)}
    return [spellings[token] for token in tokens], offsets


def _spelling(token: str) -> str:
    if token.isspace():
        return " "
    # Normalising takes quadratic time on a long run of combining marks.
    return token if token.isascii() or len(token) > MAX_ENTRY_CHARS else unicodedata.normalize("NFC", plain(token))


def _checked_entry(word: str, said: str) -> tuple[list[str], str]:
    """The word's tokens and its pronunciation, in the form of a cleaned text."""
    if max(len(word), len(said)) > MAX_ENTRY_CHARS:
        raise _bad_entry(word, f"is too long; keep each side within {MAX_ENTRY_CHARS} characters")
    if regex.search(r"\p{Surrogate}", word + said):
        raise _bad_entry(word, "holds an unpaired surrogate; send valid Unicode")
    tokens = _tokens(plain(visible(word)))[0]
    if not 0 < len(tokens) <= MAX_ENTRY_TOKENS:
        raise _bad_entry(word, f"must be a word or a short phrase, of 1 to {MAX_ENTRY_TOKENS} words, signs and spaces")
    said = clean([" ".join(unicodedata.normalize("NFC", said).split())])
    if not has_words(said):
        raise _bad_entry(word, "would not be spoken; give it a pronunciation with a letter or a digit")
    if PAUSE_TAG.search(said):
        raise _bad_entry(word, "holds a pause tag, which would be read aloud; put the pause in the text")
    return tokens, said


def _bad_entry(word: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"The lexicon's entry {word[:50]!r} {problem}.", param="lexicon")
