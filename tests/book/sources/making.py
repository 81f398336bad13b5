"""Small books for the tests of their reading."""

import io
import tempfile
import zipfile
from pathlib import Path

from workerpool.book.sources import read_book

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def read(content, voice=None, name="book.txt", **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_book(path, voice, **options)


def pieces(book):
    return [piece for chapter in book.chapters for piece in chapter.pieces]


def texts(book):
    return [piece.text for piece in pieces(book)]


def titles(book):
    return [chapter.title for chapter in book.chapters]


def outline(book):
    return {chapter.title: [piece.text for piece in chapter.pieces] for chapter in book.chapters}


def skipped(book):
    return {entry.reason: entry.count for entry in book.skipped}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def page(body):
    return f'<?xml version="1.0"?><html xmlns:epub="e"><head><title>Head</title></head><body>{body}</body></html>'


def epub_files(pages, contents=(), version=3, manifest=""):
    """`pages` maps names to bodies, in spine order. An entry of `contents` is a title, a link and its own entries."""

    def nav(entries):
        items = (f'<li><a href="{href}">{title}</a>{nav(inner)}</li>' for title, href, *inner in entries)
        return f"<ol>{''.join(items)}</ol>" if entries else ""

    def ncx(entries):
        point = '<navPoint><navLabel><text>{}</text></navLabel><content src="{}"/>{}</navPoint>'
        return "".join(point.format(title, href, ncx(inner)) for title, href, *inner in entries)

    files = {f"OPS/{name}": page(body) for name, body in sorted(pages.items())}
    manifest += "".join(f'<item id="{name}" href="{name.replace(" ", "%20")}"/>' for name in sorted(pages))
    if version == 3:
        files["OPS/nav.xhtml"] = page(f'<nav epub:type="toc">{nav(contents)}</nav>')
        manifest += '<item id="nav" href="nav.xhtml" properties="nav"/>'
    else:
        files["OPS/toc.ncx"] = f"<ncx><navMap>{ncx(contents)}</navMap></ncx>"
        manifest += '<item id="ncx" href="toc.ncx" media-type="application/x-dtbncx+xml"/>'
    spine = "".join(f'<itemref idref="{name}"/>' for name in pages)
    files["META-INF/container.xml"] = '<container><rootfile full-path="OPS/book.opf"/></container>'
    files["OPS/book.opf"] = (
        "<package><metadata><dc:title>Salt &amp; Tide</dc:title><dc:creator>Ann Lee</dc:creator>"
        '<dc:creator opf:role="ill">Bo</dc:creator><dc:language>en-GB</dc:language><meta name="cover" content="art"/>'
        f"</metadata><manifest>{manifest}</manifest><spine>{spine}</spine></package>"
    )
    return files


def read_epub(*args, **options):
    return read(zipped(epub_files(*args, **options)), name="book.epub")
