"""An agent's tools and tool sets, and what they offer in each turn."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import attrs

from trio_agents._agent.skills import Skill, skill_set
from trio_agents._agent.toolsets import TASKS, Block, ToolSet, as_tool, listed
from trio_agents._run.context import Context
from trio_agents._run.invocation import Invocation
from trio_agents._stages.combinators import Errors
from trio_agents._stages.stage import Stage
from trio_agents._stages.tool import Callee, Tool, callee_of
from trio_agents._values import checks
from trio_agents._values.callbacks import call
from trio_agents._values.errors import CompositionError
from trio_agents._values.requests import ToolSpec

if TYPE_CHECKING:
    from trio_agents._agent.background import BackgroundTasks

_warn_once = functools.lru_cache(maxsize=1024)(logging.getLogger("trio_agents.mcp").warning)


@attrs.frozen(eq=False, repr=False)
class Offer:
    """What the model may use in one turn."""

    tools: Mapping[str, Callee]
    """With those that ``when=`` hides, so that a turn resumes as it began, whatever it says now."""
    specs: tuple[ToolSpec, ...]
    errors: Errors
    """See ``Agent(tool_errors=)``."""
    instructions: Sequence[str] = ()
    tasks: BackgroundTasks | None = None


@attrs.frozen(eq=False, repr=False, slots=False)
class Toolbox:
    tools: tuple[Tool | ToolSet, ...]
    skills: tuple[Skill, ...]
    errors: Errors

    @classmethod
    def of(
        cls, tools: Iterable[Callable[..., Any] | ToolSet], skills: Iterable[Skill], errors: Errors
    ) -> Toolbox:
        checks.errors("tool_errors=", errors)
        skills = tuple(skills) if isinstance(skills, Iterable) else (skills,)
        for skill in skills:
            checks.instance("skills=", skill, Skill, "a list of Skill(...)")
        # A list that is given whole, as that of `mcp.connect` may be, can stand for a tool set.
        items = [tools] if hasattr(tools, "toolset") else listed(tools)
        given: list[Any] = [getattr(each, "toolset", each) for each in items]
        made = [each if isinstance(each, ToolSet) else as_tool(each) for each in given]
        return cls(tuple(made), skills, errors)

    @functools.cached_property
    def _sets(self) -> list[ToolSet]:
        """All of it as tool sets, in the order in which the model is shown them."""
        sets = [
            each if isinstance(each, ToolSet) else ToolSet(each.name, offer=[each], tools=[each])
            for each in self.tools
        ]
        if self.skills:
            sets.append(skill_set(self.skills))
        beside = [callee_of(each).beside for toolset in sets for each in toolset.tools]
        return [*sets, *{id(each): each for each in beside if each}.values()]

    @functools.cached_property
    def _known(self) -> list[Callee]:
        return [callee_of(each) for toolset in self._sets for each in toolset.tools]

    @functools.cached_property
    def _has_blocks(self) -> bool:
        """Whether anything may run across turns. Any tool set may yet offer a background tool."""
        has_sets = any(isinstance(each, ToolSet) for each in self.tools)
        return has_sets or any(each.is_background or each.beside for each in self._known)

    @functools.cached_property
    def _fixed(self) -> Offer | None:
        """The offer of every turn, if nothing can change it."""
        if self._has_blocks or self.skills or any(each.when for each in self._known):
            return None
        tools = {each.spec.name: each for each in self._known}
        return Offer(tools, tuple([each.spec for each in self._known]), self.errors)

    def check(self, agent: str, tool_choice: str | None) -> None:
        names = [each.spec.name for each in self._known]
        _refuse_duplicates(agent, "skill", [skill.name for skill in self.skills])
        _one_of_each_name(agent, self._known)
        if any(toolset.block and not toolset.tools for toolset in self._sets):
            return  # it may have any tool
        if tool_choice not in (None, "auto", "none", *names, *(["required"] if names else [])):
            raise CompositionError(
                f"{agent!r} has Settings(tool_choice={tool_choice!r}), but its tools are {names}. "
                "Name one of them, or leave it out."
            )

    def stages(self) -> list[Stage[Any, Any]]:
        return [each.source for each in self._known if isinstance(each.source, Stage)]

    def details(self) -> dict[str, Any]:
        """For `Stage.describe`."""
        skills = [
            {
                "name": skill.name,
                "tools": _described(skill.tools),
                "knowledge": sorted(skill.knowledge),
            }
            for skill in self.skills
        ]
        sets = [
            {"name": each.name, "tools": _described(each.tools), **each.details}
            for each in self.tools
            if isinstance(each, ToolSet)
        ]
        tools = _described(each for each in self.tools if isinstance(each, Tool))
        return {"tools": tools, "toolsets": sets or None, "skills": skills or None}

    def opened(self, agent: Invocation) -> AbstractAsyncContextManager[OpenToolbox]:
        """A block in which ``agent`` holds its tool sets. An error in it comes out bare."""
        if self._has_blocks or TASKS in agent.record.children:  # which may outlast their tools
            return self._entered(agent)
        offers = [] if self._fixed else [each.offer for each in self._sets]
        return contextlib.nullcontext(OpenToolbox(agent, offers, self.errors, fixed=self._fixed))

    @contextlib.asynccontextmanager
    async def _entered(self, agent: Invocation) -> AsyncIterator[OpenToolbox]:
        from trio_agents._agent.background import BackgroundTasks  # which most programs never need

        async with contextlib.AsyncExitStack() as stack:
            offers = [await _enter(each, agent, stack) for each in self._sets]
            # Last, so that the tasks end before anything that they may be using.
            block = Block(agent, "tasks")
            async with block.holding(BackgroundTasks(block, self.errors).running()) as tasks:
                yield OpenToolbox(agent, offers, self.errors, tasks)


async def _enter(toolset: ToolSet, agent: Invocation, stack: contextlib.AsyncExitStack) -> Any:
    if toolset.block is None:
        return toolset.offer
    block = Block(agent, f"{toolset.name}:{agent.record.count(f'toolset {toolset.name}')}")
    block.work.name = toolset.name
    offer = await stack.enter_async_context(block.holding(toolset.block(Context(block))))
    if isinstance(offer, Tool | Stage) or not (callable(offer) or _is_list(offer)):
        raise CompositionError(
            f"{toolset!r} must yield a list of tools, or a function that gives one; "
            f"got {offer!r:.80}."
        )
    return offer


def _is_list(offer: object) -> bool:
    """An iterator will not do, as the second turn would find it empty."""
    return isinstance(offer, Collection) and not isinstance(offer, str | Mapping)


@attrs.define(eq=False, repr=False)
class OpenToolbox:
    """A toolbox in one invocation of its agent."""

    _agent: Invocation
    _offers: list[Any]
    _errors: Errors
    _tasks: BackgroundTasks | None = None
    _fixed: Offer | None = None
    _made: dict[int, tuple[object, Callee]] = attrs.Factory(dict)
    """The last turn's tools by the `id` of what they were made of, since a schema is costly."""

    async def offer(self) -> Offer:
        if self._fixed is not None:
            return self._fixed
        ctx = Context(self._agent)
        items: list[Any] = []
        for offer in self._offers:
            given = await call(offer, ctx) if callable(offer) else offer
            if not isinstance(given, Iterable) or isinstance(given, str):
                raise CompositionError(
                    f"A tool set's function must give a list of tools; got {given!r:.80}."
                )
            items += given
        self._made = {
            id(item): self._made.get(id(item)) or (item, callee_of(as_tool(item)))
            for item in items
            if not isinstance(item, str)
        }
        tools = [callee for _, callee in self._made.values()]
        tasks = self._tasks
        if tasks is not None:
            tasks.resume({each.spec.name: each for each in tools})
            if len(tasks) or any(each.is_background for each in tools):
                tools += tasks.tools
        by_name = _one_of_each_name(self._agent.stage.name, tools)
        shown = [t.spec for t in by_name.values() if t.when is None or await call(t.when, ctx)]
        instructions = [item for item in items if isinstance(item, str) and item]
        return Offer(by_name, tuple(shown), self._errors, instructions, tasks)


def _described(tools: Iterable[Tool]) -> list[dict[str, Any]]:
    described = []
    for tool in tools:
        callee = callee_of(tool)
        needs_approval = callee.approval if isinstance(callee.approval, bool) else "sometimes"
        details: dict[str, Any] = {
            "name": tool.name,
            "parameters": list(tool.parameters.get("properties", ())),
            "needs_approval": needs_approval,
        }
        if callee.is_background:
            details["background"] = True
        if isinstance(callee.source, Stage):
            details["stage"] = callee.source
        described.append({**details, **callee.details})
    return described


def _one_of_each_name(agent: str, tools: Sequence[Callee]) -> dict[str, Callee]:
    """A clash is the program's mistake, unless a server has added a tool. That is left out."""
    by_name = {each.spec.name: each for each in tools}
    if len(by_name) == len(tools):
        return by_name
    _refuse_duplicates(agent, "tool", [each.spec.name for each in tools if not each.arrival])
    first: dict[str, Callee] = {}
    for each in sorted(tools, key=lambda each: each.arrival):
        if first.setdefault(each.spec.name, each) is not each:
            _warn_once(
                "%r has a tool %r, so a server's new one is left out.", agent, each.spec.name
            )
    return {each.spec.name: each for each in tools if first[each.spec.name] is each}


def _refuse_duplicates(agent: str, what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise CompositionError(
                f"Duplicate {what} name {name!r} in {agent!r}: the model cannot tell them apart. "
                "Rename one, or leave it out."
            )
