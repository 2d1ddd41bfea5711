"""The Gemini API: the model, and its requests."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import attrs

from trio_agents._values.errors import CompositionError, ContextOverflow
from trio_agents._values.files import File
from trio_agents._values.messages import (
    AssistantMessage,
    Message,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from trio_agents._values.requests import Effort, Request, Settings, ToolSpec, origin
from trio_agents.models._gemini.stream import GeminiDecoder
from trio_agents.models._shared import attachments, encoding, schemas
from trio_agents.models._shared.base import HTTPModel
from trio_agents.models._shared.names import wire_name
from trio_agents.models._shared.shapes import JSON, present, without
from trio_agents.models._shared.vendors import FULL_NAME, Key

_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24576}
_LEVELS: tuple[Effort, ...] = ("minimal", "low", "medium", "high", "xhigh")
_HOSTED = {
    "web_search": "googleSearch",
    "web_fetch": "urlContext",
    "code_execution": "codeExecution",
}
CACHED = ("systemInstruction", "tools", "toolConfig")  # a cache holds these, in a request's place
_REQUEST_BYTES = 10_000_000  # of texts to embed: well within the 20 MB of any request
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_UNSIGNED = "skip_thought_signature_validator"  # Google's word for another model's call


@attrs.frozen(repr=False)
class Gemini(HTTPModel):
    """A model behind Google's Gemini API. The options are those of `OpenAIChat`."""

    _VENDOR = "gemini"
    _DECODER = GeminiDecoder

    @property
    def _resource(self) -> str:
        """The model's full name, such as ``models/gemini-4-hydrogen``."""
        if "/" in self.name:
            return self.name
        return f"models/{self.name}"

    def _lookup_path(self) -> str:
        if not self._endpoint.is_vertex:
            return f"/v1beta/{quote(self._resource)}"
        resource = FULL_NAME.sub("", self._resource)  # the address has that part
        if resource.startswith("models/") and not FULL_NAME.match(self.name):
            resource = f"publishers/google/{resource}"
        return f"/{quote(resource)}"  # such as "endpoints/123", for a tuned model

    def _path(self) -> str:
        return f"{self._lookup_path()}:streamGenerateContent?alt=sse"

    def _protocol_headers(self, key: Key, request: Request | None) -> dict[str, str]:
        return key.headers("x-goog-api-key")

    async def _count(self, request: Request) -> Any:
        body = self._whole_body(request)
        if self._endpoint.is_vertex:
            body = without(body, "toolConfig")
        else:
            body = {"generateContentRequest": {"model": self._resource} | body}
        return (await self._call("POST", f"{self._lookup_path()}:countTokens", body))["totalTokens"]

    def _embed_limits(self) -> tuple[int, int]:
        if not self._endpoint.is_vertex:
            return 100, _REQUEST_BYTES
        return (1, _REQUEST_BYTES) if "gemini" in self._lookup_path() else (250, 20_000)

    async def _embed(self, texts: list[str], dimensions: int | None) -> list[Any]:
        path = self._lookup_path()
        options = present(outputDimensionality=dimensions)
        if not self._endpoint.is_vertex:
            requests = [{"model": self._resource} | _content(text) | options for text in texts]
            answer = await self._call("POST", f"{path}:batchEmbedContents", {"requests": requests})
            return [each["values"] for each in answer["embeddings"]]
        if "gemini" in path:
            body = _content(texts[0]) | {"embedContentConfig": options}
            answer = await self._call("POST", f"{path}:embedContent", body)
            return [_uncut(answer["embedding"], answer)]
        body = {"instances": [{"content": text} for text in texts], "parameters": options}
        answer = await self._call("POST", f"{path}:predict", body)
        return [_uncut(each["embeddings"]) for each in answer["predictions"]]

    def _best_way(self, request: Request, schema: schemas.Schema) -> schemas.Way:
        settings = request.settings
        has_tools = request.tools or settings.hosted or "tools" in settings.extra
        return "words" if has_tools and not self._family.mixes_tools else "json_schema"

    def _encode(self, request: Request, way: schemas.Way) -> JSON:
        settings = request.settings
        family = self._family
        if settings.hosted and request.tools and not family.mixes_tools:
            raise CompositionError(
                f"{self.name} cannot have hosted tools beside the agent's own. "
                "Use Gemini 3 or later, or give the hosted tools to an agent of their own."
            )
        messages = encoding.conversation(request, origin(self))
        system = encoding.system_text(request, messages)
        schema = request.output if way == "json_schema" else None
        attachments.check_size(
            max(attachments.document_sizes(messages), default=0), family.pdf_bytes, self.name
        )
        config = present(
            maxOutputTokens=settings.max_tokens,
            temperature=settings.temperature,
            thinkingConfig=self._thinking(settings),
            responseMimeType=None if schema is None else "application/json",
            responseJsonSchema=None if schema is None else schemas.gemini(schema),
        )
        body = present(
            systemInstruction={"parts": [{"text": system}]} if system else None,
            contents=_turns(messages, sign=family.thinks != "by budget"),
            tools=_tools(request) or None,
            toolConfig=self._tool_config(request) or None,
            generationConfig=config or None,
        )
        body = encoding.with_extra(body, settings.extra)
        if body.get("cachedContent"):
            return without(body, *CACHED)
        return body

    def _thinking(self, settings: Settings) -> JSON | None:
        effort = settings.effort
        if effort is None:
            return None
        amount: JSON
        if isinstance(effort, int):
            amount = {"thinkingBudget": effort}
        elif self._family.thinks == "by budget":
            amount = {"thinkingBudget": _BUDGETS[effort]}
        else:
            encoding.check_effort(self.name, settings, _LEVELS, in_tokens=True)
            amount = {"thinkingLevel": effort.upper()}
        return amount | {"includeThoughts": effort != "none"}

    def _tool_config(self, request: Request) -> JSON:
        mode, forced = encoding.tool_choice(request)
        if not (request.tools or "tools" in request.settings.extra):
            return {}  # the mode bears only on functions
        config: JSON = {}
        if mode is not None:
            config["functionCallingConfig"] = present(
                mode=_MODES[mode], allowedFunctionNames=forced and [forced]
            )
        if request.settings.hosted and not self._endpoint.is_vertex:
            config["includeServerSideToolInvocations"] = True  # or it refuses to mix the two kinds
        return config


def _tools(request: Request) -> list[JSON]:
    tools: list[JSON] = []
    if request.tools:
        tools.append({"functionDeclarations": [_tool(tool) for tool in request.tools]})
    if request.settings.tool_choice != "none":
        tools += [{_HOSTED[name]: {}} for name in request.settings.hosted]
    return tools


def _tool(tool: ToolSpec) -> JSON:
    return {
        "name": wire_name(tool.name),
        "description": tool.description,
        "parametersJsonSchema": schemas.gemini(tool.parameters),
    }


def _turns(messages: list[Message], sign: bool) -> list[JSON]:
    """The contents: none empty, the user's first and last, and the model's never two in a row."""
    turns: list[JSON] = []
    calls: tuple[ToolCall, ...] = ()
    for message in messages:
        match message:
            case UserMessage():
                turns.append(_user(encoding.content(message.parts) or [encoding.NOTHING]))
            case ToolMessage():
                turns += _results(calls, message)
            case AssistantMessage() if message.text or message.tool_calls or _has_media(message):
                calls = message.tool_calls
                if not turns or turns[-1]["role"] != "model":
                    turns.append({"role": "model", "parts": []})
                turns[-1]["parts"] += _model_parts(message, sign)
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, _user([encoding.CONTINUE]))
    if turns[-1]["role"] != "user":
        turns.append(_user([encoding.CONTINUE]))
    return turns


def _has_media(message: AssistantMessage) -> bool:
    return any(isinstance(part, Opaque) and "part" in part.native for part in message.parts)


def _model_parts(message: AssistantMessage, sign: bool) -> Iterator[JSON]:
    unsigned = {"thoughtSignature": _UNSIGNED} if sign and message.origin is None else {}
    for part in message.parts:
        fields = (part.native or {}).get("part", {})
        match part:
            case Text() if part.text or fields:
                yield fields | {"text": part.text}
            case Thinking() if part.text or fields:
                yield fields | {"text": part.text, "thought": True}
            case ToolCall():
                call = _id(part) | {"name": part.name, "args": part.arguments}
                yield unsigned | fields | {"functionCall": call}
                unsigned = {}  # of several calls, only the first is signed
            case Opaque() if fields:
                yield fields


def _id(call: ToolCall) -> JSON:
    """An id goes back only if Gemini gave one. Without it, results pair with calls by order."""
    return {"id": call.id} if (call.native or {}).get("has_id") else {}


def _results(calls: tuple[ToolCall, ...], message: ToolMessage) -> Iterator[JSON]:
    parts: list[JSON] = []
    attached: list[str | File] = []
    for call, result in zip(calls, message.results, strict=True):
        text = encoding.result_text(result, attached)
        response = {"error" if result.is_error else "output": text}
        parts.append({"functionResponse": _id(call) | {"name": call.name, "response": response}})
    yield {"role": "user", "parts": parts}
    if attached:
        yield _user(attached)


def _user(items: list[str | File]) -> JSON:
    return {"role": "user", "parts": [_part(item) for item in items]}


def _part(item: str | File) -> JSON:
    if isinstance(item, str):
        return {"text": item}
    attachments.checked_kind(item, "Gemini", ("image", "pdf", "audio", "video", "other"))
    part: JSON
    if item.url is not None:
        part = {"fileData": {"mimeType": item.media_type, "fileUri": item.url}}
    else:
        part = {"inlineData": {"mimeType": item.media_type, "data": attachments.encoded(item)}}
    clip = present(startOffset=_duration(item.start), endOffset=_duration(item.end), fps=item.fps)
    if clip:
        part["videoMetadata"] = clip
    return part


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"


def _uncut(embedding: JSON, statistics: JSON | None = None) -> Any:
    """Vertex AI drops the end of a long text, and says so only here."""
    if (statistics or embedding.get("statistics") or {}).get("truncated"):
        raise ContextOverflow("A text is longer than the model can embed. Split it.")
    return embedding["values"]


def _content(text: str) -> JSON:
    return {"content": {"parts": [{"text": text}]}}
