import json
import unicodedata

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from workerpool.errors import InvalidRequest, SetupError, TooLarge
from workerpool.messages import Turn
from workerpool.session.respelling import Respeller
from workerpool.text import ScriptStream, parse_script
from workerpool.text.lexicon import Lexicon, as_written, part_of, read_lexicon
from workerpool.text.script import Passage

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def respelt(text, entries, under=None):
    [passage] = (under or Lexicon()).with_entries(entries).respell([Passage([Turn(0, text)])])
    return passage.turns[0]


@pytest.mark.parametrize(
    ("entries", "text", "said"),
    [
        ({"Ann": "On"}, "Ann, Ann's (Ann) Ann-Marie Anna Ann_1 ann", "On, On's (On) On-Marie Anna Ann_1 ann"),
        ({"sql": "sequel"}, "sql Sql SQL MySQL", "sequel sequel sequel MySQL"),
        ({"US": "you ess", "us": "uss"}, "US us Us", "you ess uss uss"),
        ({"don": "dawn", "5": "five"}, "don don't 5 3.5 5,000", "dawn don't five 3.5 5,000"),
        ({"New": "Noo", "New York": "NY"}, "New York, New Yorker, New\n York", "NY, Noo Yorker, NY"),
        ({"C": "see", "C++": "cpp", "C#": "sharp"}, "C C++ C#.", "see cpp sharp."),
        ({"&": "and", "%": "percent"}, "R&D && 5%.", "R and D and and 5 percent."),
        ({"a": "b", "b": "a"}, "a b", "b a"),
        (
            {"重庆": "崇庆", "SQL": "sequel"},
            "去重庆用SQL查 SQL은 サーバーSQL",
            "去崇庆用sequel查 sequel은 サーバーsequel",
        ),
        ({"Zoé": "Zoey"}, unicodedata.normalize("NFD", "Zoé Zoe"), "Zoey Zoe"),
        ({unicodedata.normalize("NFD", "Zoé"): "Zoey"}, "Zoé", "Zoey"),
        ({"O\u2019Neil": "Oh Neel"}, "O'Neil", "Oh Neel"),
        ({"x": unicodedata.normalize("NFD", "**é** 😀 b")}, "x y", "é b y"),
        ({"x": r"\1 $0"}, "x", r"\1 $0"),
        ({"x": "so\nSpeaker 2: no", "y": "Speaker"}, "x y 1: ok", "so Speaker 2, no Speaker 1, ok"),
    ],
)
def test_what_matches(entries, text, said):
    turn = respelt(text, entries)
    assert (turn.text, as_written(turn)) == (said, text)


def test_a_requests_entries_win_and_leave_the_servers_unchanged():
    server = Lexicon({"SQL": "sequel", "gif": "jif", "nginx": "engine x"}.items())
    assert respelt("SQL GIF gif nginx", {"sql": "squeal", "GIF": "ghif"}, server).text == "squeal ghif jif engine x"
    assert respelt("SQL GIF", None, server).text == "sequel jif"


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({" ": "x"}, "a word or a short phrase"),
        ({"a " * 9: "x"}, "a word or a short phrase"),
        ({"a": ""}, "would not be spoken"),
        ({"a": "..."}, "would not be spoken"),
        ({"a": "b [pause 1s]"}, "pause tag"),
        ({"a": "b" * 201}, "too long"),
        ({"a": "\ud83d"}, "surrogate"),
        ({"a": "b", " a": "c"}, "two pronunciations"),
        ({f"w{number}": "x" for number in range(5001)}, "5,000 entries"),
        ({f"w{number}": "x" * 200 for number in range(1250)}, "250,000 characters"),
    ],
)
def test_a_bad_lexicon_is_refused(entries, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        Lexicon().with_entries(entries)
    assert refusal.value.param == "lexicon"


def test_growth_is_bounded():
    with pytest.raises(TooLarge, match="1 MiB"):
        respelt("a " * 6000, {"a": "b" * 200})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding):
    entries = {"café": "ka fay", "déjà vu": "day zha voo", "fiancée": "fee on say"}
    (file := tmp_path / "words.json").write_text(json.dumps(entries, ensure_ascii=False), encoding, newline="\r\n")
    assert read_lexicon(str(file)) == entries


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"SQL = sequel", "one JSON object"),
        (b'{"SQL": 1}', "one JSON object"),
        (b'{"SQL": ""}', "'SQL' would not be spoken"),
        (bytes(range(32)) * 9, "UTF-8"),
        ('{"déjà vu": "day zha voo"}'.encode("cp1252"), "UTF-8"),
        (b" " * (2**21 + 1), "2 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_file_names_its_flag_and_its_fault(tmp_path, content, cause):
    if content:
        (tmp_path / "words").write_bytes(content)
    with pytest.raises(SetupError, match=f"--lexicon.*{cause}"):
        read_lexicon(str(tmp_path / "words"))


PHRASES = {"a": "one", "a b": "two words", "a b c": "three", "b a": "back", "c, c": "pair", "d": "long long way"}
WORDS = st.sampled_from(["a", "b", "c", "c,", "d", "e", "ab"])


@seeded
@given(st.lists(WORDS, min_size=1, max_size=12), st.data())
def test_the_parts_of_a_turn_hold_each_written_word_once(words, data):
    turn = respelt(" ".join(words), PHRASES)
    cut = data.draw(st.integers(0, len(turn.text)))
    parts = part_of(turn, 0, cut), part_of(turn, cut, len(turn.text))
    assert "".join(map(as_written, parts)).replace(" ", "") == "".join(words)


def flattened(releases):
    """[speaker, text] for each turn, and a number for each pause."""
    script = []
    for settled in releases:
        for number, passage in enumerate(settled.passages):
            for turn in passage.turns:
                if settled.continues and not number and turn is passage.turns[0]:
                    script[-1][1] += " " + turn.text
                else:
                    script.append([list(settled.speakers)[turn.speaker], turn.text])
            if passage.pause:
                script.append(passage.pause + (script.pop() if script and isinstance(script[-1], float) else 0))
    return script


@seeded
@given(
    st.lists(WORDS | st.sampled_from(["\n", " ", "\nSpeaker 1:", "\nSpeaker 2:", "[pause 1s]", "*a*"]), max_size=16),
    st.integers(1, 7),
    st.booleans(),
)
def test_pieces_are_respelt_as_the_whole_is(words, size, normalize):
    text, lexicon = " ".join(words), Lexicon(PHRASES.items())
    stream, respeller = ScriptStream(None, normalize=normalize), Respeller(lexicon)
    pieces = [*(text[at : at + size] for at in range(0, len(text), size)), ""]
    written = [stream.feed(piece, final=not piece) for piece in pieces]
    assume(flattened(written))
    said = [respeller.feed(settled, final=not piece) for settled, piece in zip(written, pieces, strict=True)]
    whole = [
        part if isinstance(part, float) else [part[0], respelt(part[1], PHRASES).text] for part in flattened(written)
    ]
    assert flattened(said) == whole
    assert any(passage.turns for passage in next(settled for settled in said if settled.passages).passages)


def test_only_the_start_of_a_phrase_waits():
    stream, respeller = ScriptStream(None), Respeller(Lexicon(PHRASES.items()))
    released = [respeller.feed(stream.feed(word + " "), final=False) for word in ["e", "d", "a", "b", "e"]]
    texts = [[turn.text for passage in settled.passages for turn in passage.turns] for settled in released]
    assert texts == [["e"], ["long long way"], [], [], ["two words e"]]


@pytest.mark.parametrize(("filler", "phrase"), [("a ", "New York"), ("a ", "Paris, Texas"), ("去", "重庆市")])
def test_a_phrase_matches_across_the_cut_in_a_long_turn(filler, phrase):
    lexicon, gap = Lexicon([(phrase, "there")]), filler[1:]
    for length in range(480, 505):
        text = filler * (length // len(filler)) + phrase + gap + filler * 40
        (passage,) = lexicon.respell(parse_script(text, None).passages)
        assert gap.join(turn.text for turn in passage.turns) == text.replace(phrase, "there").strip()
