"""Files, as parts of a message.

A provider trusts the media type that it is given, and refuses the request if the bytes are
something else. Labels are often wrong: a browser takes one from the file's name. So the bytes
decide wherever they can, and a label only tells apart formats that start alike.
"""

from __future__ import annotations

import base64
import codecs
import contextlib
import io
import math
import mimetypes
import os
import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

import attrs

from trio_agents._values.errors import CompositionError

Kind: TypeAlias = Literal["image", "audio", "video", "pdf", "office", "other"]

PDF = "application/pdf"
READ_BY_ALL = ("image/png", "image/jpeg", "image/gif", "image/webp", PDF)

# The first that matches wins.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0..\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/avif": rb"\0...ftypavi[fs]",
    "image/heic": rb"\0...ftyphe[iv][cx]",
    "image/heif": rb"\0...ftypm[is]f1",
    "audio/wav": rb"RIFF....WAVE",
    "audio/aiff": rb"FORM\0...AIF[FC]",
    "audio/flac": rb"fLaC[\0\x80]",
    "audio/mpeg": rb"ID3[\2\3\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "audio/aac": rb"\xff[\xf1\xf9]",
    "audio/ogg": rb"OggS\0",
    "audio/mp4": rb"\0...ftypM4[AB]",
    "video/quicktime": rb"\0...ftypqt",
    "video/3gpp": rb"\0...ftyp3g",
    "video/mp4": rb"\0...ftyp",
    "video/webm": rb"\x1a\x45\xdf\xa3",
    "video/avi": rb"RIFF....AVI ",
    "video/mpeg": rb"\0\0\1[\xb3\xba]",
    "video/x-flv": rb"FLV\1",
    PDF: rb"%PDF-",
}
_SIGNATURE = b"|".join(b"(%s)" % start for start in _SIGNATURES.values())
# What else a file that starts in the same way may be.
_LOOKALIKES = {
    "video/mp4": ("audio/mp4",),
    "video/webm": ("audio/webm", "video/x-matroska"),
    "audio/ogg": ("audio/opus", "video/ogg"),
    "audio/mpeg": ("audio/aac",),
    "image/heif": ("image/heic", "image/avif"),
}
# Readers look for a PDF's header this far into the file.
_PDF_HEADER_BYTES = 1024
_PDF_HEADER = rb"%PDF-\d[.\d]*[ \t]*([\r\n%]|\Z)"

_OFFICE_XML = "application/vnd.openxmlformats-officedocument"
_OFFICE = {
    ".docx": f"{_OFFICE_XML}.wordprocessingml.document",
    ".xlsx": f"{_OFFICE_XML}.spreadsheetml.sheet",
    ".pptx": f"{_OFFICE_XML}.presentationml.presentation",
    ".odt": "application/vnd.oasis.opendocument.text",
    ".ods": "application/vnd.oasis.opendocument.spreadsheet",
    ".odp": "application/vnd.oasis.opendocument.presentation",
    ".doc": "application/msword",
    ".xls": "application/vnd.ms-excel",
    ".ppt": "application/vnd.ms-powerpoint",
}
_OFFICE_CONTAINERS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_MAIN_ENTRIES = {
    "word/document.xml": _OFFICE[".docx"],
    "xl/workbook.xml": _OFFICE[".xlsx"],
    "ppt/presentation.xml": _OFFICE[".pptx"],
}
# Where `mimetypes` would answer differently from one machine to the next.
_EXTENSIONS = _OFFICE | {
    ".aac": "audio/aac",
    ".flac": "audio/flac",
    ".m4a": "audio/mp4",
    ".ogg": "audio/ogg",
    ".wav": "audio/wav",
    ".weba": "audio/webm",
    ".webp": "image/webp",
}
# Browsers and `mimetypes` give these to texts: TypeScript, go.mod and playlists.
_ALSO_TEXT = r"video/(mp2t|vnd\.dlna\.mpeg-tts)|audio/(x-mod|(x-)?mpegurl|x-scpls)"
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_YOUTUBE = r"((www|m|music)\.)?youtube(-nocookie)?\.com|youtu\.be"
_ARXIV = r"((www|export)\.)?arxiv\.org"
_ARXIV_PAPER = r"/(?:abs|html|pdf)/((?:[\w.-]+/)?\d[\d.]*\d(?:v\d+)?)(?:\.pdf)?/?"


@attrs.frozen(kw_only=True)
class File:
    """An image, a PDF, text, audio, video or an office file.

    Make one with `from_path`, `from_bytes` or `from_url`. A model that cannot take its kind raises
    `CompositionError`, before anything is sent.
    """

    media_type: str
    """What the file is. If its bytes contradict the type that was given, they decide."""
    data: bytes | None = attrs.field(default=None, repr=False)
    """The content, or ``None`` for a URL. Text is UTF-8 with ``\\n`` line ends."""
    url: str | None = None
    name: str | None = None
    start: float | None = attrs.field(default=None, repr=False)
    """The second at which a `clip` starts."""
    end: float | None = attrs.field(default=None, repr=False)
    """The second at which a `clip` ends."""
    fps: float | None = attrs.field(default=None, repr=False)
    """How many frames of each second of a `clip` the model sees."""

    def __attrs_post_init__(self) -> None:
        if (self.data is None) == (self.url is None) or self.url == "":
            raise CompositionError("A File has either data or a url. Use File.from_path().")
        if isinstance(self.data, bytes):
            found = media_type_of(self.data, self.name, self.media_type)
            object.__setattr__(self, "media_type", found or self.media_type)
        if (self.start, self.end, self.fps) != (None, None, None):
            _check_clip(self)

    @classmethod
    def from_path(
        cls,
        path: str | os.PathLike[str],
        *,
        media_type: str | None = None,
        encoding: str | None = None,
    ) -> File:
        """Read a file now. See `from_bytes` for the rest."""
        path = Path(path)
        return cls.from_bytes(
            path.read_bytes(), media_type=media_type, name=path.name, encoding=encoding
        )

    @classmethod
    def from_bytes(
        cls,
        data: bytes,
        *,
        media_type: str | None = None,
        name: str | None = None,
        encoding: str | None = None,
    ) -> File:
        """Take an image, a PDF, audio, video or an office file, known by its bytes, or else text.

        Text is UTF-8, unless a byte-order mark or ``encoding`` says otherwise. Raises
        `CompositionError` for anything else, rather than guess.

        The name or the label only tells apart formats that start alike, such as MP4 audio and
        video. A PDF's header may be anywhere in its first 1,024 bytes. A file that is labelled as a
        PNG, JPEG, GIF, WebP or PDF, and is none of them, is refused before it is sent: it is
        usually the error page of a failed download. A text's line ends become line feeds.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise CompositionError(
                f"File.from_bytes() takes bytes; got {type(data).__name__}. "
                "Encode text first, or use File.from_path()."
            )
        data = bytes(data)
        found = media_type_of(data, name, media_type)
        media_type = found or media_type or "text/plain"
        if found is None and _may_be_text(media_type, data):
            data = _decode(data, encoding, name or "The file").encode()
        return cls(media_type=media_type, data=data, name=name)

    @classmethod
    def from_url(cls, url: str, *, media_type: str | None = None) -> File:
        """Refer to a file that the provider fetches. The library never does.

        A YouTube link is a video, and a link to a paper on arXiv is its PDF.
        """
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise CompositionError(f"{url!r:.80} is not a URL: {error}. Copy it again.") from None
        if parts.scheme in ("", "file", "data"):
            raise CompositionError(
                f"No provider can fetch {url!r:.80}. Use File.from_path() or File.from_bytes()."
            )
        if is_youtube(url):
            return cls(media_type=media_type or "video/mp4", url=url)
        name = PurePosixPath(parts.path).name
        media_type = media_type or _type_by_name(name)
        paper = re.fullmatch(_ARXIV_PAPER, parts.path)
        if paper and media_type is None and re.fullmatch(_ARXIV, parts.hostname or ""):
            name = paper[1].replace("/", "-") + ".pdf"
            return cls(media_type=PDF, url=f"https://arxiv.org/pdf/{paper[1]}", name=name)
        if media_type is None:
            raise CompositionError(
                f"The URL does not say what kind of file {name!r} is. "
                'Give media_type=, such as "image/png" or "application/pdf".'
            )
        return cls(media_type=media_type, url=url, name=name or None)

    def clip(
        self, *, start: float | None = None, end: float | None = None, fps: float | None = None
    ) -> Self:
        """The part of a video from ``start`` to ``end``, in seconds, at ``fps`` frames a second.

        The provider does the cutting, so the whole file is still sent. Times count from the start
        of the whole video, even in a clip of a clip.
        """
        given = {"start": start, "end": end, "fps": fps}
        changes: dict[str, Any] = {k: value for k, value in given.items() if value is not None}
        clip = attrs.evolve(self, **changes)
        _check_clip(clip)
        return clip

    @property
    def text(self) -> str | None:
        """The content of a text file; ``None`` for any other kind, and for a URL."""
        if self.data is None or not _may_be_text(self.media_type, self.data):
            return None
        return _as_text(self.data)


def inline_file(
    encoded: str, name: str | None = None, *, media_type: str | None = None, any_kind: bool = False
) -> File:
    """The file that a stranger sent as base64, in either alphabet, padded or not.

    Unless ``any_kind``, it must be of a kind that every model reads. One that a model refuses would
    stay in the conversation, and fail every later turn too.

    :raises CompositionError: If its kind will not do.
    :raises ValueError: If it is not base64.
    """
    digits = "".join(encoded.split()).rstrip("=")
    data = base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    file = File.from_bytes(data, media_type=media_type, name=name)
    if not any_kind and file.text is None and file.media_type not in READ_BY_ALL:
        raise CompositionError(f"Not every model reads {file.media_type}.")
    return file


def kind_of(media_type: str) -> Kind:
    """The class of files that providers take or refuse together. Text is among the others."""
    media_type = _bare(media_type)
    if media_type == PDF:
        return "pdf"
    if media_type in _OFFICE.values():
        return "office"
    match media_type.partition("/")[0]:
        case "image" | "audio" | "video" as kind:
            return kind
    return "other"


def media_type_of(data: bytes, name: str | None, label: str | None = None) -> str | None:
    """What the bytes show a file to be, or ``None``. Its first 4 KiB are enough."""
    label = label and _bare(label)
    if data.startswith(_OFFICE_CONTAINERS):
        return _office_type(data, name, label)
    found = _signed_type(data)
    if found is None:
        return None
    if label and kind_of(label) == "other" and _is_prose(data):
        return None  # text may start with anything, such as "GIF89a"
    lookalikes = _LOOKALIKES.get(found, ())
    for hint in (label, _type_by_name(name)):
        if hint in lookalikes:
            return hint
    return found


def is_mislabelled(file: File) -> bool:
    """Whether it claims a format that every provider checks, and its bytes are of none we know."""
    if file.data is None or _bare(file.media_type) not in READ_BY_ALL:
        return False
    return _signed_type(file.data) is None and b"%PDF-" not in file.data[:_PDF_HEADER_BYTES]


def is_youtube(url: str) -> bool:
    parts = urlsplit(url)
    return bool(re.fullmatch(_YOUTUBE, parts.hostname or "") and parts.path.strip("/"))


def extension_of(media_type: str) -> str:
    """The end of a name for an office file or a PDF."""
    found = (end for end, kind in _OFFICE.items() if kind == _bare(media_type))
    return next(found, ".pdf")


def _signed_type(data: bytes) -> str | None:
    if signature := re.match(_SIGNATURE, data, re.DOTALL):
        assert signature.lastindex is not None
        return list(_SIGNATURES)[signature.lastindex - 1]
    header = re.search(_PDF_HEADER, data[: _PDF_HEADER_BYTES + 16])
    if header is None:
        return None
    # A text about PDFs can quote a header too.
    before = data[: header.start()].removeprefix(codecs.BOM_UTF8)
    if not before.strip() or _ends_as_a_pdf(data):
        return PDF
    if b" obj" in data[:4096] and _as_text(data) is None:
        return PDF
    return None


def _office_type(data: bytes, name: str | None, label: str | None) -> str | None:
    with (
        contextlib.suppress(zipfile.BadZipFile, NotImplementedError, ValueError),
        zipfile.ZipFile(io.BytesIO(data)) as archive,
    ):
        for entry in archive.namelist():
            if entry in _MAIN_ENTRIES:
                return _MAIN_ENTRIES[entry]
    for media_type in _OFFICE.values():
        # An OpenDocument file starts with its own type, as an entry that is not compressed.
        if data.startswith(b"mimetype" + media_type.encode(), 30):
            return media_type
    for hint in (label, _type_by_name(name)):
        if hint in _OFFICE.values():
            return hint
    return None


def _type_by_name(name: str | None) -> str | None:
    name = f"./{name or ''}".lower()  # or `mimetypes` may parse it as a URL, and raise
    return _EXTENSIONS.get(PurePosixPath(name).suffix) or mimetypes.guess_type(name)[0]


def _bare(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def _may_be_text(media_type: str, data: bytes) -> bool:
    kind = kind_of(media_type)
    if kind == "office":  # on Windows, a browser gives a CSV file the type of an Excel one
        return not data.startswith(_OFFICE_CONTAINERS)
    if re.fullmatch(_ALSO_TEXT, _bare(media_type)):
        return _as_text(data) is not None
    return kind == "other"


def _as_text(data: bytes) -> str | None:
    if b"\0" in data:
        return None
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def _is_prose(data: bytes) -> bool:
    """Whether it is text. A simple PDF can be all ASCII too, but it ends with a marker."""
    return not _ends_as_a_pdf(data) and _as_text(data) is not None


def _ends_as_a_pdf(data: bytes) -> bool:
    return data[-32:].rstrip().endswith(b"%%EOF")


def _decode(data: bytes, encoding: str | None, name: str) -> str:
    marked = (codec for codec, marks in _MARKS.items() if data.startswith(marks))
    encoding = encoding or next(marked, "utf-8")
    try:
        text = data.decode(encoding)
        if "\0" in text:
            raise ValueError("it holds NUL characters")
    except (ValueError, LookupError) as error:
        raise CompositionError(
            f"{name} is not an image, a PDF, audio, video, an office file or {encoding} text "
            f'({error}). If it is text, give its encoding, such as encoding="cp1252" or '
            '"utf-16-le".'
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _check_clip(file: File) -> None:
    if kind_of(file.media_type) != "video":
        raise CompositionError(f"Only a video can be clipped, and this is {file.media_type}.")
    for name in ("start", "end", "fps"):
        value = getattr(file, name)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 <= value < math.inf):
            raise CompositionError(f"clip({name}=) must be a number, 0 or more; got {value!r}.")
    if file.fps == 0:
        raise CompositionError("clip(fps=) must be more than 0.")
    if file.end is not None and file.end <= (file.start or 0):
        raise CompositionError(f"clip(end={file.end}) must come after its start.")
