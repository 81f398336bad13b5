import base64
import contextlib
import random

import pytest

from tests.book.sources.making import PNG, epub_files, outline, read, read_epub, skipped, texts, titles, zipped
from workerpool.book.document import Cover
from workerpool.book.sources import archive, read_book
from workerpool.errors import InvalidRequest, TooLarge

ONE_PAGE = {"a.xhtml": "<p>Rain fell.</p>"}


@pytest.mark.parametrize("version", [2, 3])
def test_chapters_follow_the_spine_and_the_contents(version):
    book = read_epub(
        {
            "z.xhtml": '<h1>Salt &amp; Tide</h1><h2 id="p">PART I</h2><h2><a id="c"/>CHAPTER I.<br/>Rain</h2>'
            '<p>It fell.</p><h3 id="s">Later</h3><p>It stopped.</p><h2>CHAPTER <a name="d"/>II</h2><p>Sun.</p>',
            "goes on.xhtml": "<p>More sun.</p>",
            "m.xhtml": "<p>Untitled.</p>",
            "a.xhtml": "<h2>Thanks</h2><p>To all.</p>",
        },
        [
            ("PART I", "z.xhtml#p", ("Chapter I. Rain", "z.xhtml#c", ("Later", "z.xhtml#s")), ("Two", "z.xhtml#d")),
            ("Coda", "./m.xhtml"),
        ],
        version,
    )
    assert (book.title, book.author, book.language) == ("Salt & Tide", "Ann Lee", "en-GB")
    assert outline(book) == {
        "Part 1: Chapter 1. Rain": ["Salt & Tide.", "Part 1.", "Chapter 1. Rain.", "It fell.", "Later.", "It stopped."],
        "Two": ["Chapter 2.", "Sun.", "More sun."],
        "Coda": ["Untitled."],
        "Thanks": ["Thanks.", "To all."],
    }


def test_without_contents_the_headings_give_the_chapters():
    book = read_epub({"a.xhtml": "<h2>I</h2><p>I ran.</p><h2>II</h2><p>So.</p><h3>C. Dupin</h3><p>He sat.</p>"})
    assert outline(book) == {
        "Chapter 1": ["Chapter 1.", "I ran."],
        "Chapter 2": ["Chapter 2.", "So.", "C. Dupin.", "He sat."],
    }


def test_without_contents_or_headings_each_file_is_a_chapter():
    book = read_epub({"a.xhtml": "<p>Rain fell.</p>", "b.xhtml": "<p>Sun came.</p>"})
    assert list(outline(book).values()) == [["Rain fell."], ["Sun came."]]


def test_a_lost_anchor_is_found_by_its_title_or_reported():
    body = "<h2>Rain</h2><p>A.</p><h2>Sun</h2><p>B.</p>"
    book = read_epub({"a.xhtml": body}, [("Rain", "a.xhtml#x"), ("Sun", "a.xhtml#y"), ("Snow", "a.xhtml#z")])
    assert outline(book) == {"Rain": ["Rain.", "A."], "Sun": ["Sun.", "B."]}
    assert "'Snow'" in book.warnings[0]


@pytest.mark.parametrize(
    ("body", "said", "unsaid"),
    [
        ('<p>To<span epub:type="pagebreak">12</span>day.</p>', ["Today."], {"page numbers": 1}),
        ('<p>So <span class="pagenum">[Pg 4]</span>on.</p>', ["So on."], {"page numbers": 1}),
        ('<div epub:type="pagebreak"><p>All of it.</p></div>', ["All of it."], {}),
        ('<p>It<a epub:type="noteref" href="#n">1</a> is.<sup>2</sup></p>', ["It is."], {"note marks": 2}),
        ('<p>It<a href="n.xhtml#n"><sup>1</sup></a> is <a href="#m">[2]</a>so.</p>', ["It is so."], {"note marks": 2}),
        ('<p>See <a href="#c">3</a>: 10<sup>3</sup>, 1<sup>st</sup>.</p>', ["See 3: 10^3, 1st."], {}),
        ('<p><img alt="T"/>he end.<img alt="A map"/></p>', ["The end."], {"pictures": 1}),
        ("<figure><img/><figcaption>A map</figcaption></figure>", ["A map."], {"pictures": 1}),
        ('<p hidden="">No.</p><p>Yes.</p><!-- no --><script/><p>Too.</p>', ["Yes.", "Too."], {"hidden text": 1}),
        (
            '<div class="stanza"><div>One<span class="lnum">5</span></div><div>two</div></div>',
            ["One two."],
            {"line numbers": 1},
        ),
        ('<section epub:type="colophon"><p>Set in type.</p></section><p>Hi.</p>', ["Hi."], {"licence and imprint": 1}),
        ("<table><tr><td>Suez</td> <td> 7 days</td></tr><tr><td>Goa</td></tr></table>", ["Suez, 7 days.", "Goa."], {}),
        (
            "<p>R&D&nbsp;caf&eacute; <i>un</i>shut<p>hy&shy;phen<br/><br/>Next",
            ["R&D café unshut.", "hyphen.", "Next."],
            {},
        ),
        ("<p>Type &lt;b&gt; or [pause 5s] or *x*.</p>", ["Type <b> or [pause 5s] or *x*."], {}),
        ("<font>" * 3000 + "Deep.", ["Deep."], {}),
        (
            '<h2>Contents</h2><p><a href="#a">Go</a></p><p><a href="#b">On</a></p><p>Hi.</p>',
            ["Hi."],
            {"contents list": 1},
        ),
        ("<h2>Contents</h2><p>Two cups.</p>", ["Contents.", "Two cups."], {}),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_is_spoken_and_what_is_reported(body, said, unsaid):
    book = read_epub({"a.xhtml": body})
    assert (texts(book), skipped(book)) == (said, unsaid)


def test_a_skipped_page_does_not_name_the_next_file():
    pages = {"a.xhtml": "<p>A.</p>", "i.xhtml": '<div epub:type="imprint">Ours.</div>', "b.xhtml": "<p>B.</p>"}
    assert outline(read_epub(pages, [("Rain", "a.xhtml"), ("Imprint", "i.xhtml")])) == {"Rain": ["A.", "B."]}


@pytest.mark.parametrize(
    ("media_type", "data", "cover"),
    [
        ("image/png", PNG, Cover(PNG, "image/png")),
        (
            "image/svg+xml",
            b'<svg><image href="data:;base64,%s"/></svg>' % base64.b64encode(PNG),
            Cover(PNG, "image/png"),
        ),
        ("image/svg+xml", b"<svg><rect/></svg>", None),
    ],
)
def test_cover(media_type, data, cover):
    files = epub_files(ONE_PAGE, manifest=f'<item id="art" href="art" media-type="{media_type}"/>')
    book = read(zipped(files | {"OPS/art": data}))
    assert (book.cover, bool(book.warnings)) == (cover, cover is None)


def test_a_book_zipped_inside_its_folder_with_other_case_and_encoding():
    files = epub_files({"a.xhtml": "<p>Café.</p>"})
    files["OPS/A.XHTML"] = files.pop("OPS/a.xhtml").encode("utf-16")
    assert texts(read(zipped({f"My book/{name}": data for name, data in files.items()}))) == ["Café."]


def encrypted(algorithm):
    method = f'<encryption><enc:EncryptionMethod Algorithm="{algorithm}"/></encryption>'
    return zipped(epub_files(ONE_PAGE) | {"META-INF/encryption.xml": method})


def test_obfuscated_fonts_are_not_drm():
    assert titles(read(encrypted("http://www.idpf.org/2008/embedding"))) == ["Salt & Tide"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encrypted("http://www.w3.org/2001/04/xmlenc#aes128-cbc"), "locked with DRM"),
        (zipped(epub_files(ONE_PAGE) | {"OPS/a.xhtml": random.Random(0).randbytes(999)}), "DRM"),
        (b"%PDF-1.7\nwords", "PDF"),
        (bytes(60) + b"BOOKMOBI", "Kindle"),
        (zipped({"word/document.xml": "<a/>"}), "not an EPUB"),
        (zipped(epub_files(ONE_PAGE))[:-40], "cut short"),
        (
            zipped({name: data for name, data in epub_files(ONE_PAGE).items() if "a.x" not in name}),
            "lacks 'OPS/a.xhtml'",
        ),
        (zipped(epub_files({"a.xhtml": "<img/>"})), "nothing to say"),
        (b"<html>404</html>", "not an EPUB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_one_line_that_names_the_cause(content, cause):
    with pytest.raises(InvalidRequest, match=f"book.epub: .*{cause}") as refusal:
        read(content, name="book.epub")
    assert "\n" not in refusal.value.message


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InvalidRequest, match="No such file"):
        read_book(tmp_path / "none.epub")
    with pytest.raises(InvalidRequest, match="folder"):
        read_book(tmp_path)


def test_size_limits(monkeypatch):
    with pytest.raises(TooLarge, match="over 32 MiB"):
        read_epub({"a.xhtml": " " * (33 << 20)})
    with pytest.raises(TooLarge, match="over 32 MiB"):
        read(b"a" * (33 << 20))
    monkeypatch.setattr(archive, "MAX_ARCHIVE_MIB", 1)
    with pytest.raises(TooLarge, match="unpacks to over 1 MiB"):
        read(zipped(epub_files(ONE_PAGE) | {"OPS/film": bytes(2 << 20)}))


def test_a_damaged_byte_gives_the_same_words_or_a_refusal():
    whole, rng = zipped(epub_files(ONE_PAGE)), random.Random(1)
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        with contextlib.suppress(InvalidRequest):
            assert texts(read(bytes(damaged), name="book.epub")) == ["Rain fell."]


@pytest.mark.parametrize(
    ("heading", "said"),
    [
        ("<span>Chapter 1</span><span>The Sea</span>", "Chapter 1. The Sea."),
        ("<span>ONE</span><span>THE SEA</span>", "ONE THE SEA."),
        ("<span>C</span><span>OAST</span>", "COAST."),
        ("CHAPTER I<span>II</span>", "Chapter 3."),
    ],
)
def test_a_headings_number_does_not_run_into_its_title(heading, said):
    assert texts(read_epub({"a.xhtml": f"<h1>{heading}</h1><p>Rain fell.</p>"})) == [said, "Rain fell."]


def test_pages_that_only_the_contents_name_as_contents_or_copyright_are_not_spoken():
    pages = {
        "c.xhtml": "<p>© 2020 Ann Lee. All rights reserved.</p>",
        "t.xhtml": '<p><a href="a.xhtml">Rain</a></p><p><a href="b.xhtml">Copyright</a></p>',
        "a.xhtml": "<p>Rain fell.</p>",
        "b.xhtml": "<p>The law is old.</p>",
    }
    book = read_epub(pages, list(zip(["Copyright", "Contents", "Rain", "Copyright"], pages, strict=True)))
    assert outline(book) == {"Rain": ["Rain fell."], "Copyright": ["The law is old."]}
    assert skipped(book) == {"licence and imprint": 1, "contents list": 1}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("<div>T</div>\n<p>\n he rain fell.</p>", ["The rain fell."]),
        ("<div><div><b>T</b></div>he rain fell.</div>", ["The rain fell."]),
        ('<div><img alt="T"/></div><p>he rain fell.</p>', ["The rain fell."]),
        ('<div class="dropcap">T</div><p>HE rain fell.</p>', ["THE rain fell."]),
        ("<div>I</div><p> ran.</p><div>I</div><p>t fell.</p>", ["I ran.", "It fell."]),
        ("<div>B</div><p>Rain fell.</p><div>S</div><p>salt, 4.</p>", ["B.", "Rain fell.", "S.", "salt, 4."]),
    ],
)
def test_a_drop_cap_in_a_div_joins_its_word(body, expected):
    assert texts(read_epub({"a.xhtml": body})) == expected


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ('<img alt="CHAPTER IV"/>', ["Chapter 4."]),
        ('<img alt="A gull"/>Rain', ["Rain."]),
        ('<img alt="image"/><img alt="ch4.png"/>', []),
    ],
)
def test_a_heading_that_is_only_a_picture_says_its_alt_text(heading, expected):
    assert texts(read_epub({"a.xhtml": f"<h2>{heading}</h2><p>It fell.</p>"})) == [*expected, "It fell."]


def test_chinese_headings_need_no_space():
    lines = ["第一章风起", "第一章写得很好。", "第二回合", "第二章云涌", "雨停了。"]
    book = read_epub({"a.xhtml": "".join(f"<p>{line}</p>" for line in lines)})
    assert titles(book) == titles(read("\n\n".join(lines))) == ["第一章风起", "第二章云涌"]
