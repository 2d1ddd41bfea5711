"""One HTTP request to a server of ours, and its response, over ASGI.

It is written on anyio, because a response runs on the server's own loop, be that asyncio or Trio.
A client that goes is no error: the work that is done for it is cancelled, and later writes do
nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

import anyio

from trio_agents._nursery import raise_first

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]

KEEP_ALIVE_SECONDS = 15.0
STALL_SECONDS = 60.0
"""A client that sends none of its request, or takes none of our response, for so long is gone."""
_PIECE = 256 << 10  # so that a slow client is not taken for a stalled one
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store",
    "x-accel-buffering": "no",  # or nginx holds the events back
    "x-content-type-options": "nosniff",
}


class AsgiClient:
    """The other end of one request."""

    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.has_started = False
        self.is_gone = False
        self._grace = 0.0
        self._telling = anyio.CancelScope()
        self._receive = receive
        self._send = send
        self._writing = anyio.Lock(fast_acquire=True)
        self._work = anyio.CancelScope()
        self._last_write = anyio.current_time()

    def header(self, name: str) -> str:
        values = [value for key, value in self.scope["headers"] if key.lower() == name.encode()]
        return b", ".join(values).decode("latin-1")

    def set_grace(self, seconds: float) -> None:
        """From now on, the work outlasts the client by so long."""
        if seconds != self._grace:
            self._grace = seconds
            if self.is_gone:
                self._lose()

    async def read(self, limit: int) -> bytes:
        """The request's body. It stops short once that is over ``limit``, or the client is gone."""
        body = bytearray()
        while len(body) <= limit:
            message: Message = {"type": "http.disconnect"}
            with anyio.move_on_after(STALL_SECONDS):
                message = await self._receive()
            self.is_gone = message["type"] == "http.disconnect"
            body += message.get("body", b"")
            if not message.get("more_body"):
                break
        return bytes(body)

    async def while_connected(
        self, job: Callable[[], Awaitable[object]], keep_alive: float = KEEP_ALIVE_SECONDS
    ) -> None:
        """Run ``job``, and cancel it if the client goes. Meanwhile, break a stream's silences.

        This can be done once, and what is left of the request's body is thrown away.
        """
        try:
            async with anyio.create_task_group() as helpers:
                helpers.start_soon(self._watch)
                helpers.start_soon(self._keep_alive, keep_alive)
                with self._work:
                    await job()
                helpers.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise_first(group.exceptions)

    async def respond(self, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        """Send a whole response."""
        about = {"content-length": str(len(body)), "x-content-type-options": "nosniff"}
        await self._start(status, {**about, **headers})
        await self.finish(b"" if self.scope["method"] == "HEAD" else body)

    async def start_stream(self, headers: Mapping[str, str], status: int = 200) -> None:
        """Begin a response of server-sent events."""
        given = {name.lower(): str(value) for name, value in headers.items()}
        await self._start(status, _STREAM_HEADERS | given)

    async def write(self, body: bytes) -> None:
        if not body:
            return
        async with self._writing:  # or a keep-alive could come in the middle of an event
            for at in range(0, len(body), _PIECE):
                await self._tell("body", body=body[at : at + _PIECE], more_body=True)

    async def finish(self, body: bytes = b"") -> None:
        await self.write(body[:-_PIECE])
        await self._tell("body", body=body[-_PIECE:], more_body=False)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._tell("start", status=status, headers=pairs)
        self.has_started = True

    async def _tell(self, kind: str, **fields: object) -> None:
        if self.is_gone and not self._grace:
            self._lose()
        elif not self.is_gone:
            # An `OSError` is some servers' way to say that the client has gone.
            with anyio.move_on_after(STALL_SECONDS) as self._telling, contextlib.suppress(OSError):
                await self._send({"type": f"http.response.{kind}", **fields})
                self._last_write = anyio.current_time()
                return
            self._lose()

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._lose()

    def _lose(self) -> None:
        self.is_gone = True
        self._telling.cancel()
        if self._grace:
            self._work.deadline = anyio.current_time() + self._grace
        else:
            self._work.cancel()

    async def _keep_alive(self, seconds: float) -> None:
        while not self.is_gone:
            left = self._last_write + seconds - anyio.current_time()
            if left > 0:
                await anyio.sleep(left)
            elif self.has_started:
                await self.write(b": keep-alive\n\n")
            else:
                await anyio.sleep(seconds)
