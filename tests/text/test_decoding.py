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
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_unicode(text, encoding, line_end):
    assert decode_text(text.replace("\n", line_end).encode(encoding)) == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(
            ("cp1252", text)
            for text in [
                "café",
                "é",
                "It’s “fine” – £5 or €6…",
                "Größe",
                "It holds 5 m³.",
                "¿Qué pasó, señor?",
                "Não, coração.",
                "Où est le cœur ? À côté.",
                "Blåbærsyltetøy",
                "Perché è così?",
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
    assert decode_text(text.encode(encoding)) == text


def test_a_stray_null_is_dropped():
    assert decode_text(RUSSIAN.encode() + b"\0") == RUSSIAN


def test_empty_file_is_empty_text():
    assert decode_text(b"") == ""


@pytest.mark.parametrize(
    "data",
    [
        (FIXTURES / "parity" / "cases" / "plain.wav").read_bytes(),
        gzip.compress(RUSSIAN.encode(), mtime=0),
        bytes(100),
        b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n",
        "Cut short".encode("utf-16")[:-1],
        *(random.Random(seed).randbytes(200) for seed in range(10)),
    ],
    ids=lambda data: data[:4].hex(),
)
def test_binary_is_refused(data):
    with pytest.raises(InvalidRequest, match="not a text file"):
        decode_text(data)


def test_stray_byte_in_utf8_names_its_line():
    with pytest.raises(InvalidRequest, match="line 2"):
        decode_text(RUSSIAN.encode() + b"caf\xe9")
