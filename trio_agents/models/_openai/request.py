"""OpenAI's Responses API: the model, and its requests."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from trio_agents._values.errors import ProviderError
from trio_agents._values.files import File
from trio_agents._values.messages import (
    AssistantMessage,
    Message,
    Opaque,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
)
from trio_agents._values.requests import Request, Settings, ToolSpec, origin
from trio_agents.models._openai.base import BREAKPOINT, OpenAIBase, function_of
from trio_agents.models._openai.stream import ResponsesDecoder, text_key
from trio_agents.models._shared import attachments, encoding, failures, schemas
from trio_agents.models._shared.families import defers_tools, family_of
from trio_agents.models._shared.names import wire_name
from trio_agents.models._shared.shapes import JSON, present, without

_HOSTED: dict[str, JSON] = {
    "web_search": {"type": "web_search"},
    "code_execution": {"type": "code_interpreter", "container": {"type": "auto"}},
}
_COUNTED = ("model", "input", "instructions", "tools", "tool_choice", "text", "reasoning")


@attrs.frozen(repr=False)
class OpenAI(OpenAIBase):
    """A model behind OpenAI's Responses API. The options are those of `OpenAIChat`.

    Nothing is stored at the provider: the continuation carries the encrypted reasoning.
    """

    _VENDOR = "openai"
    _DECODER = ResponsesDecoder

    def _path(self) -> str:
        return "/responses"

    async def _count(self, request: Request) -> Any:
        body = {key: value for key, value in self._whole_body(request).items() if key in _COUNTED}
        return (await self._call("POST", "/responses/input_tokens", body))["input_tokens"]

    def _culprit(self, request: Request, error: ProviderError) -> str | None:
        # The schema first, since its refusal may quote a field that is called "container".
        culprit = super()._culprit(request, error)
        if culprit is None and failures.turns_down(error, "container"):
            return _newest_container(request.continuation.messages)
        return culprit

    def _without_dead_containers(self, messages: list[Message]) -> Iterator[Message]:
        """Code that ran is refused once its container has expired, so only its words go back.

        A container is made only when there is none, so all but the newest have expired.
        """
        alive = {_newest_container(messages)} - self._refused
        for message in messages:
            if isinstance(message, AssistantMessage) and not alive.issuperset(_containers(message)):
                message = AssistantMessage(encoding.portable(message.parts))
            yield message

    def _encode(self, request: Request, way: schemas.Way) -> JSON:
        settings = request.settings
        self._check(request, effort_in_tokens=False)
        schema = request.output if way == "json_schema" else None
        messages = list(self._without_dead_containers(encoding.conversation(request, origin(self))))
        items = [item for message in messages for item in _items(message)]
        if settings.cache and self._family.breakpoints:
            _mark_opening_files(messages, items)
        mode, forced = encoding.tool_choice(request)
        # A search of the protocol's own kind cannot be forced.
        can_defer = defers_tools(self.name) and self._endpoint.vendor == "openai" and not forced
        deferral = encoding.deferral(request, messages, can_defer)
        items = list(_with_searches(items, deferral))
        tools = [_search(t) if t is deferral.search else _tool(t) for t in deferral.listed]
        # One that cannot reason refuses to be asked for its reasoning.
        reasons = family_of(self.name).thinks != "never"
        summary = {} if settings.effort == "none" else {"summary": "auto"}
        body = present(
            model=self.name,
            instructions=request.instructions or None,
            input=items or [{"role": "user", "content": encoding.CONTINUE}],
            stream=True,
            store=False,
            include=["reasoning.encrypted_content"] if reasons else None,
            tools=[*tools, *self._hosted(settings)] or None,
            tool_choice={"type": "function", "name": forced} if forced else mode,
            text=schema and {"format": {"type": way, **schemas.openai_output(schema)}},
            max_output_tokens=settings.max_tokens,
            temperature=settings.temperature,
            reasoning=settings.effort and {"effort": settings.effort} | summary,
        )
        return encoding.with_extra(body, settings.extra)

    def _hosted(self, settings: Settings) -> list[JSON]:
        if "web_fetch" in settings.hosted and "web_search" not in settings.hosted:
            advice = 'Its search can open pages, so add "web_search" to'
            raise encoding.not_hosted(self.name, "web_fetch", advice)
        return [_HOSTED[name] for name in settings.hosted if name in _HOSTED]


def _mark_opening_files(messages: list[Message], items: list[JSON]) -> None:
    if found := encoding.last_opening_file(messages):
        at, place = found  # each message before the first reply is one item
        if isinstance(items[at]["content"], str):
            items[at]["content"] = [_part(items[at]["content"])]
        items[at]["content"][place] |= BREAKPOINT


def _containers(message: AssistantMessage) -> list[str]:
    natives = (part.native for part in message.parts if isinstance(part, Opaque))
    return [id for native in natives if isinstance(id := native.get("container_id"), str)]


def _newest_container(messages: Sequence[Message]) -> str | None:
    replies = (message for message in reversed(messages) if isinstance(message, AssistantMessage))
    return next((id for reply in replies for id in reversed(_containers(reply))), None)


def _tool(tool: ToolSpec) -> JSON:
    return {"type": "function", "strict": False} | function_of(tool, may_be_strict=True)


def _search(tool: ToolSpec) -> JSON:
    """The tools behind it are not declared, or the model would be shown each one's description."""
    fields = without(_tool(tool), "name", "strict")
    return fields | {"type": "tool_search", "execution": "client"}


def _with_searches(items: list[JSON], deferral: encoding.Deferral) -> Iterator[JSON]:
    """The items, with each search in the form that this request has it, whoever made the call."""
    listed = {wire_name(tool.name) for tool in deferral.listed}
    searches: set[str] = set()
    loaded: set[str] = set()
    for item in items:
        if item.get("type") == "function_call":
            was_search = "execution" in item
            if deferral.search and item["name"] == deferral.search.name:
                searches.add(item["call_id"])
                arguments = json.loads(item["arguments"])
                id = present(id=item.get("id") if was_search else None)
                item = _searching("call", item["call_id"], arguments=arguments, **id)
            elif was_search:  # an id tells the kind of its item
                item = without(item, "id", "execution")
            elif item["name"] in loaded:  # each found tool is in a namespace of its own
                item = {"namespace": item["name"]} | item
            elif item["name"] in listed and item.get("namespace") == item["name"]:
                item = without(item, "namespace")
        elif item.get("type") == "function_call_output" and item["call_id"] in searches:
            found = deferral.found.get(item["call_id"], ())
            tools = [_tool(tool) | {"defer_loading": True} for tool in found]
            loaded.update(wire_name(tool.name) for tool in found)
            item = _searching("output", item["call_id"], tools=tools)
        yield item


def _searching(kind: str, call_id: str, **fields: object) -> JSON:
    fields |= {"execution": "client", "status": "completed"}
    return {"type": f"tool_search_{kind}", "call_id": call_id, **fields}


def _items(message: Message) -> list[JSON]:
    match message:
        case SystemMessage():
            return [{"role": "system", "content": message.text}]
        case UserMessage():
            return [{"role": "user", "content": _content(encoding.content(message.parts))}]
        case ToolMessage():
            return [_result(result) for result in message.results]
        case AssistantMessage():
            return _standing_alone(list(_rebuilt(message)))


def _rebuilt(message: AssistantMessage) -> Iterator[JSON]:
    """The items that a reply was. The first part of each holds the item's own fields."""
    item: JSON = {}
    for part in message.parts:
        native = part.native or {}
        match part:
            case ToolCall():
                arguments = encoding.dumps(part.arguments).decode()
                call = {"call_id": part.id, "name": part.name, "arguments": arguments}
                yield (item := native | {"type": "function_call"} | call)
            case Opaque() if "part" not in native:
                yield (item := native)
            case _:
                if "item" in native:
                    lists: JSON = {k: [] for k in ("summary", "content") if k in native["item"]}
                    yield (item := native["item"] | lists)
                is_in_item = item.get("type") == "message" or (
                    item.get("type") == "reasoning" and isinstance(part, Thinking)
                )
                if "part" in native and is_in_item:
                    entry = native["part"]
                    text = {} if isinstance(part, Opaque) else {text_key(entry): part.text}
                    item.setdefault(native.get("in", "content"), []).append(entry | text)
                elif isinstance(part, Text) and part.text:
                    yield (item := {"role": "assistant", "content": part.text})


def _standing_alone(items: list[JSON]) -> list[JSON]:
    """Leave out what would send the server to look for things that it has not stored."""
    kept = [item for item in items if _is_whole(item)]
    while kept and kept[-1].get("type") == "reasoning":
        kept.pop()  # it is refused without the item that it led to
    lost = any(item.get("type") == "reasoning" and not _is_whole(item) for item in items)
    return [_anonymous(item) for item in kept] if lost else kept


def _is_whole(item: JSON) -> bool:
    if item.get("type") in ("reasoning", "message"):
        return bool(item.get("encrypted_content") or item.get("content"))
    return item.get("type") != "item_reference"


def _anonymous(item: JSON) -> JSON:
    """An item with an id is refused unless its reasoning comes with it."""
    if item.get("type") == "message":
        text = "".join(entry.get(text_key(entry), "") for entry in item["content"])
        return present(role="assistant", content=text, phase=item.get("phase"))
    return without(item, "id") if item.get("type") == "function_call" else item


def _result(result: ToolResult) -> JSON:
    text, files = encoding.result_content(result)
    text = encoding.flagged(result, text)
    output = _content([text, *files] if text else [*files])
    return {"type": "function_call_output", "call_id": result.call_id, "output": output}


def _content(items: list[str | File]) -> str | list[JSON]:
    match items or [encoding.NOTHING]:
        case [str(text)]:
            return text
    return [_part(item) for item in items]


def _part(item: str | File) -> JSON:
    if isinstance(item, str):
        return {"type": "input_text", "text": item}
    kind = attachments.checked_kind(item, "The Responses API", ("image", "pdf", "office", "other"))
    if isinstance(item, attachments.Upload):
        source = {"file_id": item.url}
    elif kind == "image":
        source = {"image_url": attachments.url_of(item)}
    elif item.url is not None:
        source = {"file_url": item.url}
    else:
        source = {"filename": attachments.filename(item), "file_data": attachments.url_of(item)}
    if kind == "image":
        return {"type": "input_image", **source, "detail": "auto"}
    return {"type": "input_file", **source}
