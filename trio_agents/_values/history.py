"""Reading chat history as applications keep it."""

from __future__ import annotations

import binascii
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

import attrs

from trio_agents._convert import jsontext
from trio_agents._values.errors import CompositionError, ContinuationError
from trio_agents._values.files import File, inline_file
from trio_agents._values.messages import (
    AssistantMessage,
    Message,
    SystemMessage,
    Text,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
    new_call_id,
)

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
_CONTENT = ["text", "input_text", "output_text", "image", "image_url", "input_image"]
_CONTENT += ["file", "input_file", "document"]
_REASONING = ("thinking", "redacted_thinking", "reasoning")  # of no use without its provider


_Part = Text | File | ToolCall | ToolResult
"""A result may lack its call's id or name, until it is matched with that call."""


def read_history(history: Iterable[Mapping[str, Any]]) -> list[Message]:
    """The messages of a history in OpenAI's or Anthropic's shape, or `ContinuationError`."""
    if isinstance(history, str | bytes | Mapping) or not isinstance(history, Iterable):
        raise ContinuationError(
            'A history is a list of {"role": ..., "content": ...}; '
            f"got {type(history).__name__}. If it is JSON text, json.loads() it; "
            "if it is an object, pass its list of messages."
        )
    reader = _HistoryReader()
    for at, entry in enumerate(history):
        try:
            reader.read(entry)
        except (ValueError, RecursionError) as error:
            raise ContinuationError(f"history[{at}]: {error}") from None
    if reader.waiting:
        raise ContinuationError(f"At the end of the history: {reader.unanswered()}")
    return reader.messages


class _HistoryReader:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.waiting: list[ToolCall] = []  # the calls with no result yet
        self._results: list[ToolResult] = []

    def unanswered(self) -> str:
        call = self.waiting[0]
        return f"the call {call.id!r} to {call.name!r} has no result. Add one, or drop the call."

    def read(self, entry: object) -> None:
        if not isinstance(entry, Mapping):
            raise ValueError(
                f'expected a dict with "role" and "content", got {type(entry).__name__}.'
            )
        role = _ROLES.get(str(entry.get("role")).strip().lower())
        if role is None:
            raise ValueError(
                f"its role is {entry.get('role')!r:.60}. "
                "Use system, developer, user, assistant or tool."
            )
        if entry.get("images"):  # as Ollama keeps them; other extra keys hold no content
            raise ValueError('it has "images". Put them in "content", as parts of type image_url.')
        calls = _calls(entry)
        content = entry.get("content")
        if not content and entry.get("refusal"):
            content = entry["refusal"]
        if content is None and not calls and (role == "user" or "content" not in entry):
            raise ValueError(f'it has no "content". Its keys are {list(entry)}.')
        parts = [_result(entry, content)] if role == "tool" else [*_parts(content), *calls]
        for result in [part for part in parts if isinstance(part, ToolResult)]:
            self._answer(result)
        said = [part for part in parts if not isinstance(part, ToolResult)]
        if said:
            self._add(role, said)

    def _add(self, role: str, parts: list[Text | File | ToolCall]) -> None:
        if self.waiting:
            raise ValueError(self.unanswered())
        if role == "user":
            self.messages.append(UserMessage(_only(parts, role, Text, File)))
        elif role == "system":
            self.messages.append(SystemMessage("\n".join(p.text for p in _only(parts, role, Text))))
        else:
            self.messages.append(message := AssistantMessage(_only(parts, role, Text, ToolCall)))
            self.waiting = list(message.tool_calls)
            if len({call.id for call in self.waiting}) < len(self.waiting):
                raise ValueError("two of its calls have the same id. Give each its own.")

    def _answer(self, result: ToolResult) -> None:
        if result.call_id:
            calls = [call for call in self.waiting if call.id == result.call_id]
        else:
            calls = [call for call in self.waiting if result.name in ("", call.name)]
        if not calls:
            raise ValueError(
                f"the tool result {result.call_id or result.name!r} answers no call in the message "
                "before it. Put it straight after its call, or drop it."
            )
        if len(calls) > 1:
            raise ValueError('this tool result could answer several calls. Give "tool_call_id".')
        self.waiting.remove(call := calls[0])
        self._results.append(attrs.evolve(result, call_id=call.id, name=call.name))
        if not self.waiting:
            self.messages.append(ToolMessage(self._results))
            self._results = []


def _only(parts: Iterable[_Part], role: str, *kinds: type) -> list[Any]:
    for part in (parts := list(parts)):
        if not isinstance(part, kinds):
            what = "a file" if isinstance(part, File) else "a tool call or result"
            raise ValueError(f"a message of the role {role} cannot hold {what}. Move or drop it.")
    return parts


def _calls(entry: Mapping[str, Any]) -> list[ToolCall]:
    legacy = entry.get("function_call")
    calls = entry.get("tool_calls") or ([legacy] if legacy else [])
    if not isinstance(calls, list | tuple):
        raise ValueError('"tool_calls" must be a list.')
    return [_call(call) for call in calls]


def _call(call: object) -> ToolCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and function.get("name")):
        raise ValueError('a tool call needs {"function": {"name": ..., "arguments": ...}}.')
    name = str(function["name"])
    given = next((function[k] for k in ("arguments", "input", "args") if function.get(k)), "{}")
    try:
        # A dict goes through JSON too, which copies it and shows that it can be stored.
        text = given.strip() if isinstance(given, str) else jsontext.dumps(given)
        arguments = {} if text in ("", "null") else jsontext.loads(text)
        if isinstance(arguments, str):  # encoded twice
            arguments = jsontext.loads(arguments)
    except (TypeError, ValueError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(
            f"the arguments of the call to {name!r} are not a JSON object. Mend or drop it."
        )
    return ToolCall(name, arguments, _id(call.get("id")) or new_call_id())


def _id(value: object) -> str:
    return "" if value is None else str(value)


def _result(entry: Mapping[str, Any], content: object) -> ToolResult:
    if not _is_content(content):  # the tool's value itself
        try:
            content = jsontext.dumps(content).decode()
        except TypeError as error:
            raise ValueError(f"the tool's result is not JSON data ({error}).") from None
    id = _id(entry.get("tool_call_id", entry.get("tool_use_id")))
    name = _id(entry.get("name") or entry.get("tool_name"))
    parts = _only(_parts(content), "tool", Text, File)
    return ToolResult(id, name, parts, entry.get("is_error") is True)


def _is_content(content: object) -> bool:
    if not isinstance(content, list | tuple) or not content:
        return content is None or isinstance(content, str)
    return all(isinstance(part, Mapping) and part.get("type") in _CONTENT for part in content)


def _parts(content: object) -> list[_Part]:
    if content is None or isinstance(content, str):
        return [Text(content)] if content else []
    if not isinstance(content, list | tuple):
        raise ValueError(
            f'its "content" is a {type(content).__name__}. Give a string, or a list of parts.'
        )
    return [part for part in map(_part, content) if part is not None]


def _part(part: object) -> _Part | None:
    match part:
        case Text() | File():
            return part
        case {"type": kind} if kind in _REASONING:
            return None
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return Text(text) if text else None
        case {"text": str(text), **rest} if str(rest.get("type", "text")).endswith("text"):
            return Text(text) if text else None
        case {"image_url": {"url": str(url)} | str(url)}:
            return _file_at(url, "image/jpeg")
        case {"type": "file", "file": {"file_data": str(data), **rest}} | {
            "type": "input_file",
            "file_data": str(data),
            **rest,
        }:
            url = data if data.startswith("data:") else f"data:;base64,{data}"
            return _file_in(url, _id(rest.get("filename")) or None)
        case {"type": "input_file", "file_url": str(url)}:
            return _file_at(url, "application/pdf")
        case {"type": "image" | "document" as kind, "source": {"url": str(url)}}:
            return _file_at(url, "image/jpeg" if kind == "image" else "application/pdf")
        case {"source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return _file_in(f"data:{kind};base64,{data}")
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return File.from_bytes(text.encode())
        case {"type": "tool_use"}:
            return _call(part)
        case {"type": "tool_result", **rest}:
            return _result({str(key): value for key, value in rest.items()}, rest.get("content"))
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    raise ValueError(
        f"a part of type {kind!r:.60} cannot be read. Give text, an image or a PDF, with its data "
        "or URL, or drop the part."
    )


def _file_at(url: str, likely_type: str) -> File:
    if url.startswith("data:"):
        return _file_in(url)
    try:
        return File.from_url(url)
    except CompositionError:  # the URL has no extension, but the part says what it is
        return File.from_url(url, media_type=likely_type)


def _file_in(url: str, name: str | None = None) -> File:
    """The file that a ``data:`` URL holds."""
    head, _, text = url.removeprefix("data:").partition(",")
    media_type, *options = head.split(";")
    data = unquote_to_bytes(text)
    if "base64" not in options:
        return File.from_bytes(data, media_type=media_type or None, name=name)
    try:
        encoded = data.decode("ascii", "backslashreplace")
        return inline_file(encoded, name, media_type=media_type or None, any_kind=True)
    except binascii.Error:
        raise ValueError("a file's data is not base64. Encode it again, or drop it.") from None
