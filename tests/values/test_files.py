import io
import json
import zipfile

import pytest

from trio_agents import CompositionError, Continuation, File
from trio_agents.messages import UserMessage


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_with_a_byte_order_mark_and_any_line_ending_reads_right(tmp_path, encoding, ending):
    (path := tmp_path / "notes.txt").write_bytes(f"\ufeffcafé{ending}😀{ending}".encode(encoding))
    file = File.from_path(path)
    assert (file.text, file.name, file.media_type) == ("café\n😀\n", "notes.txt", "text/plain")


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("cafe", "utf-16-le")])
def test_an_encoding_is_never_guessed(text, encoding):
    with pytest.raises(CompositionError, match=r"a\.txt.*encoding="):
        File.from_bytes(text.encode(encoding), name="a.txt")
    assert File.from_bytes(text.encode(encoding), encoding=encoding).text == text


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (b"\x89PNG\r\n\x1a\n", "image/png"),
        (b"\xff\xd8\xff\xe0", "image/jpeg"),
        (b"GIF89a\r\n", "image/gif"),
        (b"RIFF\n\0\0\0WEBP", "image/webp"),
        (b"%PDF-1.7\r\n", "application/pdf"),
    ],
)
def test_an_image_or_pdf_is_known_by_its_bytes_and_left_alone(data, media_type):
    file = File.from_bytes(data, name="wrong.txt")
    assert (file.media_type, file.data, file.text) == (media_type, data, None)


def test_a_url_gives_its_type_or_asks_for_it():
    assert File.from_url("https://example.com/a.pdf?v=1").media_type == "application/pdf"
    with pytest.raises(CompositionError, match="media_type="):
        File.from_url("https://example.com/a")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: File.from_url("photos/a.png"), "from_path"),
        (lambda: File.from_bytes("text"), "takes bytes"),
        (lambda: File.from_bytes(b"text", encoding="utf-9"), "utf-9"),
    ],
)
def test_a_likely_mistake_is_named(make, words):
    with pytest.raises(CompositionError, match=words):
        make()


PDF = b"%PDF-1.4\n1 0 obj\n<< >>\nendobj\ntrailer\n%%EOF\n"
JPEG = b"\xff\xd8\xff\xe0\0\x10JFIF"
MP4 = b"\0\0\0\x18ftypisom"


@pytest.mark.parametrize(
    "before", [b"\xef\xbb\xbf", b"\r\n\r\n", b"\0" * 128, b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 1000]
)
@pytest.mark.parametrize("label", [None, "application/octet-stream", "text/plain"])
def test_a_pdf_is_known_though_its_header_is_not_first(before, label):
    file = File.from_bytes(before + PDF, media_type=label)
    assert (file.media_type, file.data, file.text) == ("application/pdf", before + PDF, None)


@pytest.mark.parametrize(
    "text",
    [
        "A PDF starts with %PDF-1.7 and ends with %%EOF",
        "Its first line is\n%PDF-1.7\nand then come the objects.",
        "\ufeff%PDF-1.7 is the header.",
        f"An example:\n```\n{PDF.decode()}```\n",
        "ID3 tags, OggS pages, fLaC and BM",
        "BMW sales",
    ],
)
def test_text_about_a_format_stays_text(text):
    assert File.from_bytes(text.encode()).text == text.removeprefix("\ufeff")


def test_text_about_pdfs_in_another_encoding_stays_text():
    text = "Voilà:\n%PDF-1.7\nC'est tout."
    assert File.from_bytes(text.encode("cp1252"), encoding="cp1252").text == text


@pytest.mark.parametrize("make", [File.from_bytes, lambda data, **k: File(data=data, **k)])
@pytest.mark.parametrize(
    ("data", "label", "truth"),
    [
        (JPEG, "image/png", "image/jpeg"),
        (JPEG, "IMAGE/JPG", "image/jpeg"),
        (JPEG, "application/pdf", "image/jpeg"),
        (JPEG, "text/plain", "image/jpeg"),
        (PDF, "image/png", "application/pdf"),
        (b"ID3\4\0", "audio/wav", "audio/mpeg"),
        (MP4, "audio/mp4", "audio/mp4"),
        (MP4, "audio/wav", "video/mp4"),
        (b"\x1a\x45\xdf\xa3", "audio/webm;codecs=opus", "audio/webm"),
        (b"GIF89a is a format", "text/markdown", "text/markdown"),
    ],
)
def test_the_bytes_overrule_a_label_that_they_contradict(make, data, label, truth):
    assert make(data, media_type=label).media_type == truth


def zipped(entry, content=""):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(entry, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "name", "ending"),
    [
        (b"RIFF\0\0\0\0WAVE", None, "audio/wav"),
        (b"\xff\xfb\x90\0", None, "audio/mpeg"),
        (b"fLaC\0", None, "audio/flac"),
        (MP4, None, "video/mp4"),
        (MP4, "MEMO.M4A", "audio/mp4"),
        (b"\0\0\0\x18ftypheic", None, "image/heic"),
        (zipped("word/document.xml"), None, "wordprocessingml.document"),
        (zipped("xl/workbook.xml"), "wrong.docx", "spreadsheetml.sheet"),
        (zipped("mimetype", "application/vnd.oasis.opendocument.text"), None, "opendocument.text"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "OLD.XLS", "ms-excel"),
    ],
    ids=range(10),
)
def test_audio_video_and_office_files_are_known_and_left_alone(data, name, ending):
    file = File.from_bytes(data, name=name)
    assert file.media_type.endswith(ending) and (file.data, file.text) == (data, None)


def test_binary_data_is_never_text():
    assert File(media_type="application/x-thing", data=b"\x80\0").text is None
    with pytest.raises(CompositionError, match=r"a\.zip is not"):
        File.from_bytes(zipped("a.txt"), name="a.zip")


def test_a_csv_file_that_a_browser_calls_excel_is_text():
    assert File.from_bytes(b"a,b\r\n", media_type="application/vnd.ms-excel").text == "a,b\n"


@pytest.mark.parametrize(
    ("link", "media_type", "url"),
    [
        ("https://youtu.be/abc?t=3", "video/mp4", None),
        ("https://WWW.youtube.com/watch?v=abc", "video/mp4", None),
        ("https://arxiv.org/abs/1706.03762v7?context=cs", "application/pdf", "1706.03762v7"),
        ("http://www.arxiv.org/pdf/1706.03762", "application/pdf", "1706.03762"),
        ("https://arxiv.org/abs/hep-th/9711200", "application/pdf", "hep-th/9711200"),
        ("https://arxiv.org/pdf/1706.03762.pdf", "application/pdf", None),
        ("https://youtube.com.example.com/a.png", "image/png", None),
    ],
)
def test_youtube_and_arxiv_links_need_no_type(link, media_type, url):
    file = File.from_url(link)
    assert file.media_type == media_type
    assert file.url == (f"https://arxiv.org/pdf/{url}" if url else link)


def test_a_clip_is_stored_and_a_whole_file_is_stored_as_it_always_was():
    video = File.from_bytes(MP4)
    clip = video.clip(start=1, end=2.5).clip(fps=0.5)
    stored = json.loads(json.dumps(Continuation([UserMessage([video, clip])]).to_jsonable()))
    assert stored["messages"][0]["parts"][0].keys() == {"type", "media_type", "data"}
    assert Continuation.from_jsonable(stored).messages[0].parts == (video, clip)
    assert (clip.start, clip.end, clip.fps) == (1, 2.5, 0.5) and clip != video


@pytest.mark.parametrize(
    "options", [{"start": -1}, {"start": "1:30"}, {"end": 0}, {"start": 3, "end": 2}, {"fps": 0}]
)
def test_a_clip_that_cannot_be_is_refused(options):
    with pytest.raises(CompositionError, match=rf"clip\({list(options)[-1]}="):
        File.from_bytes(MP4).clip(**options)
    with pytest.raises(CompositionError, match="Only a video"):
        File.from_bytes(PDF).clip(**options)


def test_a_url_that_cannot_be_parsed_is_refused_by_name():
    with pytest.raises(CompositionError, match=r"'http://\[a/b.png' is not a URL"):
        File.from_url("http://[a/b.png")


def test_a_name_is_never_read_as_a_url():
    """From Python 3.13, `mimetypes` would raise for this one."""
    assert File.from_bytes(b"\x89PNG\r\n\x1a\n", name="//[a.png").media_type == "image/png"
