"""Reading what an Agent Client Protocol agent says in a turn, for `Acp` and `Acpx`. No I/O."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator

import attrs

from trio_agents._data.errors import IncompleteResponse, Refusal
from trio_agents._data.requests import ReasoningDelta, TextDelta
from trio_agents._data.usage import NO_USAGE, Usage
from trio_agents.coding._dialect import JSON, Dialect, Report, count, text_of, tokens
from trio_agents.models._shared.schemas import in_words

CHANGES = ("edit", "delete", "move")
"""The kinds of tool that change a file."""

_COUNTS = ("inputTokens", "outputTokens", "cachedReadTokens", "cachedWriteTokens")


class UpdateReader(Dialect):
    _is_prompted = False  # what comes earlier is a banner, or history being replayed
    _reports_each_call = False

    @functools.cached_property
    def _said(self) -> list[str]:
        """Since the last tool call."""
        return []

    def preamble(self) -> str:
        # The protocol has a place for instructions, but most agents ignore that.
        if self.schema is None:
            return self.instructions
        return in_words(self.instructions, self.schema)

    @abc.abstractmethod
    def _check_change(self) -> None:
        """The agent has changed a file under ``access="read"``. Raise unless that is in order."""

    def _update(self, update: JSON) -> Iterator[Report]:
        match update:
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str(text)}}:
                self._said.append(text)
                yield TextDelta(text)
            case {"sessionUpdate": "agent_thought_chunk", "content": {"text": str(text)}}:
                yield ReasoningDelta(text)
            case {"sessionUpdate": "tool_call", "toolCallId": str(id)}:
                yield from self._call(id, update)
                yield from self._progress(id, update)
            case {"sessionUpdate": "tool_call_update", "toolCallId": str(id)}:
                yield from self._progress(id, update)
            case {"sessionUpdate": "token_usage", "usage": dict(counts)}:
                self._reports_each_call = True
                self.usage = (self.usage or NO_USAGE) + _usage_of_call(counts)

    def _call(self, id: str, call: JSON) -> Iterator[Report]:
        self._said.clear()
        yield from self._started(id, str(call.get("kind") or "other"), arguments_of(call))

    def _progress(self, id: str, call: JSON) -> Iterator[Report]:
        if id not in self._calls or call.get("status") not in ("completed", "failed"):
            return
        kind = call.get("kind") or self._calls[id][0]
        failed = call["status"] == "failed"
        if self.options.access == "read" and kind in CHANGES and not failed:
            self._check_change()
        items = call["content"] if isinstance(call.get("content"), list) else []
        text = text_of([item.get("content") for item in items if isinstance(item, dict)])
        yield from self._finished(id, text or call.get("rawOutput"), failed)

    def _conclude(self, stop: object, counts: object) -> None:
        # An older agent gives the whole turn's counts here, and none of them includes another.
        if isinstance(counts, dict) and not self._reports_each_call:
            self.usage = attrs.evolve(
                tokens(counts, *_COUNTS),
                output_tokens=count(counts, "outputTokens", "thoughtTokens"),
                reasoning_tokens=count(counts, "thoughtTokens"),
            )
        if stop == "end_turn":
            self.answer = "".join(self._said)
            self.failure = None
        else:
            kind = Refusal if stop == "refusal" else IncompleteResponse
            self.failure = kind(f"its agent stopped for {stop!r}")


def _usage_of_call(counts: JSON) -> Usage:
    return Usage(
        input_tokens=count(counts, "inputTokens"),
        output_tokens=count(counts, "outputTokens"),
        cached_tokens=count(counts, "cachedReadTokens"),
        cache_write_tokens=count(counts, "cachedWriteTokens"),
        reasoning_tokens=count(counts, "thoughtTokens"),
    )


def arguments_of(call: JSON) -> JSON:
    """A tool call's title, and its input if the agent shows that."""
    title = {"title": call["title"]} if "title" in call else {}
    given = call.get("rawInput")
    return title | given if isinstance(given, dict) else title


def way_to_resume(capabilities: JSON) -> str | None:
    """The method with which an agent goes on in an earlier session, if it has one."""
    match capabilities:
        case {"sessionCapabilities": {"resume": resume}} if resume is not None:
            return "session/resume"
        case {"loadSession": loads} if loads:
            return "session/load"  # which also replays the session to us
    return None
