"""Files that people attach: their bytes, names and labels, and links to them."""

import io
import zipfile

from tests.fuzz.oracle import check_error, check_sendable, round_trip
from trio_agents import CompositionError, Continuation, File
from trio_agents.messages import UserMessage

URLS = [
    b"https://example.com/a%20b.PNG?x=1#y",
    b"https://arxiv.org/abs/hep-th/9901001v2",
    b"https://m.youtube.com/watch?v=x",
    b"gs://ann@[::1]:80/report.docx",
]


def check(make):
    """It is a typed error, or a file that is the same once stored, and fails no encoder."""
    try:
        file = make()
    except CompositionError as error:
        check_error(error)
        return
    check_sendable(stored := round_trip(Continuation([UserMessage([file])])))
    assert stored.messages[0].parts == (file,)


def uploaded(data):
    """An input is a line with the name, a line with the label, and then the bytes."""
    name, _, rest = data.partition(b"\n")
    label, _, content = rest.partition(b"\n")
    name, label = (each.decode(errors="replace") or None for each in (name, label))
    check(lambda: File.from_bytes(content, media_type=label, name=name))


def linked(data):
    check(lambda: File.from_url(data.decode(errors="replace")))


def uploads():
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("word/document.xml"), "<w/>")
    yield b"a.zip\n\n" + zipped.getvalue()
    yield b"a.m4a\nvideo/mp4\n\0\0\0\x18ftypisom"
    yield b"a.txt\ntext/plain\nA mail\r\n%PDF-1.4\n1 0 obj\n%%EOF"
    yield b"a.csv\napplication/vnd.ms-excel\n" + "a,b\r\n".encode("utf-16")


TARGETS = {"file": (uploaded, uploads), "url": (linked, lambda: URLS)}
