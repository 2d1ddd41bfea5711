"""Tools that the page runs.

Such a tool only asks a question, so pausing, checking the answer and guarding it are those of
`Context.ask`. The question is told from others by its schema, which no model can choose.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, TypedDict

import attrs

from trio_agents import Context, Snapshot, Tool, tool
from trio_agents._convert import jsontext
from trio_agents._convert.jsonable import Invalid, jsonable
from trio_agents._stages.callables import read_signature
from trio_agents._stages.tool import callee_of
from trio_agents._values.approvals import PendingCall
from trio_agents._values.checks import schema_of
from trio_agents._values.errors import CompositionError, ToolError
from trio_agents.web._posts import Refused

_RESULT = "the page's result"


def page_tool(function: Callable[..., Any] | Tool, /) -> Tool:
    """Declare a tool that the page of a `Chat` runs. ``function`` itself is never called.

    The run pauses at each call, until the page posts a result that fits the function's return type,
    or an error, which the model is given. The user can forge either, so trust it as their words.

    :param function: It gives the name, description and types. For the options of
        `~trio_agents.tool`, give what that has made of it.
    :raises CompositionError: If it has no return type.
    """
    callee = callee_of(tool(function))
    name, hints = callee.spec.name, read_signature(callee.source).hints
    if "return" not in hints:
        raise CompositionError(
            f"The page tool {name!r} has no return type to check the page's result against. "
            "Annotate it, with `-> None` if it gives nothing."
        )
    fields = {_RESULT: hints["return"]}
    kind: Any = TypedDict("Result", fields)  # type: ignore[misc]
    schema_of(kind, name)

    async def perform(arguments: dict[str, Any], ctx: Context) -> object:
        question = json.dumps({"tool": name, "arguments": jsonable(arguments)}, sort_keys=True)
        try:
            answer: Any = await ctx.ask(question, kind)
            return answer[_RESULT]
        except ToolError as error:
            reason = str(error).partition(". ")[2]
            raise ToolError(f"The page could not run it. {reason}".strip()) from None

    return Tool(attrs.evolve(callee, perform=perform))


def is_the_pages(call: PendingCall) -> bool:
    return call.is_question and call.arguments["schema"].get("required") == [_RESULT]


def pending_in(snapshot: Snapshot) -> list[PendingCall]:
    """Its pending calls, with a page tool's question as the call that it stands for."""
    return [_as_call(call) if is_the_pages(call) else call for call in snapshot.pending]


def _as_call(question: PendingCall) -> PendingCall:
    asked = json.loads(question.arguments["question"])
    *path, segment = question.path
    id = re.sub(r"#\d+$", "", segment)
    return PendingCall(question.id, tuple(path), asked["tool"], asked["arguments"], tool_call_id=id)


def checked_answer(question: PendingCall, output: object, is_text: bool) -> object:
    """The answer for that output. If it ``is_text``, as in AG-UI, it may be JSON in a string."""
    from trio_agents._agent.given_schemas import checker  # which imports jsonschema

    readings = [output]
    if is_text and isinstance(output, str):
        with contextlib.suppress(ValueError, RecursionError):
            readings.append(jsontext.loads(output or "null"))
    for reading in readings:
        try:
            checker(question.arguments["schema"])({_RESULT: reading})
            return {_RESULT: reading}
        except Invalid as error:
            fault = error
    raise Refused(400, f"The result does not fit the tool, which is still waiting: {fault}")
