"""The door for a model that calls the agent's tools in the middle of a request, as a CLI does.

Such a call is an invocation like any other tool's, with middleware, events, a budget and approval.
It differs in two ways, both because the model is a live process that keeps its own conversation.
Its result goes back to the model alone. And its approval cannot wait for a pause: what the approver
does not allow at once is denied.

What the tool itself parks for, such as `Context.ask`, does pause the run, which ends the request.
The call's record stays, and is taken up when the model makes the same call again. But a model that
has lost the call would word it anew, and one that has lost a result would repeat an effect. So for
as long as any call is open, there are notices of what to repeat and of what has ended meanwhile. If
a pause, a failure or a crash ends the request, the next one brings them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from typing import Literal, Self, TypeAlias, TypeVar

import trio

from trio_agents._agent.conversation import Conversation
from trio_agents._agent.tool_calls import ToolRun
from trio_agents._agent.toolbox import Offer
from trio_agents._convert import jsontext
from trio_agents._format.values import digest
from trio_agents._journal.record import Record
from trio_agents._run import decisions
from trio_agents._run.context import TOLD, Context
from trio_agents._run.invocation import Invocation
from trio_agents._run.middleware import on_behalf_of
from trio_agents._stages.tool import BadCall, Callee
from trio_agents._values.approvals import Decision, Ruling
from trio_agents._values.errors import CompositionError, ProviderError
from trio_agents._values.messages import ToolCall, ToolResult

T = TypeVar("T")
Step: TypeAlias = Literal["called", "asked", "ended", "withdrawn"]

ASKING: ContextVar[tuple[Invocation, Conversation, Offer]] = ContextVar("asking")
"""The agent whose request is under way, and its tools."""
WITNESS: ContextVar[Callable[[Step, ToolCall, object], None]] = ContextVar("witness")
"""A recording, which learns in no other way what a model calls or asks, and what it gets back."""

_COUNT = "live calls"
_QUOTED = 10_000
"""The most characters of a result that a notice has."""


async def witnessed(
    step: Step, call: ToolCall, work: Awaitable[T], withdrawn: trio.CancelScope | None = None
) -> T:
    """Await ``work``, and tell the `WITNESS` as it begins and, unless it is cancelled, ends."""
    tell = WITNESS.get(lambda *_: None)
    tell(step, call, None)
    try:
        outcome = await work
    except Exception as error:
        tell("ended", call, {"raised": type(error).__name__})
        raise
    tell("withdrawn" if withdrawn and withdrawn.cancel_called else "ended", call, outcome)
    return outcome


async def decide(call: ToolCall) -> Decision:
    """On a tool of the model's own. It waits, so what nobody decides at once is denied."""
    ctx = Context.current()
    # As in `LiveCalls.run`.
    return await on_behalf_of(None, ctx.decide, call) if ctx else Decision(approved=False)


class LiveCalls:
    """A block around one request, whose tools have the names ``offered``."""

    def __init__(self, offered: Collection[str]) -> None:
        asking = ASKING.get(None)
        if asking is None:
            raise CompositionError(
                "This model calls tools itself, so only an agent can give it any."
            )
        self._agent, self._conversation, self._offer = asking
        self._offered = offered
        self._in_turn = trio.Lock()
        self._taken: set[str] = set()
        self._open: dict[str, str] = {}
        """The notice for each call, by its id."""
        self._ended: list[str] = []
        self._failures = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._agent.work.release(self._failures)
        if isinstance(error, ProviderError):  # the model's, or that of an agent which it called
            error.partial = error.partial or bool(self._taken)

    async def run(self, call: ToolCall, withdrawn: trio.CancelScope) -> ToolResult:
        """Several may run at once. Cancel ``withdrawn`` to end this one with an error result."""
        agent, tool = self._agent, self._offer.tools.get(call.name)
        async with self._in_turn if tool and tool.is_sequential else contextlib.nullcontext():
            record, index = self._record(call), len(self._taken) - 1
            invocation = Invocation(agent.stage, record, agent, agent.segment_for(call.id))
            run = _LiveRun(agent, invocation, self._conversation, self._offer, call, index, False)
            run.offered, run.withdrawn = self._offered, withdrawn
            run.note = self._note
            self._note(call, None)
            try:
                # The call is the model's, even if a middleware stands in for that. Otherwise the
                # agents under it would skip that middleware.
                await on_behalf_of(None, run.run)
            except Exception:
                # It is work until the request has ended, or a parked call would pause the run.
                agent.work.hold()
                self._failures += 1
                raise
        await agent.run.checkpoint()
        return run.result

    def _note(self, call: ToolCall, result: ToolResult | None) -> None:
        """Bring the notices up to date, as ``call`` begins or ends."""
        stale = {*self._open.values(), *self._ended}
        which = f"Your call of {call.name} with {jsontext.dumps(call.arguments).decode()}"
        if result is None:
            self._open[call.id] = (
                f"{which} was interrupted. To take it up, make it again with the very same "
                "arguments."
            )
        else:
            del self._open[call.id]
            text = "\n".join(
                "(a file)" if part.text is None else part.text for part in result.parts
            )
            self._ended.append(f"{which} has ended. Its result: {text:.{_QUOTED}}")
            if not self._open:
                self._ended.clear()
        others = [text for text in self._agent.record.notes.get(TOLD, []) if text not in stale]
        self._agent.note(TOLD, [*others, *self._open.values(), *self._ended] or None)

    def _record(self, call: ToolCall) -> Record:
        """That of an equal call which an earlier request left unfinished, or else a new one."""
        record = self._agent.record
        identity = f"#{record.epoch}:{digest([call.name, call.arguments])}:"
        left = (key for key in record.children if key.startswith(identity))
        key = next((key for key in left if key not in self._taken), None)
        if key is None:
            # The count outlasts the request, so no new call has an old one's idempotency key.
            count = record.notes.get(_COUNT, 0)
            self._agent.note(_COUNT, count + 1)
            key = f"{identity}{count}"
        self._taken.add(key)
        return record.child(key, self._agent.stage)


class _LiveRun(ToolRun):
    offered: Collection[str]
    withdrawn: trio.CancelScope
    note: Callable[[ToolCall, ToolResult], None]
    result: ToolResult
    _verdict: Ruling | None = None
    """Not in the journal, as the model need never make this call again."""

    async def _outcome(self) -> tuple[object, bool]:
        with self.withdrawn:
            await trio.lowlevel.checkpoint_if_cancelled()
            return await super()._outcome()
        return "The call was cancelled.", True

    def _find(self, call: ToolCall) -> Callee:
        if self.call.name not in self.offered:
            names = ", ".join(self.offered)
            raise BadCall(f"There is no tool called {self.call.name!r}. The tools are: {names}.")
        return super()._find(call)

    @property
    def _ruling(self) -> Ruling | None:
        return self._verdict

    async def _decide(self, call: ToolCall) -> Ruling:
        asked = decisions.as_pending(self.invocation, call)
        decision = await decisions.ask_approver(self.invocation, asked) or Decision(approved=False)
        self._verdict = Ruling(decision.approved, call.arguments, decision.reason)
        return self._verdict

    def _hold(self, is_held: bool) -> None:
        pass  # the conversation has no such call

    def _deliver(self, result: ToolResult) -> None:
        self.result = result
        self.note(self.call, result)
