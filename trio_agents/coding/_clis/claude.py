"""Claude Code, in its ``--print`` mode. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import attrs

from trio_agents import Decision, IncompleteResponse, ProviderError, Refusal, ToolCall
from trio_agents._values.requests import ReasoningDelta, TextDelta
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents.coding._clis.arguments import Arguments, Relay, Scratch, as_json, as_line, option
from trio_agents.coding._clis.dialect import JSON, Dialect, Question, Report
from trio_agents.coding._clis.fields import at, count, dollars, text_of, tokens
from trio_agents.models._shared.schemas import plain

# A mode alone would let the user's own "allow" rules through, so the tools are limited as well.
_ONLY = ("--strict-mcp-config", "--tools")
_READS = "Read,Grep,Glob"
_EDITS = ["Edit", "Write", "NotebookEdit"]
_ASKS = [*_EDITS, "Bash", "WebFetch", "WebSearch"]
# A rule to ask outranks the user's own rules to allow.
_ALWAYS_ASK = {"permissions": {"ask": _ASKS}, "sandbox": {"autoAllowBashIfSandboxed": False}}
_OURS = f"mcp__{Relay.name}"
_ANSWER_TOOL = "StructuredOutput"
_MODEL_COUNTS = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
_CUT_SHORT = {"max_tokens": IncompleteResponse, "refusal": Refusal}


class ClaudeDialect(Dialect):
    executable = "claude"
    package = "@anthropic-ai/claude-code"
    levels: ClassVar = {
        "read": ("--permission-mode", "dontAsk", *_ONLY, _READS),
        "edit": ("--permission-mode", "acceptEdits", *_ONLY, ",".join([_READS, *_EDITS])),
        "all": ("--permission-mode", "bypassPermissions"),
        "ask": (
            *("--permission-mode", "default", "--permission-prompt-tool", "stdio"),
            *("--settings", as_json(_ALWAYS_ASK)),
            *(*_ONLY, ",".join([_READS, *_ASKS])),
        ),
    }
    efforts = ("low", "medium", "high", "xhigh", "max")
    stamp = "claude-code"
    resumes_elsewhere = True
    takes_tools = True

    _streamed: object = object()  # the id of the message whose text came as deltas
    _settled = NO_USAGE  # what its results have reported
    _before = NO_USAGE  # what was spent before the message that is streaming
    _counts: JSON | None = None  # of that message

    def arguments(self) -> Arguments:
        options, session = self.options, self.earlier.get("id")
        schema = None if self.schema is None else as_json(plain(self.schema))
        return [
            *("-p", "--verbose", "--output-format", "stream-json", "--include-partial-messages"),
            *self._our_tools(),
            *("--input-format", "stream-json"),
            *self.levels[options.access],
            *([] if options.project_settings else ["--setting-sources", "user"]),
            *option("--model", options.model),
            *option("--effort", options.effort),
            *option("--append-system-prompt-file", Scratch(self.instructions)),
            *option("--json-schema", schema),
            # Or else it keeps the instructions of the first turn.
            *(["--resume", session, "--system-prompt-snapshot", "off"] if session else []),
            *options.extra_args,
        ]

    def _our_tools(self) -> Arguments:
        if (relay := self.relay) is None:
            return []
        server = {"command": relay.command, "args": relay.args, "env": relay.env}
        config = Scratch(as_json({"mcpServers": {relay.name: server | {"alwaysLoad": True}}}))
        return ["--mcp-config", config, "--allowedTools", _OURS]

    def stdin(self) -> str:
        # Without `client_composed` it would attach the file that any "@path" in the text names.
        message = {"role": "user", "content": self.prompt}
        return as_line(type="user", message=message, client_composed=True)

    def cancel(self) -> bool:
        self.decide(None)
        if self.answer is None:  # at the end of its input alone, it would finish its turn
            stop = {"subtype": "interrupt"}
            self.outbox.append(as_line(type="control_request", request_id="stop", request=stop))
        return False

    def _answer(self, question: Question, decision: Decision | None) -> None:
        answer: JSON = {"behavior": "allow", "updatedInput": question.call.arguments}
        if decision is None:
            answer = {"behavior": "deny", "message": "It was not run.", "interrupt": True}
        elif not decision.approved:
            message = f"The call was denied, and not run. {decision.reason}".strip()
            answer = {"behavior": "deny", "message": message}
        self._respond(question.request_id, subtype="success", response=answer)

    def _respond(self, id: object, **response: object) -> None:
        self.outbox.append(as_line(type="control_response", response={"request_id": id} | response))

    def _control(self, id: object, request: object) -> Iterator[Report]:
        match request:
            case {"subtype": "can_use_tool", "tool_name": str(name), "input": dict(given), **rest}:
                call = ToolCall(name, given, str(rest.get("tool_use_id") or id))
                yield from self._ask(Question(id, call))
            case _:
                self._respond(id, subtype="error", error="Not supported")

    def read(self, event: JSON) -> Iterator[Report]:
        # A failure to start names a session too, which was never stored.
        id = event.get("session_id")
        if isinstance(id, str) and not event.get("is_error") and at(self.session, "id") != id:
            self.session = self._resumable_as(id)
        from_subagent = bool(event.get("parent_tool_use_id"))
        match event:
            case {"type": "system", "subtype": "init", "model": str(model)}:
                self.model = model
            case {"type": "stream_event", "event": dict(inner)} if not from_subagent:
                yield from self._stream(inner)
            case {"type": "assistant" | "user", "message": {"content": list(blocks)} as message}:
                said = event["type"] == "assistant" and not (from_subagent or event.get("error"))
                if said and isinstance(message.get("model"), str):  # it may have fallen back
                    self.model = message["model"].replace("<synthetic>", "") or self.model
                for block in blocks:
                    yield from self._block(block, said and message.get("id") != self._streamed)
            case {"type": "control_request", "request_id": id} if self.talks:
                yield from self._control(id, event.get("request"))
            case {"type": "result"}:
                self.outbox.append(None)
                self._count(event)
                yield from self._result(event)

    def _stream(self, event: JSON) -> Iterator[Report]:
        match event:
            case {"delta": {"type": "text_delta", "text": str(text)}}:
                yield TextDelta(text)
            case {"delta": {"type": "thinking_delta", "thinking": str(text)}}:
                yield ReasoningDelta(text)
            case {"type": "message_start", "message": dict(message)}:
                self._streamed = message.get("id")
                self._before, self._counts = self.usage or NO_USAGE, None
                self._count_so_far(message.get("usage"))
            case {"type": "message_delta", "usage": counts}:
                self._count_so_far(counts)

    def _block(self, block: object, is_new: bool) -> Iterator[Report]:
        match block:
            case {"type": "text", "text": str(text)} if is_new:
                yield TextDelta(text)
            case {"type": "thinking", "thinking": str(text)} if is_new:
                yield ReasoningDelta(text)
            case {"type": "tool_use", "id": str(id), "name": str(name), **rest}:
                if name != _ANSWER_TOOL and not name.startswith(f"{_OURS}__"):
                    yield from self._started(id, name, rest.get("input"))
            case {"type": "tool_result", "tool_use_id": str(id), **rest}:
                result = text_of(rest.get("content"))
                yield from self._finished(id, result, bool(rest.get("is_error")))

    def _result(self, event: JSON) -> Iterator[Report]:
        self.answer = self.failure = None
        text, stop = text_of(event.get("result")), str(event.get("stop_reason"))
        if event.get("subtype") != "success" or event.get("is_error") is not False:
            errors = event.get("errors")
            reason = "; ".join(map(str, errors)) if isinstance(errors, list) else ""
            kind = Refusal if stop == "refusal" else ProviderError
            status = count(event, "api_error_status") or None
            self.failure = kind(reason or text or str(event.get("subtype")), status=status)
        elif stop in _CUT_SHORT:
            self.failure = _CUT_SHORT[stop](f"its model stopped for {stop!r}")
        elif event.get("structured_output") is not None:
            self.answer = as_json(event["structured_output"])
            yield TextDelta(self.answer)
        else:
            self.answer = text

    def _count_so_far(self, counts: object) -> None:
        """What counts if the launch is cut short before its result."""
        if isinstance(counts, dict):
            self._counts = (self._counts or {}) | {k: v for k, v in counts.items() if v}
            self.usage = self._before + _api_tokens(self._counts)

    def _count(self, result: JSON) -> None:
        match result:
            case {"model_usage_since_last_result": dict(models)} if models:  # subagents included
                spent = sum(map(_model_usage, models.values()), NO_USAGE)
            case {"usage": dict(counts)}:
                spent = _api_tokens(counts)
            case _:
                return
        if spent.cost is None:  # it gives only that of the whole session
            cost = self._cost_since(self.session, result.get("total_cost_usd"))
            spent = attrs.evolve(spent, cost=cost)
        self.usage = self._settled = self._settled + spent


def _model_usage(counts: object) -> Usage:
    cost = dollars(at(counts, "costUSD"))
    return attrs.evolve(tokens(counts, *_MODEL_COUNTS, "thinkingTokens"), cost=cost)


def _api_tokens(counts: JSON) -> Usage:
    cached = "cache_read_input_tokens", "cache_creation_input_tokens"
    usage = tokens(counts, "input_tokens", "output_tokens", *cached)
    reasoning = count(counts.get("output_tokens_details"), "thinking_tokens")
    return attrs.evolve(usage, reasoning_tokens=reasoning)
