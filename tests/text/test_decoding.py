import gzip
import random
from pathlib import Path

import pytest

from workerpool.errors import InvalidRequest
from workerpool.text import decode_text

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUSSIAN = "Паром ушёл в полдень, и никто не махал ему вслед. Потом пошёл дождь.\n"
CHINESE = "今天下雨，记得带伞。我们下午在车站见面，然后一起去看电影。\n"


@pytest.mark.parametrize(
    "text", ["Hi", "Speaker 1: Café “time”.\nSpeaker 2: 😀\n", RUSSIAN, CHINESE, "Привет", "नमस्ते\n"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_unicode(text, encoding, line_end):
    assert decode_text(text.replace("\n", line_end).encode(encoding)) == (text, [])


@pytest.mark.parametrize("text", ["Speaker 1: Café “time”.\nSpeaker 2: 😀\n", RUSSIAN, CHINESE])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_a_guess(text, encoding):
    read, [warning] = decode_text(text.encode(encoding))
    assert (read, encoding in warning) == (text, True)


@pytest.mark.parametrize(
    "text", ["A page\fand a line\vbreak.", "OTTO: Hello.", "C++ and +AGE- x", '<meta charset="latin1">Café']
)
def test_utf8_that_looks_like_something_else(text):
    assert decode_text(text.encode()) == (text, [])


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(
            ("cp1252", text)
            for text in [
                "café",
                "It’s “fine” – £5 or €6…",
                "Größe",
                "¿Qué pasó, señor?",
                "Não, coração.",
                "Où est le cœur ? À côté.",
                "Blåbærsyltetøy",
                "A naïve señor from Zürich, São Paulo and Malmö.",
                "Søren ordered crème at the café.",
                "Il fait 20°C sur 5 m², soit 3 µg.",
                "Hyvää päivää, jäätelöä!",
            ]
        ),
        ("cp1250", "Příliš žluťoučký kůň pije vodu z řeky."),
        ("cp1250", "Dzień dobry, proszę usiąść przy stole."),
        ("cp1250", "Może jutro."),
        ("cp1250", "Az idő gyönyörű, a hűtő üres."),
        ("cp1254", "Bugün hava çok güzel, dışarı çıkalım mı?"),
        ("cp1257", "Šodien līst, paņem lietussargu līdzi, jo vakarā būs vēss."),
        ("cp1251", RUSSIAN),
        ("cp1251", "Speaker 1: Привет, как дела?\nSpeaker 2: Всё хорошо, спасибо.\n"),
        ("cp1253", "Το πλοίο έφυγε το μεσημέρι και κανείς δεν χαιρέτησε. Μετά άρχισε να βρέχει."),
        ("cp1255", "המעבורת יצאה בצהריים ואף אחד לא נופף לשלום. אחר כך ירד גשם."),
        ("cp1256", "غادرت العبارة عند الظهر ولم يلوح أحد. ثم بدأ المطر في المدينة."),
        ("gbk", CHINESE),
        ("cp932", "今日は雨が降っています。傘を忘れないでください。"),
        ("cp949", "오늘은 비가 옵니다. 우산을 잊지 마세요. 오후에 역에서 만나요."),
    ],
)
def test_code_pages(encoding, text):
    read, [warning] = decode_text(text.encode(encoding))
    assert (read, "--encoding" in warning) == (text, True)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "é"),
        ("cp1252", "It holds 5 m³."),
        ("cp1252", "Perché è così?"),
        ("macintosh", "It’s the café."),
        ("utf-8", "A \x1b[1mterminal\x1b[0m code."),
        ("utf-16-le", "Hi"),
        ("utf-16-be", "Привет"),
    ],
)
def test_what_is_too_short_or_rare_to_detect_points_to_the_flag_that_reads_it(encoding, text):
    try:
        [told] = decode_text(text.encode(encoding))[1]
    except InvalidRequest as error:
        told = error.message
    assert "--encoding" in told
    assert decode_text(text.encode(encoding), encoding) == (text, [])


def test_a_stray_byte_in_utf8_is_never_passed_over():
    with pytest.raises(InvalidRequest, match="utf-8 at byte 126"):
        decode_text(RUSSIAN.encode() + b"caf\xe9")
    assert "not UTF-8" in decode_text(RUSSIAN.encode() + b"caf\xe9 au lait")[1][0]


def test_utf8_as_the_default_is_read_exactly():
    rng = random.Random(0)
    pieces = [
        "a",
        "Hi there. ",
        "é",
        "好",
        "😀",
        "\n",
        "+AGE-",
        "+/v8",
        "~{",
        "~}",
        "\\",
        "\x1b[0m",
        "\x07",
        "GIF89a",
        "BM",
    ]
    pieces += [f'<meta charset="{name}">' for name in ("latin1", "shift_jis", "utf-16", "utf-7", "cp500")]
    for _ in range(500):
        text = "".join(rng.choices(rng.sample(pieces, 4), k=rng.choice([1, 2, 5, 60])))
        assert decode_text(text.encode(), default="utf-8") == (text, [])


def test_empty_file_is_empty_text():
    assert decode_text(b"") == ("", [])


@pytest.mark.parametrize(
    "data",
    [
        (FIXTURES / "parity" / "cases" / "plain.wav").read_bytes(),
        gzip.compress(RUSSIAN.encode() + CHINESE.encode(), mtime=0),
        bytes(100),
        b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n",
        "Cut short".encode("utf-16")[:-1],
        *(random.Random(seed).randbytes(200) for seed in range(10)),
    ],
    ids=lambda data: data[:4].hex(),
)
def test_binary_is_refused(data):
    with pytest.raises(InvalidRequest, match="--encoding"):
        decode_text(data)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_that_comes_late(encoding):
    text = "A plain line of text.\n" * 40_000 + "It’s the café.\n"
    assert decode_text(text.encode(encoding))[0] == text


def test_the_warning_names_the_code_page():
    assert "cp1251" in decode_text(RUSSIAN.encode("cp1251"))[1][0]


@pytest.mark.parametrize("encoding", ["macintosh", "cp850", "UTF-16LE", "latin1"])
def test_a_named_encoding_is_obeyed(encoding):
    assert decode_text("Zoé\r\n".encode(encoding), encoding) == ("Zoé\n", [])


def test_a_named_encoding_drops_the_mark():
    assert decode_text("Zoé".encode("utf-8-sig"), "utf-8") == ("Zoé", [])


def test_bytes_that_do_not_fit_the_named_encoding_are_refused():
    with pytest.raises(InvalidRequest, match="utf-8 at byte 4"):
        decode_text(b"caf\xe9.", "utf-8")


@pytest.mark.parametrize("encoding", ["klingon", "punycode", "base64", "a\0b", "\ud800"], ids=ascii)
def test_what_is_no_character_set_is_refused(encoding):
    with pytest.raises(InvalidRequest, match="Unknown encoding"):
        decode_text(b"Hello.", encoding)


def test_rich_text_is_refused():
    with pytest.raises(InvalidRequest, match="RTF"):
        decode_text(rb"{\rtf1\ansi Hello.}")
