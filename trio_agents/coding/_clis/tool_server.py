"""The run's tools, served to one launch of a CLI by the Model Context Protocol.

Every CLI that takes tools at all can start an MCP server and talk to it on stdin and stdout. So it
is told to start a *relay*: a few lines of Python that copy those to a port of ours on loopback, and
back. Unlike HTTP, that is a transport that every ACP agent must have, and no proxy comes between.

Any user of the machine can connect to the port. So a connection must begin with a secret, which is
new for each launch. It travels in the relay's environment, and never in an argument, which other
users could read. The port closes with the launch, and the calls that are under way are cancelled.
"""

from __future__ import annotations

import hmac
import secrets
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import attrs
import trio

from trio_agents import CompositionError, File
from trio_agents._agent.live_calls import LiveCalls, witnessed
from trio_agents._convert import jsontext
from trio_agents._nursery import open_nursery
from trio_agents._values.messages import Text, ToolCall, new_call_id
from trio_agents._values.requests import ToolSpec
from trio_agents.coding._clis.arguments import Relay
from trio_agents.coding._clis.dialect import JSON, NO_SUCH_METHOD
from trio_agents.coding._clis.fields import at, mapping
from trio_agents.models._shared.attachments import encoded
from trio_agents.models._shared.names import wire_name
from trio_agents.models._shared.schemas import plain
from trio_agents.processes._buffers import LineSplitter
from trio_agents.processes._launch import has_python

MAX_CONNECTIONS = 64
MAX_CALLS = 64
"""At once, on one connection. More wait their turn, as more connections do."""

_SECRET_SECONDS = 10
_PROGRESS_SECONDS = 15
_VARIABLE = "TRIO_AGENTS_TOOLS_TOKEN"
_RELAY = f"""
import os, socket, sys, threading
port, secret = os.environ['{_VARIABLE}'].split()
link = socket.create_connection(('127.0.0.1', int(port)))
link.sendall(secret.encode())
def send():
    while data := os.read(0, 65536):
        link.sendall(data)
    link.shutdown(socket.SHUT_WR)
threading.Thread(target=send, daemon=True).start()
while data := link.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""


@attrs.define(eq=False, repr=False)
class ToolServer:
    specs: Sequence[ToolSpec]
    max_line: int
    calls: LiveCalls
    was_asked: bool = False
    """Whether the CLI has listed the tools, or called one."""
    _secret: str = attrs.Factory(secrets.token_hex)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Relay]:
        """A block in which the tools can be called. What one of them raises ends it."""
        if not has_python():
            raise CompositionError(
                "A coding CLI reaches tools= through a Python interpreter, and a frozen or "
                "embedding application has none. Leave them out."
            )
        # Past any virtual environment, which a sandbox may hide.
        command = str(await trio.Path(sys.executable).resolve())
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        async with listener, open_nursery() as nursery:
            nursery.start_soon(self._accept, listener, nursery)
            port = listener.socket.getsockname()[1]
            names = [wire_name(spec.name) for spec in self.specs]
            yield Relay(command, ["-ISc", _RELAY], {_VARIABLE: f"{port} {self._secret}"}, names)
            nursery.cancel_scope.cancel()

    async def _accept(self, listener: trio.SocketListener, nursery: trio.Nursery) -> None:
        room = trio.Semaphore(MAX_CONNECTIONS)

        async def serve(stream: trio.SocketStream) -> None:
            async with stream:
                if await self._knows_secret(stream):
                    await _Caller(self, stream).serve()
            room.release()

        while True:
            await room.acquire()
            nursery.start_soon(serve, await listener.accept())

    async def _knows_secret(self, stream: trio.SocketStream) -> bool:
        secret, given = self._secret.encode(), b""
        with trio.move_on_after(_SECRET_SECONDS), suppress(trio.BrokenResourceError):
            while len(given) < len(secret):
                if not (chunk := await stream.receive_some(len(secret) - len(given))):
                    break
                given += chunk
        return hmac.compare_digest(given, secret)


@attrs.define(eq=False, repr=False)
class _Caller:
    _server: ToolServer
    _stream: trio.SocketStream
    _calls: dict[trio.CancelScope, object] = attrs.Factory(dict)
    """The id of the request for each."""
    _room: trio.Semaphore = attrs.Factory(lambda: trio.Semaphore(MAX_CALLS))
    _writing: trio.Lock = attrs.Factory(trio.Lock)

    async def serve(self) -> None:
        splitter = LineSplitter()
        async with open_nursery() as nursery:
            with suppress(trio.BrokenResourceError, ValueError):  # the latter if it is not JSON
                async for chunk in self._stream:
                    for line in filter(None, splitter.feed(bytes(chunk))):
                        await self._take(jsontext.loads(line.decode(errors="replace")), nursery)
                    if splitter.pending > self._server.max_line:
                        break
            for scope in self._calls:
                scope.cancel()

    async def _take(self, message: object, nursery: trio.Nursery) -> None:
        match message:
            case {"id": id, "method": "initialize"}:
                # What little we speak is the same in every version.
                hello = {"protocolVersion": at(message, "params", "protocolVersion")}
                hello["serverInfo"] = {"name": Relay.name, "version": "1"}
                await self._send(id=id, result=hello | {"capabilities": {"tools": {}}})
            case {"id": id, "method": "ping"}:
                await self._send(id=id, result={})
            case {"id": id, "method": "tools/list"}:
                self._server.was_asked = True
                await self._send(id=id, result={"tools": [*map(_listed, self._server.specs)]})
            case {"id": id, "method": "tools/call", "params": dict(params)}:
                await self._room.acquire()
                self._calls[scope := trio.CancelScope()] = id
                nursery.start_soon(self._call, id, params, scope)
            case {"id": id, "method": _}:
                await self._send(id=id, error=NO_SUCH_METHOD)
            case {"method": "notifications/cancelled", "params": {"requestId": id}}:
                for scope, its_id in self._calls.items():
                    if its_id == id:
                        scope.cancel()

    async def _call(self, id: object, params: JSON, withdrawn: trio.CancelScope) -> None:
        names = {wire_name(spec.name): spec.name for spec in self._server.specs}
        name, arguments = str(params.get("name")), params.get("arguments") or {}
        call = ToolCall(names.get(name, name), mapping(arguments), new_call_id())
        if not isinstance(arguments, dict):
            call = attrs.evolve(call, malformed="its arguments are not an object.")
        self._server.was_asked = True
        async with open_nursery() as nursery:
            if (token := at(params, "_meta", "progressToken")) is not None:
                nursery.start_soon(self._keep_alive, token)
            work = self._server.calls.run(call, withdrawn)
            result = await witnessed("called", call, work, withdrawn)
            nursery.cancel_scope.cancel()
        if not withdrawn.cancel_called:
            content = [*map(_block, result.parts)]
            await self._send(id=id, result={"content": content, "isError": result.is_error})
        del self._calls[withdrawn]
        self._room.release()

    async def _keep_alive(self, token: object) -> None:
        """Some CLIs give up on a silent call sooner than a person approves it."""
        progress = 0
        while True:
            await trio.sleep(_PROGRESS_SECONDS)
            progress += 1
            params = {"progressToken": token, "progress": progress}
            await self._send(method="notifications/progress", params=params)

    async def _send(self, **message: object) -> None:
        async with self._writing:
            with suppress(trio.BrokenResourceError):  # it has gone, as the reader will find
                await self._stream.send_all(jsontext.dumps({"jsonrpc": "2.0", **message}) + b"\n")


def _listed(spec: ToolSpec) -> JSON:
    schema = plain(spec.parameters)
    return {"name": wire_name(spec.name), "description": spec.description, "inputSchema": schema}


def _block(part: Text | File) -> JSON:
    if part.text is not None:
        return {"type": "text", "text": part.text}
    assert isinstance(part, File)
    if part.data is None:
        return {"type": "text", "text": f"A file of type {part.media_type}: {part.url}"}
    data = encoded(part)
    if part.media_type.startswith("image/"):
        return {"type": "image", "mimeType": part.media_type, "data": data}
    resource = {"uri": "attachment:///file", "mimeType": part.media_type, "blob": data}
    return {"type": "resource", "resource": resource}
