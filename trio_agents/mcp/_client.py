"""A server's tools, as ours."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import httpx2
import trio
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError

from trio_agents import AgentError, CompositionError, Context, ToolError
from trio_agents._agent.toolsets import ToolSet
from trio_agents._convert import jsontext
from trio_agents._nursery import open_nursery
from trio_agents._stages.callables import as_async
from trio_agents._stages.tool import Callee, Tool
from trio_agents._values import checks
from trio_agents._values.callbacks import check_callable
from trio_agents._values.requests import ToolSpec
from trio_agents.mcp._content import from_resource, from_result
from trio_agents.mcp._http import HttpLink
from trio_agents.mcp._link import McpLink, ungrouped
from trio_agents.mcp._stdio import StdioLink
from trio_agents.models._shared.names import short_digest, wire_name
from trio_agents.processes._launch import StrPath
from trio_agents.processes._sandbox import Sandbox, check_sandbox

_MAX_PAGES = 100
_MAX_TOOLS = 10_000
_MAX_INSTRUCTIONS = 20_000
_MAX_QUESTIONS = 16
_RELIST_SECONDS = 10
_LOOK_SECONDS = 2
_ARRIVALS = itertools.count(1)
_LOG = logging.getLogger("trio_agents.mcp")
_FORMS = types.ElicitationCapability(form=types.FormElicitationCapability())
_READ_RESOURCE = types.Tool(
    name="read_resource",
    description="Read one of this MCP server's resources. With no uri, list them.",
    input_schema={
        "type": "object",
        "properties": {
            "uri": {"type": "string"},
            "cursor": {"type": "string", "description": "A list's nextCursor, for its next page."},
        },
    },
)
# The last two are how the SDK reports an answer that breaks the protocol.
_SDK_ERRORS = (MCPError, ValueError, RuntimeError)


@contextlib.asynccontextmanager
async def connect(
    argv_or_url: Sequence[StrPath] | str,
    *,
    prefix: str = "",
    needs_approval: bool | Callable[[str, dict[str, Any]], object] = False,
    elicit: Callable[[str, dict[str, Any]], object] | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    sandbox: Sandbox | None = None,
    headers: Mapping[str, str] | None = None,
    auth: httpx2.Auth | None = None,
    start_timeout: float = 60,
    max_message: int = 32 << 20,
) -> AsyncIterator[ServerTools]:
    """Connect to an MCP server for the length of a block, and give its tools.

    The value is a list, with one more tool if the server has resources. An agent that is given it
    whole also gets the server's instructions, and follows changes to the server's tools.

    Cancelling a call tells the server, and does not wait for it. However the block is left, the
    server gets a second to take the last notices. Then a command is ended with all its
    descendants, as by `~trio_agents.processes.open_command`.

    What the server reports as an error goes to the model. If the server itself is lost, the call
    raises `CommandError` for a command, and `AgentError` for a URL; so does connecting. A tool
    that is listed wrongly is left out, with a warning on the logger ``trio_agents.mcp``.

    A name that providers refuse has its odd characters replaced, is cut to 64, and gets a digest of
    the original, so it is the same in every process. With no ``prefix``, ``read_resource`` gets a
    digest too. A new tool whose name the agent already has is left out, and a list that you have
    changed in place follows no changes. A command is first greeted with ``initialize``, since some
    older servers exit otherwise; if it refuses, it is started again and addressed in the newest
    way.

    Over HTTP or the newest protocol, a list that may change is read before each request. If that
    takes over 10 seconds, the old one stands. The last 64 KiB of a command's stderr is kept. A
    server's requests are ignored while 1,000 messages wait to be sent to it. Three redirects are
    followed, within the origin, and for a message only a 307 or a 308. An event stream is resumed
    after at most 30 seconds, and only while each attempt brings a new event.

    :param argv_or_url: A command as a list, to talk to over stdio, or a Streamable HTTP URL.
    :param prefix: Goes before each tool's name, to tell two servers' tools apart.
    :param needs_approval: ``True``, or a predicate on the server's own name for the tool and on
        the arguments, which only the server validates.
    :param elicit: Is given a server's question for the user, and the JSON Schema of an answer. It
        returns the answer as a dict, or ``None`` to decline. Without it, all are declined.
    :param env: For a command. Besides these it gets only ``PATH``, ``HOME`` and the few others
        that the SDK passes on.
    :param sandbox: For a command. It confines the server and all that the server starts.
    :param headers: For a URL. They are sent to no other origin.
    :param auth: For a URL. It signs each request, and may log in, as the SDK's ``BrowserAuth``
        does.
    :param start_timeout: The seconds that the server has to start and to list its tools. A
        first login counts towards them.
    :param max_message: The most bytes that one message from the server may have.
    """
    checks.seconds("connect(start_timeout=)", start_timeout)
    checks.whole_number("connect(max_message=)", max_message, least=1)
    checks.instance("connect(prefix=)", prefix, str, 'a string, or "" for none')
    if not isinstance(needs_approval, bool):
        check_callable("needs_approval=, unless it is True or False,", needs_approval)
    if elicit is not None:
        check_callable("elicit=", elicit, takes=["question", "schema"])
    if isinstance(argv_or_url, str):
        _refuse("a command, which is given as a list", cwd=cwd, env=env, sandbox=sandbox)
        connection = _Connection(lambda: HttpLink(argv_or_url, headers, auth, max_message), elicit)
    elif isinstance(argv_or_url, list | tuple) and argv_or_url:
        _refuse("a URL. Give a command its settings in env=", headers=headers, auth=auth)
        check_sandbox(sandbox)
        connection = _Connection(
            lambda: StdioLink(argv_or_url, cwd, env, sandbox, max_message), elicit
        )
    else:
        raise CompositionError(
            f"connect() takes a URL, or a command as a list; got {argv_or_url!r}."
        )

    def as_tool(remote: types.Tool) -> Tool:
        description = remote.description or remote.title or ""
        spec = ToolSpec(wire_name(prefix + remote.name), description, remote.input_schema)
        perform = functools.partial(connection.call, remote.name)
        if remote is _READ_RESOURCE:
            perform = functools.partial(connection.read_resource)
            if not prefix:  # two servers whose own tools do not clash must not clash over ours
                spec = attrs.evolve(spec, name=f"{spec.name}_{connection.digest}")
        rule: Any = needs_approval
        if callable(rule):
            rule = functools.partial(rule, remote.name)
        arrival = connection.arrivals.get(remote.name, 0)
        return Tool(Callee(spec, perform, approval=rule, arrival=arrival))

    async with open_nursery() as nursery:
        try:
            await nursery.start(connection.hold, start_timeout)
            yield ServerTools(connection, as_tool)
        finally:
            connection.ended.set()


class ServerTools(list[Tool]):
    """What `connect` gives."""

    def __init__(self, connection: _Connection, as_tool: Callable[[types.Tool], Tool]) -> None:
        super().__init__(map(as_tool, connection.listed))
        self._connection = connection
        self._as_tool = as_tool
        self._ours = list(self)

    @property
    def toolset(self) -> ToolSet:
        """These tools as they are at each turn, and the server's instructions."""
        return ToolSet("mcp", offer=self._offer, tools=self)

    async def _offer(self, ctx: Context) -> list[Tool | str]:
        # A list that the program has changed is its own choice, which a server may not add to.
        if await self._connection.relist() and self == self._ours:
            self[:] = self._ours = [self._as_tool(each) for each in self._connection.listed]
        return [*self, self._connection.instructions]


def _refuse(purpose: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise CompositionError(f"{name}= is for {purpose}.")


class _Connection:
    _client: Client

    def __init__(
        self, new_link: Callable[[], McpLink], elicit: Callable[..., object] | None
    ) -> None:
        self._elicit = elicit and as_async(elicit)
        self._questions = trio.CapacityLimiter(_MAX_QUESTIONS)
        self._tools: list[types.Tool] = []
        self.arrivals: dict[str, int] = {}
        """See `Callee.arrival`. It has only the latest list, or it could grow without end."""
        self._has_resources = False
        self._changes_seen = 0
        self.instructions = self.digest = ""
        self._new_link = new_link
        self._link = new_link()
        self.ended = trio.Event()

    async def hold(self, seconds: float, task_status: trio.TaskStatus[None]) -> None:
        """Keep the client in a task of its own, where it sees none of the block's exceptions."""
        try:
            with trio.move_on_after(seconds) as scope, ungrouped():
                async with contextlib.AsyncExitStack() as stack:
                    await self._greet(stack)
                    await self._look_around()
                    # From here it outlives its callers, to send their cancellation notices.
                    await trio.lowlevel.checkpoint_if_cancelled()
                    scope.shield = True
                    scope.deadline = math.inf
                    task_status.started()
                    await self.ended.wait()
        except _SDK_ERRORS as error:
            failure = self._loss(error) or self._link.error(f"could not be used: {error!s:.500}")
            raise failure from failure.__cause__
        if scope.cancelled_caught:
            raise self._link.error(
                f"did not start within {seconds:g} s. If it is only slow, raise start_timeout."
            )

    async def call(self, name: str, arguments: dict[str, Any], ctx: Context) -> object:
        with self._calling():
            async with self._link.progress.relayed_to(ctx) as token:
                meta: Any = {"progressToken": token}
                result = await self._client.call_tool(name, arguments, meta=meta)
        return from_result(result)

    async def read_resource(self, arguments: dict[str, Any], ctx: Context) -> object:
        with self._calling():
            if uri := arguments.get("uri"):
                return from_resource(await self._client.read_resource(uri))
            return await self._list_resources(arguments.get("cursor") or None)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            if self.ended.is_set():
                raise ConnectionClosedError(types.CONNECTION_CLOSED, "ended")
            yield
        except _SDK_ERRORS as error:
            failure = self._loss(error) or ToolError(f"The call failed: {error!s:.2000}")
            raise failure from failure.__cause__

    @property
    def listed(self) -> list[types.Tool]:
        if self._has_resources and all(tool.name != _READ_RESOURCE.name for tool in self._tools):
            return [*self._tools, _READ_RESOURCE]
        return self._tools

    async def relist(self) -> bool:
        """Read the list again if it may have changed, and say if it has. A failure leaves it."""
        declared = self._client.server_capabilities.tools if not self.ended.is_set() else None
        # Only an older server on a pipe tells us unasked. To the others we would have to hold a
        # stream open, whose notice might still come after the next request. So we ask each turn.
        tells = isinstance(self._link, StdioLink) and self._mode == "legacy"
        must_ask = declared is not None and declared.list_changed and not tells
        before, changes = self._tools, self._link.changes
        if must_ask or changes != self._changes_seen:
            try:
                with trio.fail_after(_RELIST_SECONDS), self._calling():
                    tools = await self._list_tools()
            except (AgentError, ToolError, trio.TooSlowError) as error:
                _LOG.warning("Could not list an MCP server's tools again: %r", error)
                return False
            places = {tool.name: at for at, tool in enumerate(before)}
            new = {tool.name: next(_ARRIVALS) for tool in tools if tool.name not in places}
            self.arrivals = {tool.name: self.arrivals.get(tool.name, 0) for tool in tools} | new
            # Their order is part of a provider's cached prefix.
            self._tools = sorted(tools, key=lambda tool: places.get(tool.name, math.inf))
            self._changes_seen = changes
        return self._tools != before

    async def _answer(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult:
        if self._elicit and params.mode != "url" and self._questions.available_tokens:
            try:
                async with self._questions:
                    answer = await self._elicit(params.message, dict(params.requested_schema))
                if answer is not None:
                    return types.ElicitResult(action="accept", content=answer)
            except Exception:  # which the SDK would send to the server, whatever it says
                _LOG.exception("elicit= failed. It must return a flat dict, or None to decline.")
                return types.ElicitResult(action="cancel")
        return types.ElicitResult(action="decline")

    async def _greet(self, stack: contextlib.AsyncExitStack) -> None:
        """Enter a client, in the first mode that the server does not refuse."""
        for mode in self._link.modes:
            # A result is for a model to read, so a server's own schema need not be run against it.
            client = Client(
                self._link.open(),
                mode=mode,
                cache=None,
                validate_tool_results=False,
                elicitation_callback=self._answer,
                elicitation_capabilities=_FORMS,
            )
            self._mode = mode
            try:
                with ungrouped():
                    self._client = await stack.enter_async_context(client)
                return
            except MCPError as error:
                if self._loss(error) or mode == self._link.modes[-1]:
                    raise
            self._link = self._new_link()

    async def _look_around(self) -> None:
        client = self._client
        self._changes_seen = self._link.changes
        self._tools = await self._list_tools()
        self._link.has_listed = True
        if client.server_capabilities.resources is not None:  # which many declare, and have none
            # One that is slow to list them has many, and its tools should not wait for that.
            with trio.move_on_after(_LOOK_SECONDS) as look, contextlib.suppress(*_SDK_ERRORS):
                self._has_resources = any((await self._list_resources(None)).values())
            self._has_resources |= look.cancelled_caught
        if client.server_capabilities.tools is None and not self._has_resources:
            raise self._link.error("offers no tools and no resources. Its prompts cannot be used.")
        self.instructions = jsontext.well_formed((client.instructions or "")[:_MAX_INSTRUCTIONS])
        name = client.server_info and client.server_info.name
        self.digest = short_digest(ascii([name, sorted(tool.name for tool in self._tools)]))[:4]

    async def _list_resources(self, cursor: str | None) -> dict[str, Any]:
        page = await self._client.list_resources(cursor=cursor)
        entries: list[types.Resource | types.ResourceTemplate] = [*page.resources]
        if cursor is None:
            with contextlib.suppress(MCPError):  # not every server knows of templates
                entries += (await self._client.list_resource_templates()).resource_templates
        fields = {"uri", "uri_template", "name", "description", "mime_type"}
        shown = [
            each.model_dump(mode="json", include=fields, exclude_none=True) for each in entries
        ]
        return {"resources": shown, "nextCursor": page.next_cursor}

    async def _list_tools(self) -> list[types.Tool]:
        if self._client.server_capabilities.tools is None:
            return []
        tools: dict[str, types.Tool] = {}
        cursor = None
        for _ in range(_MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            tools |= {tool.name: tool for tool in page.tools}
            if len(tools) > _MAX_TOOLS:
                break
            if not (cursor := page.next_cursor):
                return list(tools.values())
        raise self._link.error(
            f"lists more than {_MAX_TOOLS:,} tools, or more than {_MAX_PAGES} pages of them. "
            "Check that its last page has no nextCursor."
        )

    def _loss(self, error: Exception) -> AgentError | None:
        """What to raise, if ``error`` is the connection's failure and not the server's answer."""
        if self.ended.is_set():
            return self._link.error("is disconnected. Use its tools inside the connect() block.")
        if isinstance(error, ConnectionClosedError):
            return self._link.error(self._link.loss)
        cause = error.data if isinstance(error, MCPError) else None
        return cause if isinstance(cause, AgentError) else None
