import pytest

from workerpool.book.choosing import chapter_numbers, pieces_holding
from workerpool.book.document import Chapter, Piece
from workerpool.errors import SetupError

TEXTS = ["Chapter 1", "Chapter 10", "It's a café, isn't it?", "See chapter 1, or a map.", "A map.", "今天天气很好。"]
CHAPTERS = [Chapter("One", [Piece(text, 0, 0) for text in TEXTS])]


@pytest.mark.parametrize(
    ("ranges", "numbers"),
    [(None, [1, 2, 3, 4]), ("1-3", [1, 2, 3]), ("4, 1,1", [1, 4]), ("3-", [3, 4]), ("1–2", [1, 2])],
)
def test_ranges(ranges, numbers):
    assert chapter_numbers(ranges, 4) == numbers


@pytest.mark.parametrize("ranges", ["0", "5", "3-2", "2-9", "one", "1,,2", "-2", "9" * 5000])
def test_a_bad_range_is_refused(ranges):
    with pytest.raises(SetupError, match="--chapters"):
        chapter_numbers(ranges, 4)


@pytest.mark.parametrize(
    ("phrase", "at"), [("chapter 1", 0), ("IT’S A CAFE\u0301", 2), ("or a map...", 3), ("天气", 5)]
)
def test_words_find_their_piece_however_they_are_typed(phrase, at):
    assert [piece.text for piece in pieces_holding([phrase], CHAPTERS)] == [TEXTS[at]]


@pytest.mark.parametrize(("phrase", "problem"), [("map", "2 pieces hold"), ("caf", "no piece"), ("?", "no piece")])
def test_words_that_name_no_single_piece_are_refused(phrase, problem):
    with pytest.raises(SetupError, match=problem):
        pieces_holding([phrase], CHAPTERS)


def test_japanese_words_are_found_straight_after_a_number():
    piece = Piece("1990からはじまる.", 0, 0.6)
    assert pieces_holding(["からはじまる"], [Chapter("One", [piece])]) == {piece}
