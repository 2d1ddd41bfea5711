"""`search_tools`: many tools, of which the model is shown only those that it has looked for."""

from __future__ import annotations

import math
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

import attrs

from trio_agents._agent.conversation import current_conversation
from trio_agents._agent.toolbox import Toolbox
from trio_agents._agent.toolsets import ToolSet, toolset
from trio_agents._run.context import Context, current_invocation
from trio_agents._stages.tool import Tool, callee_of, tool
from trio_agents._values.errors import ToolError
from trio_agents._values.requests import SearchSpec, ToolSpec

_MAX_QUERIES = 10
_MAX_FOUND = 5  # for each query
_WEIGHT_OF_A_NAME = 3
_STEM = 5  # so that "create" finds "creating"
_HUMP = "(?<=[a-z])(?=[A-Z])"
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = r"[^\W_\u3040-\u9fff]+|[^\W_]"  # slow to compile, so not on import


def search_tools(tools: Iterable[Callable[..., Any] | ToolSet]) -> ToolSet:
    """Put ``tools`` behind one tool, with which the model finds them by words and loads them.

    What is found stays loaded until the agent finishes, whatever is compacted, and in a later run
    if the search is still in the conversation. A tool that is not loaded cannot be called.
    A coding CLI takes its tools when it starts, so it is given them all.

    :param tools: Whatever an agent's ``tools`` may hold. Their names and descriptions are searched.
    """
    toolbox = Toolbox.of(tools, (), ())
    toolbox.check("search_tools()", None)
    search = callee_of(tool(_search, name="search_tools"))

    async def block(ctx: Context) -> AsyncIterator[object]:
        async def offer(agent: Context) -> list[Tool | str]:
            behind = await opened.offer()
            # The agent offers the tools for background tasks itself, once it has need of them.
            for_tasks = [] if behind.tasks is None else [t.spec for t in behind.tasks.tools]
            specs = tuple([spec for spec in behind.specs if spec not in for_tasks])
            if not getattr(getattr(agent.stage, "model", None), "takes_tools", True):
                return [*(Tool(behind.tools[each.name]) for each in specs), *behind.instructions]
            spec = SearchSpec(**attrs.asdict(search.spec, recurse=False), deferred=specs)
            # The search keeps nothing itself. Its result is read here before the next request, so
            # before anything can compact it, and a search that a hook turned down loads nothing.
            found = spec.found_in(current_conversation().state.continuation.messages).values()
            known = ctx.noted("loaded") or []
            loaded = list(dict.fromkeys([*known, *(name for names in found for name in names)]))
            if loaded != known:
                ctx.note("loaded", loaded)

            async def perform(arguments: Any, ctx: Context) -> str:
                return _search_in(specs, **search.by_name(arguments))

            ours = attrs.evolve(search, spec=spec, perform=perform)
            callees = [behind.tools[name] for name in loaded if name in behind.tools]
            return [*map(Tool, [ours, *callees]), *behind.instructions]

        invocation = current_invocation()
        assert invocation is not None
        async with toolbox.opened(invocation) as opened:
            yield offer

    known = [search]
    for each in toolbox.tools:
        for callee in map(callee_of, each.tools if isinstance(each, ToolSet) else [each]):
            known.append(attrs.evolve(callee, beside=None))  # our own toolbox enters that
    return toolset(block, name="search_tools", tools=map(Tool, known))


def _search(queries: list[str]) -> None:
    """Find more tools, and load them so that you can call them. There are many that you do not see.

    :param queries: For each thing that you need to do, a few words, or a tool's name. At most ten.
    """


def _search_in(specs: Sequence[ToolSpec], queries: list[str]) -> str:
    if len(queries) > _MAX_QUERIES:
        raise ToolError(f"Give at most {_MAX_QUERIES} queries at a time.")
    index = {spec.name: (_words(spec.name), _words(spec.description)) for spec in specs}
    names = dict.fromkeys(name for query in queries for name in _best(index, query))
    if not names:
        return "No tool was found. Try other words."
    return "\n".join([SearchSpec.FOUND, *names])


def _best(index: dict[str, tuple[set[str], set[str]]], query: str) -> list[str]:
    """The names of the best matches. A rare word counts for more, and so does one in a name."""
    if query.strip() in index:
        return [query.strip()]
    wanted = _words(query)
    having: dict[str, dict[str, int]] = {}
    for name, (in_name, in_description) in index.items():
        for word in wanted & (in_name | in_description):
            having.setdefault(word, {})[name] = _WEIGHT_OF_A_NAME if word in in_name else 1
    scores = dict.fromkeys(index, 0.0)
    for _, weights in sorted(having.items()):  # so that the sums round alike in every process
        for name, weight in weights.items():
            scores[name] += weight * math.log(1 + len(index) / len(weights))
    least = max(scores.values(), default=0) / 3
    ranked = sorted(scores, key=lambda name: -scores[name])
    return [name for name in ranked[:_MAX_FOUND] if scores[name] > least]


def _words(text: str) -> set[str]:
    words = re.findall(_WORD, re.sub(_HUMP, " ", text).casefold())
    return {word.removesuffix("s")[:_STEM] for word in words}
