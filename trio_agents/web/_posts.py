"""What is believed of a chat front end's request, whichever protocol it came in.

A front end posts the whole conversation as it has it, and anyone can post anything. So nothing of
that history reaches a run. It is read only to see which reply the page has, and how much of it.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs

from trio_agents._convert import jsontext
from trio_agents._values.errors import CompositionError
from trio_agents._values.files import File, inline_file

MAX_BODY_BYTES = 50_000_000
MAX_TEXT_CHARACTERS = 1_000_000
MAX_FILE_BYTES = 20_000_000
MAX_FILES = 100
MAX_ID_CHARACTERS = 256
_ONLY_THE_LAST = "Post only the last message: the server has the others."


class Refused(Exception):
    """The request gets this status, and this reason, in place of a run."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@attrs.frozen
class NewMessage:
    id: str | None
    input: str | list[str | File]

    def digest(self) -> str:
        parts = [self.input] if isinstance(self.input, str) else self.input
        return digest(*[_named_by_content(part) for part in parts])


@attrs.frozen
class Verdict:
    """A posted decision on a pending call, or a page tool's result."""

    id: str
    """The pending call's, or for a result the tool call's."""
    approved: bool
    reason: str = ""
    result_id: str | None = None
    """For a result, what the page calls it. Unless it is ``approved``, it is an error."""
    output: Any = None
    is_text: bool = False
    """Whether the protocol can only give the output as text."""


@attrs.frozen
class ChatPost:
    thread: str
    action: NewMessage | tuple[Verdict, ...]
    reply_id: str
    """What the protocol calls the reply."""
    characters: int = 0
    """How much text the page has of the reply that is to go on."""
    shown: Collection[str] = ()
    """The ids of its calls and sources there."""
    calls: Sequence[str] = attrs.field(default=(), kw_only=True)
    """The ids of the calls in the reply whose calls it decides."""
    origin: str | None = attrs.field(default=None, kw_only=True)
    """With the action, this tells a copy of the post from a new one. ``None`` if nothing can."""
    regenerates: bool = attrs.field(default=False, kw_only=True)
    """Whether a message that the thread has, unchanged, is to get a new reply."""
    recurs: bool = attrs.field(default=False, kw_only=True)
    """Whether the page posts just the same to regenerate that reply once more."""

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        return () if isinstance(self.action, NewMessage) else self.action


def new_id() -> str:
    return os.urandom(12).hex()


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


def _named_by_content(part: str | File) -> object:
    if isinstance(part, str):
        return part
    return part.name, hashlib.sha256(part.data or b"").hexdigest()


def read_body(body: object) -> dict[str, Any]:
    """``body`` as a JSON object. It is the request's bytes, or what a framework made of them."""
    try:
        if isinstance(body, bytes):
            _check_body_size(len(body))
            data: object = jsontext.loads(body)
        else:
            _check_body_size(len(jsontext.dumps(body)))
            data = body
    except jsontext.TooMany as error:
        raise Refused(413, f"The body is too large: {error}. {_ONLY_THE_LAST}") from None
    except (ValueError, RecursionError) as error:
        raise Refused(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise Refused(400, "The body must be a JSON object.")
    return data


def _check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refused(
            413,
            f"The body has {size:,} bytes, and the limit is {MAX_BODY_BYTES:,}. {_ONLY_THE_LAST}",
        )


def read_id(value: object, field: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_CHARACTERS:
        raise Refused(400, f"{field} must be a string of 1 to {MAX_ID_CHARACTERS} characters.")
    return value


def objects(value: object) -> list[dict[str, Any]]:
    """The JSON objects in a list. This is for the history, where a fault is of no consequence."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def last_message(body: dict[str, Any]) -> dict[str, Any]:
    """The last that is of the conversation, or an empty one. A page's instructions are not."""
    for message in objects(body.get("messages"))[::-1]:
        if message.get("role") not in ("system", "developer", "activity"):
            return message
    return {}


def new_message(message: dict[str, Any], parts: list[str | File]) -> NewMessage:
    texts = [part for part in parts if isinstance(part, str)]
    sizes = [len(part.data or b"") for part in parts if isinstance(part, File)]
    _check_text_size(sum(map(len, texts)))
    if len(sizes) > MAX_FILES or sum(sizes) > MAX_FILE_BYTES:
        raise Refused(
            413,
            f"The message has {len(sizes):,} files of {sum(sizes):,} bytes in all, and the limits "
            f"are {MAX_FILES} and {MAX_FILE_BYTES:,}. Send fewer or smaller files.",
        )
    # Providers refuse a part that is blank, and a page sends one beside a file.
    parts = [part for part in parts if isinstance(part, File) or part.strip()]
    if not parts:
        raise Refused(400, "The message is empty. Send some text, or a file.")
    id = message.get("id")
    if id is not None:
        id = read_id(id, "The message's id")
    if sizes:
        return NewMessage(id, parts)
    return NewMessage(id, "\n".join(texts))


def verdict(id: object, decision: object) -> Verdict:
    """Read ``{"approved": ..., "reason": ...}``. Other keys, such as arguments, are ignored."""
    id = read_id(id, "A decision's id")
    if not isinstance(decision, dict) or not isinstance(decision.get("approved"), bool):
        raise Refused(400, 'A decision must be {"approved": true} or {"approved": false}.')
    reason = decision.get("reason") or ""
    if not isinstance(reason, str):
        raise Refused(400, "A decision's reason must be a string.")
    _check_text_size(len(reason))
    return Verdict(id, decision["approved"], reason)


def result(call_id: object, id: object, output: object, error: object = None) -> Verdict:
    """What a page says that its tool gave. Whether any waited for that is seen later."""
    _check_text_size(len(jsontext.dumps([output, error])))
    ids = read_id(call_id, "A tool call's id"), read_id(id, "A result's id")
    return Verdict(ids[0], error is None, str(error or ""), ids[1], output)


def length_of(texts: Iterable[object]) -> int:
    return sum(len(text) for text in texts if isinstance(text, str))


def _check_text_size(size: int) -> None:
    if size > MAX_TEXT_CHARACTERS:
        raise Refused(
            413,
            f"The text has {size:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}. "
            "Send a shorter one.",
        )


def file_at(url: str, name: object) -> File:
    """The file in a ``data:`` URL. Any other would make the provider fetch for a stranger."""
    head, _, encoded = url.partition(",")
    if not head.lower().startswith("data:") or not head.lower().endswith(";base64"):
        raise Refused(400, "A file must be sent inline, as a data: URL in base64.")
    return file_of(encoded, name)


def file_of(encoded: str, name: object) -> File:
    """A file from base64. Its kind is read from its bytes, whatever the page says that it is."""
    if not encoded.replace("=", "").strip():
        raise Refused(400, "A file is empty.")
    if name is not None:
        name = read_id(name, "A file's name")
    try:
        return inline_file(encoded, name)
    except CompositionError:
        reason = f"{name or 'A file'} is not a PNG, JPEG, GIF, WebP, PDF or UTF-8 text."
        raise Refused(415, reason) from None
    except ValueError as error:
        raise Refused(400, f"A file is not valid base64: {error}.") from None
