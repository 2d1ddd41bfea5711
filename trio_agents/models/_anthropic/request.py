"""Anthropic's Messages API: the model, and its requests."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn
from urllib.parse import quote

import attrs

from trio_agents._values.errors import CompositionError, ProviderError
from trio_agents._values.files import READ_BY_ALL, File, Kind
from trio_agents._values.messages import (
    AssistantMessage,
    Message,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
)
from trio_agents._values.requests import Request, Settings, ToolSpec, origin
from trio_agents.models._anthropic.stream import AnthropicDecoder
from trio_agents.models._shared import attachments, encoding, failures, schemas
from trio_agents.models._shared.base import HTTPModel
from trio_agents.models._shared.families import Efforts, defers_tools, dialect_of, family_of
from trio_agents.models._shared.names import wire_name
from trio_agents.models._shared.shapes import JSON, present, without
from trio_agents.models._shared.vendors import CLOUDS, Key

# The later version, 2026-10-21, removes `temperature` for every model, and Bedrock lacks it for
# older ones. Anthropic keeps each version's fields working.
_VERSION = "2023-06-01"
_VERTEX_VERSION = "vertex-2023-10-16"
_FILES_BETA = "files-api-2025-04-14"
_MAX_TOKENS = 32000  # the API has no default, and every model since 3.7 allows this many
_ROOM_TO_ANSWER = 3000  # beyond a budget for thinking
# The oldest version of each, which every model takes.
_HOSTED = {
    "web_search": "web_search_20250305",
    "web_fetch": "web_fetch_20250910",
    "code_execution": "code_execution_20250825",
}
_SERVER_TOOL = re.compile("web_|code_execution|tool_search|advisor|mcp_")
_CITED = {"citations": {"enabled": True}}
_COUNTED = {"messages", "system", "tools", "tool_choice", "thinking", "output_config"}
_COUNTED |= {"anthropic_version"}


@attrs.frozen(repr=False)
class Anthropic(HTTPModel):
    """A model behind Anthropic's Messages API. The options are those of `OpenAIChat`.

    Requests to Anthropic use its API version ``2023-06-01``, because the later one takes no
    temperature for any model. To use another, set ``anthropic-version`` in ``headers``.
    """

    cite_files: bool = attrs.field(default=False, kw_only=True)
    """Have it cite the PDFs and text files that it is sent, unless the output is typed."""

    _VENDOR = "anthropic"
    _DECODER = AnthropicDecoder

    def _path(self) -> str:
        if self._endpoint.is_vertex:
            name = quote(self.name.rpartition("/")[2], safe="@")
            return f"/publishers/anthropic/models/{name}:streamRawPredict"
        return "/v1/messages"

    def _lookup_path(self) -> str:
        return f"/v1/models/{quote(self.name, safe='')}"

    def _protocol_headers(self, key: Key, request: Request | None) -> dict[str, str]:
        betas = [_BINDING_BETA] if self._family.binds_thinking else []
        if request is None:  # it may be a batch, or a call about a file
            has_uploads = self._endpoint.vendor not in CLOUDS
        else:
            has_uploads = any(attachments.uploads_in(request.continuation.messages))
        if has_uploads:
            betas.append(_FILES_BETA)
        headers = {"anthropic-version": _VERSION} | key.headers("x-api-key")
        if betas:
            headers["anthropic-beta"] = ",".join(betas)
        return headers

    async def _count(self, request: Request) -> Any:
        body = {key: value for key, value in self._whole_body(request).items() if key in _COUNTED}
        # It refuses the tools that the server runs, so the count is without them.
        if tools := [t for t in body.pop("tools", ()) if not _SERVER_TOOL.match(t.get("type", ""))]:
            body["tools"] = tools
        else:
            body.pop("tool_choice", None)
        path = "/v1/messages/count_tokens"
        if self._endpoint.is_vertex:
            path = "/publishers/anthropic/models/count-tokens:rawPredict"
        return (await self._call("POST", path, {"model": self.name} | body))["input_tokens"]

    def _embed_limits(self) -> NoReturn:
        raise CompositionError(
            "Anthropic has no embeddings. Use another provider's model for them, such as "
            'OpenAI("text-embedding-3-small").'
        )

    async def _embed(self, texts: list[str], dimensions: int | None) -> NoReturn:
        self._embed_limits()

    def _best_way(self, request: Request, schema: schemas.Schema) -> schemas.Way:
        vendor = self._endpoint.vendor
        # Other servers that speak this protocol bind every token, so that no tool can be called.
        if encoding.may_call(request) and vendor != "anthropic" and self._family.is_open:
            return "words"
        if not dialect_of(vendor).claude_schema or schemas.anthropic_strict(schema) is None:
            return "words"
        return "json_schema"

    def _culprit(self, request: Request, error: ProviderError) -> str | None:
        container = _newest_container(request.continuation.messages)
        # Past its `expires_at` a container can often be restored, so only the server can tell.
        # For one that it has lost, it may give a bare 500.
        now = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())
        may_be_lost = error.status == 500 and str(container.get("expires_at")) < now
        is_lost = may_be_lost or failures.turns_down(error, "container")
        lost = container.get("id") if is_lost else None
        # The schema first, since its refusal may quote a field that is called "container".
        return super()._culprit(request, error) or lost

    def _encode(self, request: Request, way: schemas.Way) -> JSON:
        settings = request.settings
        messages = encoding.conversation(request, origin(self))
        system = encoding.system_text(request, messages)
        schema = None
        if request.output is not None and way == "json_schema":
            schema = schemas.anthropic_strict(request.output)
        runs_code = "code_execution" in f"{settings.hosted} {settings.extra.get('tools')}"
        container = _newest_container(messages).get("id")
        is_lost = container in self._refused
        if is_lost or not (runs_code or settings.extra.get("tools")):
            container = None
        elif container and isinstance(settings.extra.get("container"), Mapping):
            container = {"id": container}  # which merges with the skills that are named there
        how_to_think, effort = _ask_to_think(self.name, settings)
        budget = (how_to_think or {}).get("budget_tokens", 0)
        output_format = schema and {"type": "json_schema", "schema": schema}
        cites = self.cite_files and request.output is None  # a schema rules out citations
        turns = _turns(_contents(messages, cites, runs_code, is_lost))
        if runs_code:  # at the end, since cache marks find the files by their places
            uploads = attachments.uploads_in(messages)
            turns[0]["content"] += [_for_code(file) for file in uploads if _is_seen(file)]
        _fit_citations(turns, cites)
        can_defer = defers_tools(self.name) and self._endpoint.vendor == "anthropic"
        tools = _defer(encoding.deferral(request, messages, can_defer), turns)
        body = present(
            model=self.name,
            max_tokens=settings.max_tokens or max(_MAX_TOKENS, budget + _ROOM_TO_ANSWER),
            stream=True,
            system=system or None,
            messages=turns,
            container=container,
            tools=[*tools, *_hosted(request)] or None,
            tool_choice=_tool_choice(request),
            temperature=settings.temperature,
            thinking=how_to_think,
            output_config=present(effort=effort, format=output_format) or None,
            cache_control={"type": "ephemeral"} if settings.cache else None,
        )
        if self._endpoint.is_vertex:
            del body["model"]
            body["anthropic_version"] = _VERTEX_VERSION
        body = encoding.with_extra(body, settings.extra)
        if settings.cache and "messages" not in settings.extra:
            _mark_shared_prefix(body, messages)
        _fit_thinking(self.name, body)
        return body


def _newest_container(messages: Sequence[Message]) -> JSON:
    """Where the conversation's code last ran, with its files and its variables."""
    for message in reversed(messages):
        match message:
            case AssistantMessage(parts=[*_, Opaque(native={"container": {"id": str()} as found})]):
                return dict(found)
    return {}


def _mark_shared_prefix(body: JSON, messages: list[Message]) -> None:
    """Add breakpoints where other conversations part from this one.

    The request's own breakpoint is at its end, where only this conversation can read it again.
    """
    mark = {"cache_control": body["cache_control"]}  # all with one lifetime, which `extra` may set
    if isinstance(body.get("system"), str):
        body["system"] = [_block(body["system"]) | mark]
    elif body.get("tools") and "system" not in body:
        body["tools"] = [*body["tools"][:-1], mark | body["tools"][-1]]
    if found := encoding.last_opening_file(messages):
        at, place = found
        earlier = sum(len(blocks) for _, blocks in _contents(messages[:at], runs_code=True))
        body["messages"][0]["content"][earlier + place] |= mark


def _hosted(request: Request) -> Iterator[JSON]:
    for name in request.settings.hosted:
        tool: JSON = {"type": _HOSTED[name], "name": name}
        if name == "web_fetch" and request.output is None:  # a schema rules out citations
            tool |= _CITED
        yield tool


def _tool(tool: ToolSpec) -> JSON:
    return present(
        name=wire_name(tool.name),
        description=tool.description or None,
        input_schema=schemas.anthropic_tool(tool.parameters),
    )


def _defer(deferral: encoding.Deferral, turns: list[JSON]) -> list[JSON]:
    """Make each search's result refer to what it found, and give the list of tools."""
    listed = [_tool(tool) for tool in deferral.listed]
    if deferral.search is None:
        return listed
    for block in (block for turn in turns for block in turn["content"]):
        if block["type"] == "tool_result" and (found := deferral.found.get(block["tool_use_id"])):
            names = [wire_name(tool.name) for tool in found]
            block["content"] = [{"type": "tool_reference", "tool_name": name} for name in names]
    shown = {tool.name for tool in deferral.listed}
    hidden = [_tool(tool) for tool in deferral.search.deferred if tool.name not in shown]
    # These go first, since the last tool may get a cache mark, which a deferred one cannot bear.
    return [*(tool | {"defer_loading": True} for tool in hidden), *listed]


def _tool_choice(request: Request) -> JSON | None:
    mode, forced = encoding.tool_choice(request)
    if forced:
        return {"type": "tool", "name": forced}
    return None if mode is None else {"type": "any" if mode == "required" else mode}


def _turns(contents: Iterable[tuple[str, list[JSON]]]) -> list[JSON]:
    """Alternating turns, none empty, with the user's first."""
    turns: list[JSON] = []
    for role, blocks in contents:
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": [_block(encoding.CONTINUE)]})
    last = turns[-1]
    if last["role"] == "assistant" and not any(_is_server_call(b) for b in last["content"]):
        # Unless it is a paused turn, this would be a prefill, which recent models refuse.
        turns.append({"role": "user", "content": [_block(encoding.CONTINUE)]})
    return turns


def _contents(
    messages: list[Message], cites: bool = False, runs_code: bool = False, is_lost: bool = False
) -> Iterator[tuple[str, list[JSON]]]:
    replies = [message for message in messages if isinstance(message, AssistantMessage)]
    natives = [part.native for m in replies for part in m.parts if isinstance(part, Opaque)]
    answered = {str(native.get("tool_use_id")) for native in natives}
    last_said = max((at for at, m in enumerate(messages) if isinstance(m, UserMessage)), default=0)
    for at, message in enumerate(messages):
        match message:
            case UserMessage():
                yield "user", _blocks(message.parts, cites, runs_code)
            case ToolMessage():
                yield "user", [_result(result, cites) for result in message.results]
            case AssistantMessage():
                blocks = _assistant(message)
                # A server's call that was interrupted, or lost its container, is never answered.
                if at < last_said or is_lost:
                    blocks = [block for block in blocks if not _is_unanswered(block, answered)]
                while blocks and blocks[-1]["type"] in _THOUGHTS:
                    blocks.pop()  # cut off before it led to anything, and refused in last place
                yield "assistant", blocks


def _is_server_call(block: JSON) -> bool:
    return block["type"] in ("server_tool_use", "mcp_tool_use")


def _is_unanswered(block: JSON, answered: set[str]) -> bool:
    id = block.get("id")
    return _is_server_call(block) and not (isinstance(id, str) and id in answered)


def _assistant(message: AssistantMessage) -> list[JSON]:
    blocks: list[JSON] = []
    for part in message.parts:
        native = part.native or {}
        match part:
            case Text() if part.text.strip():
                blocks.append(native | {"type": "text", "text": part.text})
            case Text() if blocks and blocks[-1]["type"] == "text":  # a blank block is refused
                blocks[-1] = blocks[-1] | {"text": blocks[-1]["text"] + part.text}
            case Thinking() if "signature" in native:
                blocks.append(native | {"type": "thinking", "thinking": part.text})
            case ToolCall():
                call = {"id": part.id, "name": part.name, "input": part.arguments}
                blocks.append(native | {"type": "tool_use"} | call)
            case Opaque() if native.keys() != {"container"}:
                blocks.append(native)
    return blocks


def _result(result: ToolResult, cites: bool) -> JSON:
    return present(
        type="tool_result",
        tool_use_id=result.call_id,
        content=_blocks(result.parts, cites),
        is_error=result.is_error or None,
    )


def _blocks(parts: Iterable[Text | File], cites: bool, runs_code: bool = False) -> list[JSON]:
    blocks = []
    for part in parts:
        if runs_code and isinstance(part, attachments.Upload) and not _is_seen(part):
            blocks.append(_for_code(part))
        elif runs_code and isinstance(part, File) and _is_only_for_code(part):
            raise CompositionError(
                f"Claude's code can open {part.name or 'a file'} only once it is uploaded. "
                "Give it to open_sources(), and not in the input."
            )
        # Only a document can be cited, and an empty one is refused.
        elif cites and isinstance(part, File) and (part.text or "").strip():
            source = {"type": "text", "media_type": "text/plain", "data": part.text}
            blocks.append(present(type="document", source=source, title=part.name))
        else:
            blocks += map(_block, encoding.content([part]))
    return blocks or [_block(encoding.NOTHING)]


def _is_seen(file: File) -> bool:
    """Whether the model looks at it itself, even when it has code to open it with."""
    return file.media_type in READ_BY_ALL


def _is_only_for_code(file: File) -> bool:
    return file.data is not None and file.text is None and not _is_seen(file)


def _for_code(file: File) -> JSON:
    return {"type": "container_upload", "file_id": file.url}


def _block(item: str | File) -> JSON:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    kinds: list[Kind] = ["image", "pdf"]
    if isinstance(item, attachments.Upload) and item.media_type == "text/plain":
        kinds.append("other")
    kind = attachments.checked_kind(item, "Anthropic", kinds)
    if kind == "image" and not _is_seen(item):
        raise attachments.cannot_send(item, "Anthropic")
    if isinstance(item, attachments.Upload):
        source = {"type": "file", "file_id": item.url}
    elif item.url is not None:
        source = {"type": "url", "url": item.url}
    else:
        data = attachments.encoded(item)
        source = {"type": "base64", "media_type": item.media_type, "data": data}
    if kind == "image":
        return {"type": "image", "source": source}
    return present(type="document", source=source, title=item.name)


def _fit_citations(turns: list[JSON], enabled: bool) -> None:
    """Have the documents cited if ``enabled``, and drop the citations that point at none.

    A request is refused unless all of its documents, or none, ask for citations. A citation names
    its document by a number, which is wrong once a history is compacted or sources have changed.
    """
    titles: list[object] = []  # of the documents so far that can be cited
    has_fetched = False  # a fetched page is a document too, and only the server numbers those
    for turn in turns:
        for at, block in enumerate(turn["content"]):
            if block["type"] == "web_fetch_tool_result":
                has_fetched = True
            elif block["type"] == "text":
                if block.get("citations") and not has_fetched:
                    turn["content"][at] = _without_stale(block, titles)
            elif enabled and turn["role"] == "user":
                for document in _documents(block):
                    document.update(_CITED)
                    titles.append(document.get("title"))


def _documents(block: JSON) -> list[JSON]:
    blocks = block["content"] if block["type"] == "tool_result" else [block]
    return [each for each in blocks if each["type"] == "document"]


def _without_stale(block: JSON, titles: list[object]) -> JSON:
    def stands(citation: JSON) -> bool:
        index = citation.get("document_index")
        if not isinstance(index, int):
            return index is None
        return titles[index : index + 1] == [citation.get("document_title")]

    if kept := [citation for citation in block["citations"] if stands(citation)]:
        return block | {"citations": kept}
    return without(block, "citations")


# Thinking: how to ask for it, and when it may be sent back.
#
# Current models sign each block of thinking together with all that came before it: the
# instructions, the tools and the earlier messages. If any of those has changed, the request is
# refused. They change in ordinary use, when a skill loads, a history is compacted, or instructions
# come from a function. Only the server can tell whether a block still fits, so we ask it to drop
# those that do not.

_THOUGHTS = ("thinking", "redacted_thinking")
_BINDING_BETA = "thinking-binding-controls-2026-08-01"

_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_BUDGETS |= {"xhigh": 24576, "max": 28672}
_EFFORTS: Efforts = ("none", "low", "medium", "high", "xhigh", "max")  # all that the protocol has


def _ask_to_think(name: str, settings: Settings) -> tuple[JSON | None, str | None]:
    """The ``thinking`` field, and the ``effort``."""
    family = family_of(name)
    effort = settings.effort
    if effort is None:
        return None, None
    if effort == "none":
        return {"type": family.thinking_off}, None
    if settings.temperature not in (None, 1):
        raise CompositionError(
            "Anthropic takes no temperature while the model thinks. "
            "Leave out Settings(temperature=) or Settings(effort=)."
        )
    if isinstance(effort, int):
        return _on_a_budget(name, settings, effort), None
    if family.thinks == "by budget":
        return _on_a_budget(name, settings, _BUDGETS[effort]), None
    encoding.check_effort(name, settings, _EFFORTS, in_tokens=True)
    return {"type": "adaptive", "display": "summarized"}, effort


def _on_a_budget(name: str, settings: Settings, budget: int) -> JSON:
    if budget < _BUDGETS["minimal"]:
        raise CompositionError(
            f"{name} thinks for {_BUDGETS['minimal']} tokens or more. Raise Settings(effort=)."
        )
    if settings.max_tokens is not None and settings.max_tokens <= budget:
        raise CompositionError(
            f"Settings(effort={settings.effort!r}) lets {name} think for {budget} tokens, "
            f"which count against max_tokens={settings.max_tokens}. Raise that, or lower this."
        )
    return {"type": "enabled", "budget_tokens": budget}


def _fit_thinking(name: str, body: JSON) -> None:
    """Make a finished body keep the rules. Its ``thinking`` may have come from ``extra``."""
    thinking = body.get("thinking") or {"type": "adaptive"}
    if thinking.get("type") == "enabled":
        _fit_budget(name, body)
    elif family_of(name).binds_thinking and _has_thinking(body):
        if thinking.get("type") == "adaptive":
            binding = {"prefix_mismatch_behavior": "drop_block"}
            body["thinking"] = {"block_binding": binding} | thinking
        else:  # with thinking off, the server cannot be asked
            body["messages"] = [_without_thinking(message) for message in body["messages"]]


def _has_thinking(body: JSON) -> bool:
    replies = (message for message in body["messages"] if message["role"] == "assistant")
    return any(block["type"] in _THOUGHTS for reply in replies for block in reply["content"])


def _without_thinking(message: JSON) -> JSON:
    blocks = [block for block in message["content"] if block["type"] not in _THOUGHTS]
    return message | {"content": blocks}


def _fit_budget(name: str, body: JSON) -> None:
    if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
        raise CompositionError(
            f"{name} cannot be forced to call a tool while it thinks. "
            "Leave out Settings(tool_choice=) or Settings(effort=)."
        )
    opening = None  # the first block of the model's turn, if tool results carry that turn on
    for message in body["messages"]:
        first = message["content"][0]["type"]
        if message["role"] == "assistant":
            opening = opening or first
        elif first != "tool_result":
            opening = None
    if opening not in (None, *_THOUGHTS):
        # Another model began this turn. Thinking is refused until the next one.
        del body["thinking"]
