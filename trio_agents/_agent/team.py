"""`team`: agents that hand one conversation to each other.

A team is a combinator that runs its members one after another. A hand-off is an ordinary tool call,
whose success changes `Continuation.agent`. The member then finishes, and the team starts whoever is
named. So all that a hand-off needs is in the journal already, and it pauses and resumes as any
other call does.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import attrs

from trio_agents._agent.agent import Agent, agent_node_of
from trio_agents._agent.conversation import current_conversation
from trio_agents._run.context import Context
from trio_agents._run.execute import run_child, skip_children, substitute
from trio_agents._run.invocation import Invocation, Runnable
from trio_agents._stages.combinators import Combinator, any_of
from trio_agents._stages.stage import Stage, compose
from trio_agents._stages.tool import Callee, Tool
from trio_agents._values import checks
from trio_agents._values.errors import BudgetExceeded, CompositionError, ToolError
from trio_agents._values.messages import ToolCall
from trio_agents._values.requests import ToolSpec

In = TypeVar("In")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
Routes: TypeAlias = Mapping[str, Iterable[str]] | None

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


# One overload for each size, because mypy would give a `*others` of several types as `object`.
# fmt: off
@overload
def team(first: Agent[In, A], /, *, routes: Routes = ..., max_handoffs: int = ...) -> Stage[In, A]: ...  # noqa: E501
@overload
def team(
    first: Agent[In, A], b: Agent[Any, B], /, *, routes: Routes = ..., max_handoffs: int = ...
) -> Stage[In, A | B]: ...
@overload
def team(
    first: Agent[In, A], b: Agent[Any, B], c: Agent[Any, C], /,
    *, routes: Routes = ..., max_handoffs: int = ...,
) -> Stage[In, A | B | C]: ...
@overload
def team(
    first: Agent[In, A], b: Agent[Any, B], c: Agent[Any, C], d: Agent[Any, D], /,
    *, routes: Routes = ..., max_handoffs: int = ...,
) -> Stage[In, A | B | C | D]: ...
@overload
def team(
    first: Agent[In, A], b: Agent[Any, B], c: Agent[Any, C], d: Agent[Any, D], e: Agent[Any, E], /,
    *, routes: Routes = ..., max_handoffs: int = ...,
) -> Stage[In, A | B | C | D | E]: ...
@overload
def team(
    first: Agent[In, A], b: Agent[Any, B], c: Agent[Any, C], d: Agent[Any, D], e: Agent[Any, E],
    *others: Agent[Any, F], routes: Routes = ..., max_handoffs: int = ...,
) -> Stage[In, A | B | C | D | E | F]: ...
# fmt: on
def team(  # type: ignore[misc]
    first: Agent[Any, Any], *others: Agent[Any, Any], routes: Routes = None, max_handoffs: int = 10
) -> Stage[Any, Any]:
    """Agents that share one conversation, and hand it to each other. ``first`` starts it.

    Each member gets a tool ``transfer_to_<name>`` for each of the others. The receiver goes on with
    its own instructions, tools, model, output type, middleware and budget. It also gets the next
    turn, since `Continuation.agent` names it. The output is that of the member who answers.

    A member that runs its own loop to the end, such as a coding agent, can receive the conversation
    but not hand it on.

    Of two hand-offs in one turn, the first counts. The sender finishes as ``"completed"``, with the
    text of its last reply, or ``None`` if its output is typed, and its ``validate`` is not called.
    The receiver's instructions and ``stage`` hooks are given the run's input, but that is already
    in the conversation: to change what its model sees, use a ``request`` hook.

    :param routes: For a member's name, the only members that it may hand to.
    :param max_handoffs: One more than this in a run raises `BudgetExceeded`.
    :raises CompositionError: For two members of one name, a route to nobody, and the like.
    """
    checks.whole_number("team(max_handoffs=)", max_handoffs, least=0)
    by_name = _by_name([first, *others])
    targets = _targets(by_name, routes or {})
    members = [_with_handoffs(by_name[name], targets[name]) for name in by_name]
    return compose(_TEAM, members, max_handoffs=max_handoffs)


async def _work_together(here: Invocation, input: object, *, max_handoffs: int) -> object:
    record = here.record
    slot = here.own_slot()
    names = [member.name for member in here.stage.parts]
    # A member's position is its index, plus the team's size for each hand-off so far.
    if record.outputs:
        *earlier, position = sorted(record.outputs)
        skip_children(here, earlier)
    elif (holder := slot.before(record).continuation.agent) in names:
        position = names.index(holder)
    else:
        position = 0
    while True:
        output = await run_child(here, position, input)
        handoffs, index = divmod(position, len(names))
        state = record.state
        if state is None or state.continuation.agent not in set(names) - {names[index]}:
            return output
        receiver = state.continuation.agent
        assert receiver is not None
        if handoffs >= max_handoffs:
            raise BudgetExceeded(
                f"{names[index]!r} handed the conversation to {receiver!r}, which is one more than "
                f"max_handoffs={max_handoffs}. Raise that, or say more clearly who does what."
            )
        position = (handoffs + 1) * len(names) + names.index(receiver)
        member = substitute(here.stage.part_at(position), here)
        slot.handed[record.child(str(position), member)] = state


_TEAM = Combinator("team", any_of, body=_work_together)


def _by_name(members: Sequence[Agent[Any, Any]]) -> dict[str, Agent[Any, Any]]:
    by_name = {}
    for member in members:
        if isinstance(member, list | tuple):
            raise CompositionError("team() got a list. Give each agent alone: team(*agents).")
        if not isinstance(member, Agent):
            raise CompositionError(
                f"team() takes agents, which can hold a conversation, and got {member!r:.80}. "
                "Put a timeout or a retry around the whole team, and give other stages as tools."
            )
        if member.name in by_name:
            raise CompositionError(
                f"Duplicate name {member.name!r}: a team's members are known by their names. "
                f"Rename one, with .named({member.name + '_2'!r})."
            )
        by_name[member.name] = member
    return by_name


def _targets(
    members: dict[str, Agent[Any, Any]], routes: Mapping[str, Iterable[str]]
) -> dict[str, list[Agent[Any, Any]]]:
    """For each member's name, those that it may hand to."""
    if not isinstance(routes, Mapping) or any(isinstance(to, str) for to in routes.values()):
        raise CompositionError(
            f'team(routes=) takes lists of names, such as {{"a": ["b"]}}; got {routes!r:.80}.'
        )
    names = {name: list(dict.fromkeys(to)) for name, to in routes.items()}
    for source, to in names.items():
        for name in source, *to:
            if not isinstance(name, str) or name not in members:
                raise CompositionError(
                    f"team(routes=) names {name!r:.80}, but the members' names are {list(members)}."
                )
        if source in to:
            raise CompositionError(f"team(routes=) lets {source!r} hand to itself. Leave that out.")
    first = next(iter(members))
    for name, member in members.items():
        takes_tools = getattr(member.model, "takes_tools", True)
        if takes_tools or name == first:
            names.setdefault(name, [other for other in members if other != name])
        if not takes_tools and names.get(name):
            raise CompositionError(
                f"{name!r} runs its own loop to the end, so it cannot hand the conversation on. "
                "Start the team with another member, and give this one no routes."
            )
    return {name: [members[other] for other in names.get(name, ())] for name in members}


def _with_handoffs(member: Agent[Any, Any], targets: list[Agent[Any, Any]]) -> Runnable:
    handoffs = {f"transfer_to_{target.name}": target.name for target in targets}
    tools = [_transfer_tool(*pair, handoffs) for pair in zip(handoffs, targets, strict=True)]
    node = agent_node_of(member)
    spec = node.spec
    toolbox = attrs.evolve(spec.toolbox, tools=(*spec.toolbox.tools, *tools))
    toolbox.check(member.name, spec.settings.tool_choice)
    return node.changed(toolbox=toolbox, is_member=True)


def _transfer_tool(name: str, target: Agent[Any, Any], handoffs: Mapping[str, str]) -> Tool:
    async def transfer(arguments: object, ctx: Context) -> str:
        state = current_conversation().state
        reply = state.reply
        assert reply is not None
        # The calls of a turn run at once. The first as written wins, however they are scheduled.
        asked = (call.name for call in reply.tool_calls if not call.malformed)
        first = next((each for each in asked if each in handoffs.keys() - state.withheld), name)
        if first != name:
            raise ToolError(
                f"The conversation was not handed to {target.name}: only the first transfer of a "
                f"turn counts, and that was to {handoffs[first]}."
            )
        return f"The conversation has been handed to {target.name}, who answers from here on."

    def hand_over(call: ToolCall, is_error: bool) -> None:
        if not is_error:
            current_conversation().hand_to(target.name)

    description = f"Hand the conversation to {target.name}. {target.description}".strip()
    return Tool(Callee(ToolSpec(name, description, _NO_PARAMETERS), transfer, then=hand_over))
