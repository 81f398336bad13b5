"""Reads a text file however it was saved."""

import codecs

import charset_normalizer
import regex

from workerpool.errors import InvalidRequest

_MARKED = [  # UTF-32's little-endian mark starts like UTF-16's, so it comes first.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
]
_CODE_PAGES = [*(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950)), "gb18030"]
_CONTROL = regex.compile(r"[\x00-\x06\x0e-\x19]")  # Those that no editor or terminal leaves in text.
_NO_CHARACTER = regex.compile(r"[\p{Unassigned}\p{Private_Use}]")

# A few accents are too little for statistics, but they belong to one language's alphabet. The first fit wins.
_ALPHABETS = {
    "cp1252": ["àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíóúüñ¿¡ºª", "áàâãçéêíóôõúüºª", "àèéìòóù", "åäöæøé", "áéíóúðþæö"],
    "cp1250": ["áčďéěíňóřšťúůýž", "ąćęłńóśźż", "áéíóöőúüű", "áäčďéíĺľňóôŕšťúýž", "čćđšž", "ăâîşţ"],
    "cp1254": ["âçğıîöşûüİ"],
    "cp1257": ["ąčęėįšųūž", "āčēģīķļņšūž"],
}
_SIGNS = set("€£¥§©®™°±«»“”„…•·½¼¾²—\xa0\xad\xb4\xd7\u2013\u2018\u2019\u201a")
# What Western text has, and other scripts read as cp1252 lack: accents stand among plain letters, signs outside words.
_NOT_WESTERN = regex.compile(r"[\xc0-\xff]{4}|\p{L}[\xa1-\xaa\xac\xaf-\xb3\xb5\xb6\xb8-\xbf]\p{L}")


def decode_text(data: bytes) -> str:
    """The text of a file, with LF line ends. Raises InvalidRequest if it is not text."""
    if data.startswith((b"%PDF-", b"{\\rtf")):  # Documents that can be all ASCII.
        text = None
    elif marked := next((encoding for marks, encoding in _MARKED if data.startswith(marks)), None):
        text = _decoded(data, marked)
    elif _CONTROL.search(data.decode("latin-1")):
        stray_nulls = 0 < data.count(0) <= len(data) // 20
        text = (_decoded(data.replace(b"\0", b""), "utf-8") if stray_nulls else None) or _unmarked_utf16(data)
    elif (text := _decoded(data, "utf-8")) is None:
        _refuse_damaged_utf8(data)
        text = _latin_code_page(data) or _any_code_page(data)
    if text is None:
        raise InvalidRequest("This is not a text file, or it is damaged; save it as UTF-8 text.", param="text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded(data: bytes, encoding: str) -> str | None:
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        return None
    return None if _CONTROL.search(text) else text


def _unmarked_utf16(data: bytes) -> str | None:
    """The high bytes are the ones that vary less, and are zero in ASCII."""
    even, odd = ((len(set(half)), -half.count(0)) for half in (data[::2], data[1::2]))
    text = _decoded(data, "utf-16-le" if odd < even else "utf-16-be")
    return None if text is None or _NO_CHARACTER.search(text) else text


def _refuse_damaged_utf8(data: bytes) -> None:
    """Read in a code page, UTF-8 with a few stray bytes would come out garbled throughout."""
    text = data.decode(errors="replace")
    faults = text.count("\ufffd")
    if len(text) - len(text.encode("ascii", "ignore")) > 3 * faults:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise InvalidRequest(f"The file is UTF-8, but line {line} is not; retype it and save as UTF-8.", param="text")


def _latin_code_page(data: bytes) -> str | None:
    western = _decoded(data, "cp1252")
    if western and _NOT_WESTERN.search(western):
        western = None
    for page, alphabets in _ALPHABETS.items():
        if text := western if page == "cp1252" else _decoded(data, page):
            accented = {char for char in set(text) if not char.isascii()} - _SIGNS
            if any(accented <= set(letters + letters.upper()) for letters in alphabets):
                # A few foreign names in Western text can fit another alphabet by chance.
                return western if western and len(accented) < 4 else text
    return western


def _any_code_page(data: bytes) -> str | None:
    match = charset_normalizer.from_bytes(data, cp_isolation=_CODE_PAGES, preemptive_behaviour=False).best()
    return str(match) if match else None
