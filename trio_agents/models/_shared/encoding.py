"""What the four encoders share. No I/O."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import msgspec

from trio_agents._convert.jsontext import well_formed
from trio_agents._values.errors import CompositionError
from trio_agents._values.files import File
from trio_agents._values.messages import (
    AssistantMessage,
    Message,
    SystemMessage,
    Text,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
)
from trio_agents._values.requests import Request, SearchSpec, Settings, ToolSpec
from trio_agents.models._shared.decoder import Part
from trio_agents.models._shared.families import Efforts, Family, nearest
from trio_agents.models._shared.names import CALL_ID, short_digest, wire_name
from trio_agents.models._shared.shapes import JSON

T = TypeVar("T")

# What stands where a protocol needs words, and the conversation has none.
NOTHING = "(empty)"
CONTINUE = "Continue."

_encode = msgspec.json.Encoder().encode


def dumps(value: object) -> bytes:
    """JSON text that any provider can read.

    A Python string can hold half of a surrogate pair, from a file's name or from text that was cut
    in UTF-16. Providers refuse one even as an escape, and would refuse every later request too.
    """
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(well_formed(value))


def conversation(
    request: Request, origin: str, call_id: re.Pattern[str] | None = None
) -> list[Message]:
    """The messages as the model called ``origin`` may have them.

    Other models' native state and empty messages are gone, names and ids are legal, and results
    are in the order of their calls. If ``call_id`` is given, every id must match it.
    """
    taken: set[str] = set()
    messages: list[Message] = []
    calls: list[tuple[str, ToolCall]] = []
    for message in request.continuation.messages:
        if isinstance(message, AssistantMessage):
            same = own = message.origin == origin
            legal = call_id or (None if own else CALL_ID)
            parts, calls = [], []
            for part in message.parts if own else portable(message.parts):
                if isinstance(part, ToolCall):
                    asked, id, name = part.id, _own_id(part.id, legal, taken), wire_name(part.name)
                    if id != asked or name != part.name:
                        part, same = attrs.evolve(part, id=id, name=name), False
                    calls.append((asked, part))
                parts.append(part)
            if parts:
                messages.append(
                    message if same else AssistantMessage(parts, origin if own else None)
                )
        elif isinstance(message, ToolMessage):
            if calls:
                messages.append(_answers(calls, message))
        elif isinstance(message, UserMessage) or message.text.strip():
            messages.append(message)
    return messages


def _own_id(id: str, legal: re.Pattern[str] | None, taken: set[str]) -> str:
    """An id that no other call of the request has, and the same one in every later request."""
    if not id or (legal is not None and not legal.fullmatch(id)):
        id = short_digest(id)
    while id in taken:
        id = short_digest(f"{id} {len(taken)}")
    taken.add(id)
    return id


def portable(parts: Iterable[Part]) -> list[Part]:
    """The text and the calls of a reply, with none of its native state."""
    kept: list[Part] = []
    visible = (part for part in parts if isinstance(part, Text | ToolCall))
    for is_text, run in itertools.groupby(visible, lambda part: isinstance(part, Text)):
        if not is_text:
            kept += [attrs.evolve(call, native=None) if call.native else call for call in run]
        elif (text := "".join(part.text for part in run if isinstance(part, Text))).strip():
            kept.append(Text(text))
    return kept


def _answers(calls: list[tuple[str, ToolCall]], message: ToolMessage) -> ToolMessage:
    for at, result in enumerate(message.results):
        id, call = calls[at]
        if not (id == call.id == result.call_id and call.name == result.name):
            return ToolMessage(_matched(calls, message.results))
    return message


def _matched(
    calls: list[tuple[str, ToolCall]], results: tuple[ToolResult, ...]
) -> Iterator[ToolResult]:
    waiting: dict[str, list[ToolResult]] = {}
    for result in reversed(results):
        waiting.setdefault(result.call_id, []).append(result)
    for id, call in calls:
        result = waiting[id].pop()
        same = (result.call_id, result.name) == (call.id, call.name)
        yield result if same else attrs.evolve(result, call_id=call.id, name=call.name)


def system_text(request: Request, messages: list[Message]) -> str:
    """All the instructions, for a protocol that has one place for them."""
    texts = [request.instructions, *(m.text for m in messages if isinstance(m, SystemMessage))]
    return "\n\n".join(text for text in texts if text.strip())


def content(parts: Iterable[Text | File]) -> list[str | File]:
    """The parts that say something, with each text file as text."""
    items = (part.text if isinstance(part, Text) else _inline(part) for part in parts)
    return [item for item in items if isinstance(item, File) or item.strip()]


def _inline(file: File) -> str | File:
    if (text := file.text) is None:
        return file
    name = f" name={file.name!r}" if file.name else ""
    return f"<file{name}>\n{text}\n</file>"


def last_opening_file(messages: Iterable[Message]) -> tuple[int, int] | None:
    """The last file before the first reply: its message, and its place in that one's `content`.

    Many conversations share such a file, so it is where a provider's cache should end.
    """
    found = None
    for at, message in enumerate(messages):
        if isinstance(message, AssistantMessage):
            break
        if isinstance(message, UserMessage):
            said = [part for part in message.parts if isinstance(part, File) or part.text.strip()]
            for place, part in enumerate(said):
                if isinstance(part, File):
                    found = at, place
    return found


def result_content(result: ToolResult) -> tuple[str, list[File]]:
    """A result's text, and its other files."""
    if len(result.parts) == 1 and isinstance(only := result.parts[0], Text) and only.text.strip():
        return only.text, []  # the usual case, met for every earlier result in every request
    items = content(result.parts)
    text = "\n".join([item for item in items if isinstance(item, str)])
    return text, [item for item in items if isinstance(item, File)]


def result_text(result: ToolResult, attached: list[str | File]) -> str:
    """For a protocol whose results hold only text. The files go in ``attached``, to follow."""
    text, files = result_content(result)
    if not files:
        return text
    attached += [f"The files from {result.name} (call {result.call_id}):", *files]
    return f"{text}\n(The files follow in the next message.)".lstrip()


def flagged(result: ToolResult, text: str) -> str:
    """The text, for a protocol that has no other way to mark a failure."""
    return f"Error: {text}" if result.is_error and not text.startswith("Error") else text


def check_settings(name: str, family: Family, settings: Settings) -> None:
    """Refuse what the model's family is known not to take."""
    if settings.temperature not in (None, 1) and not family.temperature:
        raise CompositionError(f"{name} takes no temperature. Leave out Settings(temperature=).")
    if settings.tool_choice not in (None, "auto", "none") and not family.forced_call:
        raise CompositionError(
            f"{name} cannot be forced to call a tool. Leave out Settings(tool_choice=), and ask "
            "for the call in the instructions."
        )
    check_effort(name, settings, family.efforts, in_tokens=family.thinks != "by level")


def check_effort(name: str, settings: Settings, levels: Efforts, *, in_tokens: bool) -> None:
    """Refuse an effort that a model, a protocol or a server has no word for."""
    effort = settings.effort
    if isinstance(effort, int) and not in_tokens:
        raise CompositionError(
            f"{name} cannot be given a number of tokens to think for. "
            'Use a level, such as Settings(effort="medium").'
        )
    if isinstance(effort, str) and effort not in levels:
        near = nearest(effort, levels)
        raise CompositionError(f"{name} has no effort {effort!r}. Use Settings(effort={near!r}).")


def not_hosted(model: str, tool: str, advice: str = "Leave it out of") -> CompositionError:
    return CompositionError(f"{model} has no hosted {tool!r}. {advice} Settings(hosted=).")


def may_call(request: Request) -> bool:
    """Whether the model is free to call any tool, the agent's or the provider's."""
    settings = request.settings
    has_tools = request.tools or settings.hosted or settings.extra.get("tools")
    return bool(has_tools) and settings.tool_choice != "none"


def tool_choice(request: Request) -> tuple[str | None, str | None]:
    """The mode (``"auto"``, ``"none"``, ``"required"`` or ``None``), and the forced tool if any."""
    settings = request.settings
    choice = settings.tool_choice
    has_tools = request.tools or settings.hosted
    if choice in (None, "auto", "none"):
        return choice if has_tools else None, None
    if choice == "required" and (has_tools or "tools" in settings.extra):
        return choice, None
    names = [tool.name for tool in request.tools]
    if choice not in names:
        raise CompositionError(
            f"Settings(tool_choice={choice!r}) cannot be met: the tools are {names}. "
            "Name one of them, or leave it out."
        )
    return "required", wire_name(choice)


@attrs.frozen(eq=False, repr=False)
class Deferral:
    """A request's tools, for a model that takes what a search has found in the search's result.

    The list of tools, which is the head of the cached prefix, then stays as it is.
    """

    listed: Sequence[ToolSpec]
    """Those to show in the usual way. A found one is here once its search has been compacted."""
    search: SearchSpec | None = None
    found: Mapping[str, list[ToolSpec]] = attrs.Factory(dict)
    """By the id of the search's call."""


def deferral(request: Request, messages: list[Message], can_defer: bool) -> Deferral:
    search = next((tool for tool in request.tools if isinstance(tool, SearchSpec)), None)
    if search is None or not can_defer:
        return Deferral(request.tools)
    offered = {tool.name: tool for tool in search.deferred if tool in request.tools}
    found = {
        id: [offered[name] for name in names if name in offered]
        for id, names in search.found_in(messages).items()
    }
    in_results = {tool.name for tools in found.values() for tool in tools}
    return Deferral([tool for tool in request.tools if tool.name not in in_results], search, found)


def in_batches(sized: Iterable[tuple[T, int]], max_items: int, max_bytes: int) -> Iterator[list[T]]:
    """The items in order, as many at a time as both limits allow, and always one at least."""
    batch: list[T] = []
    total = 0
    for item, size in sized:
        if batch and (len(batch) == max_items or total + size > max_bytes):
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def with_extra(body: JSON, extra: Mapping[str, Any]) -> JSON:
    """Lay ``extra`` over the body. Objects of one type merge, and tools add to the agent's."""
    body = dict(body)
    for key, value in extra.items():
        ours = body.get(key)
        if isinstance(ours, dict) and isinstance(value, Mapping):
            same_type = value.get("type", ours.get("type")) == ours.get("type")
            value = with_extra(ours if same_type and key != "schema" else {}, value)
        elif key in ("tools", "include") and ours and isinstance(value, list | tuple):
            value = [*ours, *(item for item in value if item not in ours)]
        body[key] = value
    return body
