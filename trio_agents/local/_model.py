"""Chat Completions, with what llama.cpp's server would quietly get wrong put right.

It ignores a ``tool_choice`` that names a tool, and lets a model ramble where a call is required.
Given an output schema it makes calls impossible, and never shows the model that schema. It does
hold a reply to any one schema, so in these cases we ask for a call, or the answer, as JSON.
"""

import json
from collections.abc import Mapping
from typing import Any

import attrs

from trio_agents._convert.schema import moved_to
from trio_agents._values.errors import CompositionError, ProviderError
from trio_agents._values.messages import Text, Thinking, ToolCall, new_call_id
from trio_agents._values.requests import CallDelta, Delta, Emit, Reply, Request, TextDelta
from trio_agents.models import OpenAIChat

MAX_TOKENS = 1024  # a weak model can go round in circles until its context is full


class LocalModel(OpenAIChat):
    async def respond(self, request: Request, emit: Emit) -> Reply:
        if request.settings.max_tokens is None:
            request = _with_settings(request, max_tokens=MAX_TOKENS)
        choice = request.settings.tool_choice or "auto"
        if choice == "none" or not request.tools or (choice == "auto" and request.output is None):
            if (schema := request.output) is not None:
                request = _told(request, f"Answer in JSON with this schema: {_json(schema)}")
            return await super().respond(request, emit)

        async def emit_but_text(delta: Delta) -> None:
            if not isinstance(delta, TextDelta):
                await emit(delta)

        reply = await super().respond(_ask_for_json(request, choice), emit_but_text)
        parts: list[Any] = [part for part in reply.message.parts if isinstance(part, Thinking)]
        if reply.stop == "end":
            parts.append(part := _read(reply.message.text))
            if isinstance(part, ToolCall):
                await emit(CallDelta(part.id, part.name, _json(part.arguments)))
                reply = attrs.evolve(reply, stop="tool_calls")
            else:
                await emit(TextDelta(part.text))
        return attrs.evolve(reply, message=attrs.evolve(reply.message, parts=parts))


class ToollessModel(LocalModel):
    """One whose chat template would leave tools out of the prompt."""

    async def respond(self, request: Request, emit: Emit) -> Reply:
        messages = request.continuation.messages
        if request.tools or any(getattr(message, "tool_calls", ()) for message in messages):
            raise CompositionError(
                f"The chat template of {self.name} has no place for tools, so the model would "
                "never see them. Serve a model that was trained to call tools, or give it none."
            )
        return await super().respond(request, emit)


def _ask_for_json(request: Request, choice: str) -> Request:
    tools = [tool for tool in request.tools if choice in ("auto", "required", tool.name)]
    if not tools:
        raise CompositionError(f"Settings(tool_choice={choice!r}) names none of the agent's tools.")
    definitions: dict[str, Any] = {}
    options = [
        _object(name={"const": tool.name}, arguments=_embed(tool.parameters, definitions))
        for tool in tools
    ]
    text = 'To call a tool now, write {"name": its name, "arguments": its arguments}.'
    if choice == "auto" and request.output is not None:
        options.append(_object(answer=_embed(request.output, definitions)))
        text += f' To answer, write {{"answer": JSON with this schema: {_json(request.output)}}}.'
    schema = {"name": "reply", "schema": {"anyOf": options, "$defs": definitions}}
    extra = {"response_format": {"type": "json_schema", "json_schema": schema}}
    request = attrs.evolve(_told(request, text), output=None)
    return _with_settings(request, tool_choice=None, extra=extra | dict(request.settings.extra))


def _read(text: str) -> Text | ToolCall:
    try:
        match json.loads(text):
            case {"answer": answer}:
                return Text(_json(answer))
            case {"name": str(name), "arguments": dict(arguments)}:
                return ToolCall(name, arguments, new_call_id())
    except (ValueError, RecursionError):
        pass
    raise ProviderError(f"The local model gave neither a call nor an answer: {text[:200]!r}")


def _object(**properties: object) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _embed(schema: Mapping[str, Any], definitions: dict[str, Any]) -> dict[str, str]:
    """Add ``schema`` to ``definitions``, with its own references intact, and refer to it."""
    name = f"schema{len(definitions)}"
    definitions[name] = moved_to(f"#/$defs/{name}", schema)
    return {"$ref": f"#/$defs/{name}"}


def _told(request: Request, text: str) -> Request:
    return attrs.evolve(request, instructions=f"{request.instructions}\n\n{text}".lstrip())


def _with_settings(request: Request, **changes: Any) -> Request:
    return attrs.evolve(request, settings=attrs.evolve(request.settings, **changes))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)
