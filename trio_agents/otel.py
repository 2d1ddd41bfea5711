"""Trace runs with OpenTelemetry, by its GenAI conventions. Needs the ``otel`` extra."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from trio_agents import Context, File, Middleware, RequestStarted, ToolCall, ToolStarted
from trio_agents._convert.jsonable import jsonable
from trio_agents._convert.shown import shown
from trio_agents._extras import needs_extra
from trio_agents._stages.stage import node_of
from trio_agents._values import messages
from trio_agents._values.requests import Reply, Request, ToolSpec
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents.models._shared.base import HTTPModel, Innards

with needs_extra("otel"):
    from opentelemetry import trace

__all__ = ["Tracing"]

# Our words, where the conventions have others.
_PROVIDERS = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "openai-chat": "openai"}
_PROVIDERS |= {"azure": "azure.ai.openai", "vertex": "gcp.vertex_ai", "bedrock": "aws.bedrock"}
_STOPS = {"end": "stop", "tool_calls": "tool_call", "refusal": "content_filter"}
_TOKENS = {"input_tokens": "input_tokens", "output_tokens": "output_tokens"}
_DETAILS = {
    "cached_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_write.input_tokens",
    "reasoning_tokens": "reasoning.output_tokens",
}


class Tracing(Middleware):
    """Makes a span of each stage, request and tool call, under whichever span is current.

    Cancellation and pausing end a span without an error.

    In a team, each member has a span under the team's for each time that it holds the conversation.

    :param tracer_provider: By default, the global one.
    :param content: Also record instructions, messages, tools' arguments and results, and errors'
        messages and tracebacks, any of which may hold what users wrote.
    """

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, *, content: bool = False
    ) -> None:
        self._tracer = trace.get_tracer("trio_agents", tracer_provider=tracer_provider)
        self._content = content

    async def stage(
        self, ctx: Context, input: object, proceed: Callable[[object], Awaitable[object]]
    ) -> object:
        """``invoke_agent``, ``invoke_workflow`` or ``stage``."""
        stage = node_of(ctx.stage)
        before = ctx.usage  # a run that resumes has spent something already
        name = None if stage.is_unnamed else stage.name
        if stage.provider is not None:
            operation = "invoke_agent"
        elif len(ctx.path) == 1 or (stage.parts and name):
            operation = "invoke_workflow"
        else:
            with self._span(ctx, f"stage {stage.name}", {}):
                return await proceed(input)
        attributes = {"gen_ai.operation.name": operation, "gen_ai.agent.name": name}
        with self._span(ctx, f"{operation} {name}" if name else operation, attributes) as span:
            try:
                return await proceed(input)
            finally:
                span.set_attributes(_spent(_TOKENS, ctx.usage, before))
                span.set_attributes(_cost(ctx.usage, before))

    async def request(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        """``chat``, for each attempt."""
        attributes, before = _describe(request), ctx.usage
        name = f"{attributes['gen_ai.operation.name']} {request.model.name}"
        with self._span(ctx, name, attributes, trace.SpanKind.CLIENT) as span:
            if self._wants_content(span):
                span.set_attributes(_prompt(request))
            try:
                reply = await proceed(request)
            except BaseException:
                span.set_attributes(_spent(_TOKENS | _DETAILS, ctx.usage, before))
                raise
            finally:
                # Not the reply's own, which the run counts only under `Prices`.
                span.set_attributes(_cost(ctx.usage, before))
            span.set_attributes(_spent(_TOKENS | _DETAILS, reply.usage or NO_USAGE))
            reason = _STOPS.get(reply.stop, reply.stop)
            response = {"finish_reasons": [reason], "model": reply.model, "id": reply.id}
            span.set_attributes({f"gen_ai.response.{k}": v for k, v in response.items() if v})
            if self._wants_content(span):
                span.set_attribute("gen_ai.output.messages", [_message(reply.message)])
            return reply

    async def tool(
        self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[object]]
    ) -> object:
        """``execute_tool``."""
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.agent.name": ctx.stage.name,
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        with self._span(ctx, f"execute_tool {call.name}", attributes) as span:
            if self._wants_content(span):
                span.set_attribute("gen_ai.tool.call.arguments", call.arguments)
            result = await proceed(call)
            if self._wants_content(span):
                span.set_attribute("gen_ai.tool.call.result", _result(result))
            return result

    async def before_effect(self, ctx: Context, event: RequestStarted | ToolStarted) -> None:
        """An event for each decision: in the tool's span if that runs, or else in its caller's."""
        if not isinstance(event, ToolStarted) or event.decision is None:
            return
        span = trace.get_current_span()
        attributes: dict[str, Any] = {
            "gen_ai.tool.name": event.name,
            "gen_ai.tool.call.id": event.call_id,
            "trio_agents.approved": event.decision.approved,
        }
        if self._wants_content(span):
            attributes["gen_ai.tool.call.arguments"] = event.arguments
            attributes["trio_agents.reason"] = event.decision.reason
        span.add_event("trio_agents.decision", attributes)

    def _wants_content(self, span: trace.Span) -> bool:
        return self._content and span.is_recording()

    @contextlib.contextmanager
    def _span(
        self,
        ctx: Context,
        name: str,
        attributes: dict[str, Any],
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> Iterator[trace.Span]:
        known = {key: value for key, value in attributes.items() if value is not None}
        # Tasks inherit the current span through a context variable, so nurseries need no help.
        with self._tracer.start_as_current_span(
            name,
            kind=kind,
            attributes={**known, "trio_agents.path": ctx.path},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            outcome = "completed"
            try:
                yield span
            except BaseException as error:
                outcome = self._interrupted(ctx, span, error)
                raise
            finally:
                span.set_attribute("trio_agents.outcome", outcome)

    def _interrupted(self, ctx: Context, span: trace.Span, error: BaseException) -> str:
        """Record ``error`` if it is a failure, and name the outcome."""
        if not isinstance(error, Exception):
            # A run pauses, or fails beyond any `catch`, by cancelling itself.
            if ctx.is_pausing:
                return "paused"
            if ctx.ending is None or len(ctx.path) > 1:
                return "cancelled"
            error = ctx.ending
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(trace.StatusCode.ERROR, str(error) if self._content else None)
        if self._content:
            span.record_exception(error)
        return "failed"


def _describe(request: Request) -> dict[str, Any]:
    model, settings = request.model, request.settings
    provider = model.provider.partition("@")[0]
    protocol = provider
    server = {}
    if isinstance(model, HTTPModel):
        innards = Innards(model)
        provider, protocol, url = innards.endpoint.vendor or provider, innards.home, innards.url
        port = url.port or (443 if url.scheme == "https" else 80)
        server = {"server.address": url.host, "server.port": port}
    if (provider, protocol) == ("azure", "anthropic"):
        provider = "azure.ai.inference"
    return server | {
        "gen_ai.operation.name": "generate_content" if protocol == "gemini" else "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model.name,
        "gen_ai.request.stream": True,
        "gen_ai.request.max_tokens": settings.max_tokens,
        "gen_ai.request.temperature": (
            None if settings.temperature is None else float(settings.temperature)
        ),
        "gen_ai.request.reasoning.level": settings.effort,
        "gen_ai.output.type": None if request.output is None else "json",
    }


def _spent(names: dict[str, str], usage: Usage, before: Usage = NO_USAGE) -> dict[str, int]:
    counts = {name: getattr(usage, ours) - getattr(before, ours) for ours, name in names.items()}
    return {f"gen_ai.usage.{name}": count for name, count in counts.items() if count}


def _cost(usage: Usage, before: Usage) -> dict[str, float]:
    """The conventions have no name for this."""
    figures = {
        "trio_agents.usage.cost": float((usage.cost or 0) - (before.cost or 0)),
        "trio_agents.usage.unpriced_requests": usage.unpriced_requests - before.unpriced_requests,
    }
    return {name: figure for name, figure in figures.items() if figure}


def _prompt(request: Request) -> dict[str, Any]:
    instructions = [_part(messages.Text(request.instructions))] if request.instructions else []
    content = {
        "gen_ai.system_instructions": instructions,
        "gen_ai.input.messages": [_message(each) for each in request.continuation.messages],
        "gen_ai.tool.definitions": [
            {"type": "function", **jsonable(ToolSpec(t.name, t.description, t.parameters))}
            for t in request.tools
        ],
    }
    return {key: value for key, value in content.items() if value}


def _message(message: messages.Message) -> dict[str, Any]:
    match message:
        case messages.SystemMessage():
            return {"role": "system", "parts": [_part(messages.Text(message.text))]}
        case messages.ToolMessage():
            return {"role": "tool", "parts": [_part(result) for result in message.results]}
    role = "user" if isinstance(message, messages.UserMessage) else "assistant"
    return {"role": role, "parts": [_part(part) for part in message.parts]}


def _part(part: object) -> dict[str, Any]:
    """Never with a file's bytes, or a provider's native state."""
    match part:
        case messages.Text(text=str(text)) | File(text=str(text)):
            return {"type": "text", "content": text}
        case messages.Thinking():
            return {"type": "reasoning", "content": part.text}
        case ToolCall(name=name, arguments=arguments):
            return {"type": "tool_call", "id": part.id, "name": name, "arguments": arguments}
        case messages.ToolResult():
            return {"type": "tool_call_response", "id": part.call_id, "response": part.text}
        case File():
            modality = part.media_type.partition("/")[0]
            if modality not in ("image", "audio", "video"):
                modality = "document"
            where = {"type": "uri", "uri": part.url} if part.url else {"type": "blob"}
            return {**where, "modality": modality, "mime_type": part.media_type}
    return {"type": "trio_agents.opaque"}


def _result(result: object) -> dict[str, Any]:
    """The conventions want an object."""

    def without_bytes(item: object) -> object:
        return _part(item) if isinstance(item, File | messages.Text) else item

    data = shown(result, first=without_bytes, otherwise=repr)
    return data if isinstance(data, dict) else {"value": data}
