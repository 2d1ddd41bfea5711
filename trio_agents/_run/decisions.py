"""Waiting for a person: to approve a tool call, or to answer a question.

Both are *pending calls*. One is known by its invocation's key, which holds a digest of what is
asked. So a ruling can only ever be found by the very call that it was given for.
"""

from __future__ import annotations

import os
from typing import Any, NoReturn

import attrs

from trio_agents._convert.jsonable import Invalid, copy_json, jsonable
from trio_agents._convert.schema import subschemas
from trio_agents._format.events import ToolStarted
from trio_agents._journal.record import MISSING, Stored
from trio_agents._run.context import ASIDE
from trio_agents._run.execute import recall
from trio_agents._run.invocation import Invocation
from trio_agents._run.middleware import CALLER
from trio_agents._values import checks
from trio_agents._values.approvals import (
    Decision,
    InvalidDecision,
    PendingCall,
    Ruling,
    question_id,
)
from trio_agents._values.callbacks import call as call_back
from trio_agents._values.errors import AgentError, Blocked, ToolError
from trio_agents._values.messages import ToolCall, UserMessage


def as_pending(invocation: Invocation, call: ToolCall) -> PendingCall:
    """``call``, with a copy of its arguments, so that whoever is shown it cannot change it."""
    arguments = copy_json(call.arguments)
    callers_path = invocation.path[:-1]
    return PendingCall(invocation.key, callers_path, call.name, arguments, tool_call_id=call.id)


async def decide(invocation: Invocation, call: ToolCall, index: int) -> Ruling:
    """Ask the approver. If there is none, or it leaves the matter open, park for good."""
    journal = invocation.run.journal
    pending = as_pending(invocation, call)
    decision = await ask_approver(invocation, as_pending(invocation, call))
    if decision is None:
        journal.add_pending(pending, index)
        invocation.pending = pending
        await invocation.park_for_good(f"The call of {call.name!r}")
    ruling = Ruling(decision.approved, pending.arguments, decision.reason)
    journal.add_ruling(pending.id, ruling)
    invocation.run.count_step()
    return ruling


async def decide_now(agent: Invocation, call: ToolCall) -> Decision:
    """See `Context.decide`."""
    arguments = copy_json(call.arguments)
    asked = PendingCall(
        os.urandom(16).hex(), agent.path, call.name, arguments, tool_call_id=call.id
    )
    decision = await ask_approver(agent, asked) or Decision(approved=False)
    fields = call.id, call.name, call.arguments
    await agent.tell(ToolStarted(agent.stage.name, agent.path, *fields, decision=decision))
    return decision


async def refuse_decision(invocation: Invocation, call: ToolCall, fault: str) -> NoReturn:
    """End the run. The fault is not the model's, so it goes to whoever resumed."""
    error = InvalidDecision(fault, as_pending(invocation, call))
    error.stage = invocation.stage.name
    await invocation.run.abort(error)


async def ask(asker: Invocation, question: str, output: Any) -> Any:
    """See `Context.ask`."""
    checks.instance("ask(question)", question, str, "a string")
    arguments = {"question": question, "schema": checks.schema_of(output, "ask(output=)")}
    if not (asker.is_open and asker.work.owns_current_task()):
        raise AgentError(f"ask() was called outside {asker.stage.name!r}. Await it in there.")
    index = asker.record.count("ask")
    record = asker.record.question(arguments)
    here = Invocation(asker.stage, record, asker, asker.segment_for("ask"))
    here.work.is_loose = not asker.work.is_sequential()
    if output is not bool:
        here.approver = None  # which can say only yes or no
    call = ToolCall("ask", arguments, question_id(here.key))
    async with here:
        ruling = asker.run.journal.ruling_on(record) or await decide(here, call, index)
        if record.output is MISSING:
            ruling = await _screened(ruling, here, call, output)
        answer = await _answer_in(ruling, here, call, output)
        if record.output is MISSING:
            asker.is_held_back = False  # the answer is a decision, and the asker carries it out
            record.finish(None)
        await here.run.checkpoint()  # an approver's answer is saved before anything rests on it
    if answer is MISSING:
        raise ToolError(f"The question was declined. {ruling.reason}".strip())
    return answer


class _BlockedAnswer(Blocked, InvalidDecision):
    """Like any answer that is refused, it leaves its question to be answered again."""


async def _screened(ruling: Ruling, here: Invocation, call: ToolCall, output: Any) -> Ruling:
    """Put the user's words through the ``message`` hooks, and keep only what comes out."""
    layers = here.layers("message")
    if not layers or ASIDE.get() or CALLER.get() in layers:  # or a check would check its own
        return ruling
    nodes = subschemas(call.arguments["schema"])
    fields = {name for node in nodes for name in node.get("properties", ())}

    async def passed(data: Any) -> Any:
        if isinstance(data, str):
            return (await here.admit(UserMessage(data))).text
        if isinstance(data, list):
            return [await passed(item) for item in data]
        if isinstance(data, dict) and "$" in data:  # see `values.store`
            return data | {"value": await passed(data["value"])}
        if isinstance(data, dict):  # a key that the question did not name is the user's too
            return {k if k in fields else await passed(k): await passed(data[k]) for k in data}
        return data

    here.is_held_back = False  # a check is part of carrying the decision out
    try:
        answer = tuple(await passed(list(ruling.answer)))
        reason = ruling.reason and output is not bool and await passed(ruling.reason)
    except Blocked as blocked:
        error = _BlockedAnswer(blocked.reason)
        error.call, error.stage = as_pending(here, call), here.stage.name
        await here.run.abort(error)
    ruling = attrs.evolve(ruling, answer=answer, reason=reason or "")
    here.run.journal.add_ruling(here.key, ruling)
    here.run.count_step()
    return ruling


async def _answer_in(ruling: Ruling, here: Invocation, call: ToolCall, output: Any) -> Any:
    from trio_agents._convert.strict import STRICT, structure  # which imports cattrs

    if ruling.answer:
        given = await recall(here, Stored(ruling.answer[0]))
    elif output is bool:
        return ruling.approved
    elif not ruling.approved:
        return MISSING
    else:
        await refuse_decision(here, call, "This question needs an answer: use answer().")
    try:
        return structure(STRICT, jsonable(given), output)
    except (Invalid, TypeError) as error:
        fault = f"The answer does not fit the question: {error}. Answer the stored snapshot again."
    await refuse_decision(here, call, fault)


async def ask_approver(invocation: Invocation, call: PendingCall) -> Decision | None:
    if invocation.approver is None:
        return None
    # It may wait for a person behind a lock, which is not a wait for a parked stage.
    invocation.work.hold()
    try:
        answer = await call_back(invocation.approver, call)
    finally:
        invocation.work.release()
    if not isinstance(answer, bool | str | None):
        raise TypeError(f"approver= must return True, False, a reason or None; got {answer!r:.80}.")
    if isinstance(answer, str):
        return Decision(approved=False, reason=answer)
    return None if answer is None else Decision(answer)
