"""Between A2A's parts and our values, for both sides. There is no I/O here."""

from __future__ import annotations

import base64
import hashlib
import typing
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from trio_agents._agent.prompt import content
from trio_agents._convert import jsontext
from trio_agents._values.files import File
from trio_agents._values.messages import AssistantMessage, Message, Text, ToolMessage, UserMessage
from trio_agents.a2a._wire import Part, write

DATA = {"a2a": "data"}
"""As a `Text`'s ``native``: it is the JSON of a value, rather than words."""
JSON_TYPE = "application/json"
_UNKNOWN_TYPE = "application/octet-stream"
_HEADING = "Our conversation so far, as JSON lines:"
_PART_OVERHEAD = 200
_VALUE_OVERHEAD = 50


def marked(value: object) -> list[Text | File]:
    """``value`` as an agent would send it, with JSON marked as `DATA`. Raises `TypeError`."""
    pieces = content(value)
    items = value if isinstance(value, list | tuple) and value else [value]
    is_words = all(isinstance(item, str | Text | File) for item in items)
    is_list_of_strings = items is value and all(isinstance(item, str) for item in items)
    if is_list_of_strings:
        return [Text(jsontext.dumps(list(items)).decode(), native=DATA)]
    if not is_words:
        assert isinstance(pieces[0], Text)
        pieces[0] = Text(pieces[0].text, native=DATA)
    return pieces


def to_parts(pieces: Iterable[Text | File]) -> list[Part]:
    return [_to_part(piece) for piece in pieces]


def _to_part(piece: Text | File) -> Part:
    if isinstance(piece, Text):
        if piece.native == DATA:
            return Part(data=jsontext.loads(piece.text), media_type=JSON_TYPE)
        # Protocol Buffers refuse half a surrogate pair, and the whole message with it.
        return Part(text=jsontext.well_formed(piece.text))
    part = Part(url=piece.url, filename=piece.name, media_type=piece.media_type)
    if piece.data is not None:
        part.raw = base64.b64encode(piece.data).decode()
    return part


def has_data(part: Part) -> bool:
    return part.data is not msgspec.UNSET and part.text is None and not has_file(part)


def has_file(part: Part) -> bool:
    return part.raw is not None or part.url is not None


def file_as_sent(part: Part) -> File:
    """The file in ``part``, of whatever kind, with its bytes untouched. Raises `ValueError`."""
    media_type = part.media_type or _UNKNOWN_TYPE
    if part.raw is None:
        return File(media_type=media_type, url=part.url, name=part.filename)
    digits = "".join(part.raw.split()).rstrip("=")  # in either alphabet, padded or not
    data = base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    return File(media_type=media_type, data=data, name=part.filename)


def takes_files(kind: Any) -> bool:
    return kind is Any or mentions_file(kind)


def mentions_file(kind: Any) -> bool:
    return kind is File or any(map(mentions_file, typing.get_args(kind)))


def text_of(parts: Iterable[Part], separator: str = "\n") -> str:
    return separator.join(part.text for part in parts if part.text is not None)


def size_of(parts: Iterable[Part]) -> int:
    """About how many bytes it takes to keep ``parts``."""
    size = 0
    for part in parts:
        fields = part.text, part.raw, part.url, part.filename, part.media_type
        size += _PART_OVERHEAD + sum(len(field) for field in fields if field)
        if part.data is not msgspec.UNSET:
            text = jsontext.dumps(part.data)
            size += len(text) + _VALUE_OVERHEAD * text.count(b",")
    return size


# From a conversation to what a remote agent is sent.


def split(messages: Sequence[Message]) -> tuple[Sequence[Message], list[list[Part]]]:
    """The messages up to the last reply, and the parts of each that follows it."""
    at = len(messages)
    while at and not isinstance(messages[at - 1], AssistantMessage):
        at -= 1
    while at < len(messages) and isinstance(messages[at], ToolMessage):
        at += 1
    if at and at == len(messages):  # as after a hand-off: what it is to answer is in the history
        return messages, [to_parts([Text("Carry on from there.")])]
    return messages[:at], [_parts_of(message) for message in messages[at:]]


def retold(messages: Sequence[Message]) -> list[Part]:
    """A conversation that was held elsewhere, as a transcript and the user's files."""
    lines = [_HEADING]
    files = []
    for message in messages:
        role = type(message).__name__.removesuffix("Message").lower()
        lines.append(jsontext.dumps({"role": role, "text": _text_of(message)}).decode())
        if isinstance(message, UserMessage):
            files += [part for part in message.parts if isinstance(part, File)]
    return to_parts([Text("\n".join(lines)), *files])


def digest(parts: list[Part]) -> str:
    return hashlib.sha256(write(parts)).hexdigest()[:16]


def _parts_of(message: Message) -> list[Part]:
    if isinstance(message, UserMessage):
        return to_parts(message.parts)
    return to_parts([Text(_text_of(message))])


def _text_of(message: Message) -> str:
    if isinstance(message, ToolMessage):
        return "\n".join(f"{result.name}: {result.text}" for result in message.results)
    return message.text
