"""Files on their way into a request. No I/O."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterable, Iterator

import attrs

from trio_agents._values.errors import CompositionError
from trio_agents._values.files import File, Kind, extension_of, is_mislabelled, is_youtube, kind_of
from trio_agents._values.messages import Message, ToolMessage, UserMessage

_INSTEAD: dict[Kind, str] = {
    "audio": "Send a transcript, or use a Gemini model",
    "video": "Send some of its frames as images, or use a Gemini model",
    "office": "Convert it to PDF or text",
    "pdf": "Send its text, or images",
    "image": "Convert it to PNG or JPEG",
    "other": "Convert it to PNG, JPEG, PDF or UTF-8 text",
}


@attrs.frozen(kw_only=True)
class Upload(File):
    """A file that the provider already holds. Its ``url`` is the provider's name for it.

    It stands in a request that is on its way out, and never in a conversation.
    """

    size: int = 0


def upload_of(file: File, reference: str) -> Upload:
    fields = attrs.asdict(file, recurse=False)
    fields.update(data=None, url=reference, size=size_of(file))
    return Upload(**fields)


def uploads_in(messages: Iterable[Message]) -> Iterator[Upload]:
    """The uploads, which stand in the user's messages at the head of a request."""
    for message in messages:
        if not isinstance(message, UserMessage):
            break
        yield from (part for part in message.parts if isinstance(part, Upload))


def size_of(file: File) -> int:
    """Its bytes, as far as we know them: a URL has none."""
    return file.size if isinstance(file, Upload) else len(file.data or b"")


def files_in(messages: Iterable[Message]) -> Iterator[File]:
    for message in messages:
        for holder in message.results if isinstance(message, ToolMessage) else [message]:
            for part in getattr(holder, "parts", ()):
                if isinstance(part, File):
                    yield part


def document_sizes(messages: Iterable[Message]) -> list[int]:
    return [size_of(f) for f in files_in(messages) if kind_of(f.media_type) in ("pdf", "office")]


def check_size(size: int, limit: float, model: str) -> None:
    if size > limit:
        raise CompositionError(
            f"{model} reads at most {limit:,} bytes of documents, and this is {size:,}. "
            "Send fewer pages, or compress them."
        )


def checked_kind(file: File, provider: str, kinds: Collection[Kind]) -> Kind:
    """The kind of a file that is not inline text, or `CompositionError` if it cannot be sent."""
    kind = kind_of(file.media_type)
    if is_mislabelled(file):
        raise CompositionError(
            f"{file.name or 'A file'} is said to be {file.media_type}, and its bytes are not. "
            "Check where it came from: a failed download often holds an error page."
        )
    is_unknown = kind == "other" and file.data is not None
    is_video_page = file.url is not None and is_youtube(file.url) and "video" not in kinds
    if kind not in kinds or is_unknown or is_video_page:
        raise cannot_send(file, provider)
    return kind


def cannot_send(file: File, provider: str) -> CompositionError:
    fix = _INSTEAD[kind_of(file.media_type)]
    return CompositionError(f"{provider} cannot take a file of type {file.media_type}. {fix}.")


def encoded(file: File) -> str:
    assert file.data is not None
    return base64.b64encode(file.data).decode()


def url_of(file: File) -> str:
    return file.url or f"data:{file.media_type};base64,{encoded(file)}"


def filename(file: File) -> str:
    """A name for a document. OpenAI goes by the end of it, whatever the media type says."""
    if file.name and kind_of(file.media_type) == "other":
        return file.name
    name = file.name or "file"
    extension = extension_of(file.media_type)
    if name.lower().endswith(extension):
        return name
    return name + extension
