"""What carries the SDK client's messages. `_stdio` and `_http` each have a way.

The SDK speaks the protocol, but its own transports do not keep our promises. Over stdio it leaves
a server's descendants running. Over HTTP it reads JSON of any size, keeps a cancelled request
open, and leaves async generators to the garbage collector.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import json
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, ClassVar

import anyio
import trio
from mcp import types
from mcp.shared.message import SessionMessage

from trio_agents import AgentError, Context
from trio_agents._convert import jsontext
from trio_agents._nursery import open_nursery, raise_first
from trio_agents.mcp._listing import usable_tools

LINGER_SECONDS = 1.0
"""How long a server gets to take our last messages, and to leave by itself."""
_MAX_BACKLOG = 1000
_MAX_WAITING = 100

_Notice = dict[str, Any]
_Queue = tuple[trio.MemorySendChannel[_Notice], trio.MemoryReceiveChannel[_Notice]]


class McpLink(abc.ABC):
    modes: ClassVar[tuple[str, ...]] = ("auto",)
    """The SDK's ways to greet a server, in the order to try them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._incoming, self._read = anyio.create_memory_object_stream[SessionMessage]()
        # With no bound, so that a cancelled call never waits to leave its notice.
        self._write, self._outgoing = anyio.create_memory_object_stream[SessionMessage](math.inf)
        self.loss = "closed the connection."
        """Why the SDK's stream of messages ended."""
        self.progress = ProgressRouter()
        self.changes = 0
        """How often the server has said that its list of tools has changed."""
        self.has_listed = False
        """Once it has, a later list does not repeat the warnings."""

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        """A transport, as the SDK's client takes one."""
        with self._incoming, self._read, self._write, self._outgoing:
            async with open_nursery() as nursery:
                await nursery.start(self._carry)
                yield self._read, self._write
                self._write.close()
                nursery.cancel_scope.relative_deadline = LINGER_SECONDS

    def error(self, what: str) -> AgentError:
        return AgentError(f"The MCP server {self._name} {what}")

    @abc.abstractmethod
    async def _carry(self, task_status: trio.TaskStatus[None]) -> None:
        """Move messages both ways, and say goodbye once ``_outgoing`` has ended."""

    def _decode(self, data: bytes) -> types.JSONRPCMessage | None:
        """The message in ``data``, if it is one."""
        try:
            fields = json.loads(data)  # which takes the NaN that servers in Python send
            match fields:
                case {"result": {"tools": list(entries)} as result} if "content" not in result:
                    result["tools"] = usable_tools(entries, self._name, warn=not self.has_listed)
            jsontext.check_depth(fields)
            return types.jsonrpc_message_adapter.validate_python(fields, by_name=False)
        except (ValueError, RecursionError):
            return None

    async def _deliver(self, message: types.JSONRPCMessage) -> None:
        match message:
            case types.JSONRPCNotification(method="notifications/progress", params=params):
                self.progress.take(params or {})
                return
            # Here, and not in the SDK's task, so that it is known before the result that follows.
            case types.JSONRPCNotification(method="notifications/tools/list_changed"):
                self.changes += 1
        backlog = self._outgoing.statistics().current_buffer_used
        if isinstance(message, types.JSONRPCRequest) and backlog > _MAX_BACKLOG:
            return  # it asks, but does not read the answers
        with contextlib.suppress(anyio.BrokenResourceError):  # the client has left
            await self._incoming.send(SessionMessage(message))


def encode(message: types.JSONRPCMessage) -> bytes:
    return jsontext.dumps(message.model_dump(by_alias=True, mode="json", exclude_unset=True))


class ProgressRouter:
    """A server's progress notices, as the `Progress` events of the call that they are about.

    The SDK's own callback gets a task for each notice. Those run in any order, may come after the
    result, and pile up behind a slow reader. Here each call has a short queue, which it empties
    before it returns.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._queues: dict[str, _Queue] = {}

    @contextlib.asynccontextmanager
    async def relayed_to(self, ctx: Context) -> AsyncIterator[str]:
        """Give a token for one call, and emit the notices that bear it."""
        token = f"progress-{next(self._numbers)}"
        send, receive = self._queues[token] = trio.open_memory_channel[_Notice](_MAX_WAITING)
        async with open_nursery() as nursery:
            nursery.start_soon(_relay, receive, ctx)
            try:
                yield token
            finally:
                del self._queues[token]
                send.close()

    def take(self, params: Mapping[str, Any]) -> None:
        """Queue a notice. This never waits, as other calls' answers come the same way."""
        token = params.get("progressToken")
        if not isinstance(token, str) or token not in self._queues:
            return
        send, receive = self._queues[token]
        if send.statistics().current_buffer_used == _MAX_WAITING:
            receive.receive_nowait()  # the oldest is the most out of date
        send.send_nowait({key: params.get(key) for key in ("progress", "total", "message")})


async def _relay(notices: trio.MemoryReceiveChannel[_Notice], ctx: Context) -> None:
    async for notice in notices:
        await ctx.emit(notice)


@contextlib.contextmanager
def ungrouped() -> Iterator[None]:
    """Undo the exception groups that the SDK's tasks put around a lone exception."""
    try:
        yield
    except BaseExceptionGroup as group:
        raise_first(_leaves(group))


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]
