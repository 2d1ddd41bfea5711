"""Our responses as Quart's. Only `as_response` imports this.

Quart wants the status before it enters the body, and lets no block span the two. So the ASGI
response runs in a task beside the request's, which starts it and always waits for its end.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, Self

import anyio
import quart
import trio
from quart.wrappers.response import ResponseBody

from trio_agents._asgi import Message
from trio_agents.web._loops import shielded

_END_SECONDS = 60


class QuartAdapter(quart.Response):
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        super().__init__(_Body(app, quart.request.scope))
        self.headers.clear()
        self.timeout = None  # Quart would cut a reply after a minute
        quart.after_this_request(self._begin)

    def as_response(self) -> Self:
        return self

    async def _begin(self, response: Any) -> Any:
        if response is self:
            assert isinstance(self.response, _Body)
            start = await self.response.begin()
            self.status_code = start["status"]
            for name, value in start["headers"]:
                self.headers.setdefault(name.decode(), value.decode())
        return response


class _Body(ResponseBody):
    def __init__(self, app: Callable[..., Awaitable[None]], scope: Any) -> None:
        self._app = app
        self._scope = scope
        self._errors: list[Exception] = []

    async def begin(self) -> Message:
        """Give the start of the response."""
        self._gone, self._done = anyio.Event(), anyio.Event()
        self._sender, self._messages = anyio.create_memory_object_stream[Message]()
        if trio.lowlevel.in_trio_task():
            trio.lowlevel.spawn_system_task(self._run, context=contextvars.copy_context())
        else:
            self._task = asyncio.create_task(self._run())
        try:
            return await self._messages.receive()
        except BaseException:
            await self.__aexit__()
            raise

    async def _run(self) -> None:
        try:
            with self._sender:
                await self._app(self._scope, self._receive, self._send)
        except Exception as error:
            self._errors.append(error)
        finally:
            self._done.set()

    async def _receive(self) -> Message:
        await self._gone.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        with contextlib.suppress(anyio.BrokenResourceError):
            await self._sender.send(message)

    async def __aenter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return (await anext(self._messages))["body"]

    async def __aexit__(self, *_: object) -> None:
        self._gone.set()
        self._messages.close()
        await shielded(_END_SECONDS, self._done.wait())
        if self._errors:
            raise self._errors.pop()
