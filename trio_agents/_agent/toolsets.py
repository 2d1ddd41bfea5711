"""Tool sets: tools that hold a resource, or that change from turn to turn."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs
import trio

from trio_agents._nursery import raise_first
from trio_agents._run.context import CURRENT, Context
from trio_agents._run.invocation import Invocation
from trio_agents._stages.stage import Stage
from trio_agents._stages.tool import Tool, tool
from trio_agents._values.callbacks import name_for
from trio_agents._values.errors import AgentError, CompositionError
from trio_agents._values.usage import Usage


def as_tools(tools: Iterable[Callable[..., Any]]) -> tuple[Tool, ...]:
    return tuple(map(as_tool, listed(tools)))


def listed(tools: Iterable[Any]) -> Iterable[Any]:
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise CompositionError(f"tools= takes a list of functions; got {tools!r:.80}.")
    return tools


def as_tool(function: Callable[..., Any]) -> Tool:
    if isinstance(function, Tool):
        return function
    if isinstance(function, Stage):
        return function.as_tool()
    if isinstance(function, ToolSet):
        raise CompositionError(f"{function!r} is not one tool. Put it in the agent's own tools=.")
    return tool(function)


@attrs.frozen(eq=False, repr=False, slots=False)
class ToolSet:
    """What `toolset` makes. It has a ``block`` that yields an offer, or else just an ``offer``.

    An *offer* is a list of tools and instructions, or a function of the `Context` that gives one.
    """

    name: str
    block: Callable[[Context], AbstractAsyncContextManager[Any]] | None = None
    offer: Any = ()
    tools: tuple[Tool, ...] = attrs.field(default=(), converter=as_tools)
    """Those that are known before it is entered."""
    details: Mapping[str, Any] = attrs.Factory(dict)

    def __repr__(self) -> str:
        return f"<ToolSet {self.name!r}>"


def toolset(
    function: Callable[[Context], AsyncIterator[Any]] | Callable[[], AsyncIterator[Any]],
    /,
    *,
    name: str | None = None,
    tools: Iterable[Callable[..., Any]] = (),
    details: Mapping[str, Any] | None = None,
) -> ToolSet:
    """Make a block, for an agent's ``tools``, of an async generator that may take a `Context`.

    The agent enters it when it starts, and again on resuming, and leaves it when it ends or pauses.
    It yields once: a list of tools, in which a string is added to the instructions. The list is
    read before each request. It may instead yield a function of the `Context` that gives the list.

    The block sees the agent's error or cancellation, and cannot absorb it. A stage that it calls is
    a child of the agent.

    :param tools: Those that are known in advance, for `Stage.describe` and ``tool_choice``.
    :param details: What else `Stage.describe` says of it.
    """
    if not inspect.isasyncgenfunction(function):
        raise CompositionError(
            f"@toolset takes an `async def` that yields its tools; got {function!r:.80}. It runs "
            "on Trio: put @aio.wrap on the functions that it calls and yields, and not on it."
        )
    block = contextlib.asynccontextmanager(function)
    takes_context = bool(inspect.signature(function).parameters)
    return ToolSet(
        name or name_for(function),
        block if takes_context else lambda ctx: block(),
        tools=tools,
        details=details or {},
    )


class Block(Invocation):
    """What runs for an agent across its turns. To a reader it is the agent itself.

    It has a record of its own, so that its calls are replayed whichever turn the agent resumes in.
    """

    def __init__(self, above: Invocation, name: str) -> None:
        super().__init__(above.stage, above.record.child(f"{BLOCK}{name}", above.stage), above, "")
        self.known_path = above.path

    def segment_for(self, name: str) -> str:
        return self.agent.segment_for(name)

    @property
    def usage(self) -> Usage:
        return self.agent.usage

    @contextlib.asynccontextmanager
    async def holding(self, manager: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
        """Enter ``manager`` as this invocation, and run the body as the agent.

        What the body raises comes out as it went in, though ``manager`` sees it on the way.
        """
        errors: list[BaseException] = []
        try:
            async with self, manager as value:
                with self.work.beside_parent():
                    token = CURRENT.set(self.parent)
                    try:
                        yield value
                        return
                    except Exception as error:
                        errors.append(error)
                        raise
                    finally:
                        CURRENT.reset(token)
        except BaseExceptionGroup as group:
            # Its nursery has wrapped the body's error, which `retry` has to recognise.
            if not errors or not _holds_only(group, errors[0]):
                raise
        if errors:
            raise_first([errors.pop()])
        await trio.lowlevel.checkpoint_if_cancelled()  # it may have swallowed somebody else's
        raise AgentError(
            "A tool set has cancelled the agent. Put no cancel scope around its `yield`: to limit "
            "the agent's time, use .timeout()."
        )


def _holds_only(group: BaseException, error: BaseException) -> bool:
    if group is not error and isinstance(group, BaseExceptionGroup):
        return all(_holds_only(member, error) for member in group.exceptions)
    return group is error


BLOCK = "#block:"
"""Starts the key of a `Block`'s record."""
TASKS = f"{BLOCK}tasks"
"""The key of the record under which an agent keeps its background tasks."""
