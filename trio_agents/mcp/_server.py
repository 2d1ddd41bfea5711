"""Stages, as a server's tools."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, final

import trio
from mcp import MCPError, types
from mcp.server import lowlevel
from mcp.server.stdio import stdio_server

from trio_agents import Budget, Context, Middleware, PendingCall, RunOptions, RunPaused
from trio_agents._convert.schema import is_object
from trio_agents._services.tasks import MUST_WAIT
from trio_agents._stages.stage import Stage, checked_options, node_of
from trio_agents._stages.tool import Tool, callee_of
from trio_agents._values.errors import AgentError, Blocked, CompositionError, ToolError
from trio_agents.mcp._content import to_error, to_result
from trio_agents.mcp._link import ungrouped
from trio_agents.models._shared.names import wire_name
from trio_agents.processes._buffers import LineSplitter

_MAX_REQUEST = 4 << 20  # as the SDK has it over HTTP
_LOG = logging.getLogger("trio_agents.mcp")


def server(
    *stages: Stage[Any, Any] | Tool,
    name: str = "trio_agents",
    budget: Budget | None = None,
    middleware: Iterable[Middleware] = (),
    approver: Callable[[PendingCall], object] | None = None,
) -> Server:
    """Offer each stage as a tool to MCP clients.

    Every call is a run of its own, with ``budget``, ``middleware`` and ``approver``. Cancelling
    the call cancels the run.

    :param stages: Give ``stage.as_tool(name=, description=)`` to choose what clients are told.
    :param name: What the server calls itself.
    """
    tools: dict[str, Tool] = {}
    for each in stages:
        tool = each.as_tool() if isinstance(each, Stage) else each
        if not (isinstance(tool, Tool) and isinstance(callee_of(tool).source, Stage)):
            raise CompositionError(
                f"server() takes stages, and got {each!r:.80}. Wrap a function: stage(function)."
            )
        if callee_of(tool).approval is not False:
            raise CompositionError(
                f"{tool.name!r} needs approval, which over MCP is the client's to ask for. "
                "Leave out needs_approval=."
            )
        if wire_name(tool.name) in tools:
            raise CompositionError(f"Duplicate tool name {tool.name!r}. Rename one with .named().")
        tools[wire_name(tool.name)] = tool
    if not tools:
        raise CompositionError("server() has nothing to offer. Give it at least one stage.")
    options = checked_options(budget=budget, middleware=middleware, approver=approver)
    return Server(name, tools, options)


@final
class Server:
    """Stages that are ready to be served. Get one from `server`."""

    def __init__(self, name: str, tools: dict[str, Tool], options: RunOptions) -> None:
        self._name, self._tools, self._options = name, tools, options

    async def serve_stdio(self) -> None:
        """Serve one client on stdin and stdout, until it closes stdin or this is cancelled.

        Either way, the runs in progress are cancelled and awaited. Meanwhile, whatever else is
        written to stdout goes to stderr.

        :raises AgentError: If a request is longer than 4 MiB.
        """
        sdk = self._sdk_server()
        stdin: Any = _lines_of_stdin()
        with ungrouped():
            async with aclosing(stdin), stdio_server(stdin) as (read, write):
                try:
                    await sdk.run(read, write, sdk.create_initialization_options())
                finally:
                    sys.stdout.flush()  # while it still leads to stderr

    def http_app(self, **options: Any) -> Any:
        """A Starlette application that serves Streamable HTTP at ``/mcp``. It needs its lifespan.

        It has no authentication, and by default refuses a ``Host`` other than loopback's.

        :param options: For the SDK's ``streamable_http_app``, such as ``transport_security``.
        """
        return self._sdk_server().streamable_http_app(**options)

    def _sdk_server(self) -> lowlevel.Server[Any]:
        return lowlevel.Server(self._name, on_list_tools=self._list, on_call_tool=self._call)

    async def _list(self, context: object, params: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=name, description=tool.description, input_schema=dict(tool.parameters))
            for name, tool in self._tools.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(
        self, context: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if (tool := self._tools.get(params.name)) is None:
            raise MCPError(
                types.INVALID_PARAMS,
                f"There is no tool called {params.name!r:.80}. The tools are: {list(self._tools)}.",
            )
        try:
            # The server may itself have been started inside a stage, whose run this must not join.
            with Context.outside():
                return to_result(await self._run(tool, params.arguments or {}))
        except ToolError as error:
            return to_error(str(error))
        except Blocked as blocked:
            return to_error(blocked.reason)
        except RunPaused as paused:
            names = ", ".join(call.name for call in paused.snapshot.pending)
            return to_error(
                f"{tool.name} stopped before {names}, which needs approval or an answer."
            )
        except Exception as error:
            _LOG.exception("The tool %r failed", tool.name)
            return to_error(
                f"{tool.name} failed with {type(error).__name__}. See the server's log."
            )

    async def _run(self, tool: Tool, arguments: dict[str, Any]) -> object:
        callee = callee_of(tool)
        converted = callee.convert(arguments)
        input = converted if is_object(node_of(callee.source).accepts) else converted["input"]
        token = MUST_WAIT.set(True)
        try:
            return (await callee.source.run(input, **self._options)).output
        finally:
            MUST_WAIT.reset(token)


async def _lines_of_stdin() -> AsyncGenerator[str]:
    """The SDK's own reader has no limit, and cannot be cancelled."""
    splitter = LineSplitter()
    # In a thread, because stdin may be a file or a console, which Trio cannot wait on.
    while chunk := await trio.to_thread.run_sync(os.read, 0, 1 << 16, abandon_on_cancel=True):
        for line in splitter.feed(chunk):
            yield line.decode(errors="replace")
        if splitter.pending > _MAX_REQUEST:
            raise AgentError(f"The client sent a request of more than {_MAX_REQUEST:,} bytes.")
    for line in splitter.flush():
        yield line.decode(errors="replace")
