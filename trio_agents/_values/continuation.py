"""A conversation that can be stored and carried on, and where an agent stands in one."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from trio_agents._values.errors import ContinuationError
from trio_agents._values.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
)
from trio_agents._values.stored import from_stored, to_stored

_VERSION = 1


@attrs.frozen
class Continuation:
    """Where a conversation stands. Give it to a flow's ``run`` or ``session`` to go on.

    Every tool call in it has its result, or the constructor raises `ContinuationError`.

    Some protocols insist on a message where the conversation has none. The request then gets a
    filler, ``Continue.`` from the user or ``(empty)``, which is not stored.
    """

    messages: tuple[Message, ...] = attrs.field(default=(), converter=tuple[Message, ...])
    provider: str | None = None
    """The only provider that it may be sent to, or ``None`` if any may have it."""
    skills: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    """The names of the skills that the model has loaded."""
    native: dict[str, Any] | None = attrs.field(default=None, kw_only=True, hash=False, repr=False)
    """The provider's state for the whole conversation, such as a coding CLI's session."""
    agent: str | None = attrs.field(default=None, kw_only=True)
    """The member of a `team` that holds the conversation, and so gets the next turn."""
    unheard: tuple[UserMessage, ...] = attrs.field(default=(), kw_only=True, repr=False)
    """Sent messages that no `Middleware.message` hook has passed yet. The next run takes them."""

    def __attrs_post_init__(self) -> None:
        _check_pairs(self.messages)

    def to_jsonable(self) -> dict[str, Any]:
        """The conversation as JSON data, stamped with the format's version and the provider."""
        stamps: dict[str, Any] = {"version": _VERSION, "provider": self.provider, "messages": []}
        return stamps | to_stored(self, _VERSION)

    @classmethod
    def from_jsonable(cls, data: object, *, expected_provider: str | None = None) -> Continuation:
        """Read what `to_jsonable` gave.

        Raises `ContinuationError` for damaged data, for an unknown version, and for a stamp
        other than ``expected_provider``.
        """
        continuation = from_stored(data, cls, _VERSION)
        assert isinstance(data, Mapping)
        if missing := [key for key in ("provider", "messages") if key not in data]:
            raise ContinuationError(
                f"The stored continuation is damaged: it has no {missing[0]!r}. "
                "Load an undamaged copy."
            )
        if expected_provider is not None:
            check_provider(continuation, expected_provider)
        return continuation

    @classmethod
    def from_history(cls, history: Iterable[Mapping[str, Any]]) -> Continuation:
        """Read a list of ``{"role": ..., "content": ...}``. Any provider accepts the result.

        Content is a string or a list of parts, and tool calls are in OpenAI's or Anthropic's
        shape. Other keys are ignored. What is ambiguous raises `ContinuationError`.

        A role is ``system`` or ``developer``; ``user`` or ``human``; ``assistant``, ``ai`` or
        ``model``; ``tool`` or ``function``. Parts may be text, images, files, ``tool_use`` and
        ``tool_result``. The keys ``tool_calls``, ``function_call`` and ``tool_call_id`` are read
        too, with arguments as JSON text or a dict.
        """
        from trio_agents._values.history import read_history

        return cls(read_history(history))

    def portable(self) -> Continuation:
        """A copy that any provider accepts: no stamp, no reasoning and no opaque state."""
        messages = (_portable(m) if isinstance(m, AssistantMessage) else m for m in self.messages)
        kept = [m for m in messages if not isinstance(m, AssistantMessage) or m.parts]
        return attrs.evolve(self, messages=kept, provider=None, native=None)

    def with_messages(self, messages: Iterable[Message]) -> Continuation:
        """A copy with other messages. Raises `ContinuationError` if a call loses its result."""
        return attrs.evolve(self, messages=messages)


def extended(old: Continuation, more: Iterable[Message]) -> Continuation:
    """A copy with more messages, and none unheard. Only the new ones are checked for pairs."""
    longer = Continuation(more, old.provider, skills=old.skills, native=old.native, agent=old.agent)
    object.__setattr__(longer, "messages", old.messages + longer.messages)
    return longer


def check_provider(continuation: Continuation, provider: str) -> None:
    if continuation.provider not in (None, provider):
        raise ContinuationError(
            f"This continuation was made by {continuation.provider!r} and cannot go to "
            f"{provider!r}. Use the provider that made it, or pass continuation.portable(), "
            "which drops that provider's hidden state."
        )


def _portable(message: AssistantMessage) -> AssistantMessage:
    parts = (part for part in message.parts if isinstance(part, Text | ToolCall))
    said = (part for part in parts if isinstance(part, ToolCall) or part.text)
    bare = [attrs.evolve(part, native=None) for part in said]
    return AssistantMessage(bare, citations=message.citations)


def _check_pairs(messages: tuple[Message, ...]) -> None:
    calls: list[str] = []
    for at, message in enumerate(messages):
        if not isinstance(message, Message):
            raise ContinuationError(
                f"messages[{at}] is a {type(message).__name__}, not one of trio_agents.messages. "
                "For a list of dicts, use Continuation.from_history()."
            )
        results = [r.call_id for r in message.results] if isinstance(message, ToolMessage) else []
        if results != calls and sorted(results) != sorted(calls):
            raise _unpaired(at, calls, results)
        calls = [c.id for c in message.tool_calls] if isinstance(message, AssistantMessage) else []
    if calls:
        raise _unpaired(len(messages), calls, [])


def _unpaired(at: int, calls: list[str], results: list[str]) -> ContinuationError:
    return ContinuationError(
        f"Tool calls and results do not pair up at messages[{at}]: the calls before it are "
        f"{calls}, and its results are {results}. Keep each call with its result, or drop both."
    )


EMPTY = Continuation()


INTERRUPTED = "This call was interrupted before it finished. It may or may not have had its effect."
SO_FAR = "so far"
"""The note in which a call that is cancelled may leave more for the model than `INTERRUPTED`."""
NOT_RUN = "This call was not run: the work stopped before it was allowed to start."


@attrs.frozen(repr=False)
class AgentState:
    """Where an agent stands in its conversation, as the journal keeps it."""

    continuation: Continuation
    reply: AssistantMessage | None = None
    """The latest reply, until its calls have run or its answer is accepted."""
    results: tuple[ToolResult, ...] = ()
    """Of those calls, the ones that have finished."""
    turn: int = 0
    swapped_from: str | None = None
    """The agent's own provider, if a middleware has moved the conversation to another."""
    held: tuple[str, ...] = ()
    """The ids of the calls that are known not to have started."""
    heard: int = 0
    """How many of the messages from `Session.send` are in ``continuation``."""
    withheld: tuple[str, ...] = ()
    """The names of the agent's tools that the request for ``reply`` did not offer."""

    def closed(self, unfinished: str = INTERRUPTED) -> AgentState:
        """The same, with the reply made history. A call with no result gets an error for one."""
        if self.reply is None:
            return self
        added: list[Message] = [self.reply]
        calls = self.reply.tool_calls
        if calls:
            added.append(ToolMessage(self._results_of(calls, unfinished)))
        continuation = extended(self.continuation, added)
        return AgentState(
            continuation, turn=self.turn, swapped_from=self.swapped_from, heard=self.heard
        )

    def detached(self) -> AgentState:
        """The same, but a change to the arguments of an open call reaches only one of the two."""
        if self.reply is None or not self.reply.tool_calls:
            return self
        return attrs.evolve(self, reply=copy.deepcopy(self.reply))

    def _results_of(self, calls: tuple[ToolCall, ...], unfinished: str) -> Iterator[ToolResult]:
        finished = {result.call_id: result for result in self.results}
        for call in calls:
            reason = NOT_RUN if call.id in self.held else unfinished
            yield finished.get(call.id) or ToolResult(call.id, call.name, reason, is_error=True)
