"""Responses that own a run: what they all share, and `EventStream`.

A response runs on the server's own loop, so that ``send``, ``view`` and ``on_end`` do too. Under
asyncio only the run crosses to Trio.
"""

from __future__ import annotations

import abc
import contextlib
import logging
import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, TypeAlias

import attrs
import trio

from trio_agents import Session
from trio_agents._asgi import KEEP_ALIVE_SECONDS, AsgiClient, Message, Receive, Send
from trio_agents._convert import jsontext
from trio_agents._convert.jsonable import jsonable
from trio_agents._format import events
from trio_agents._format.snapshot import RunPaused
from trio_agents._values import checks
from trio_agents._values.callbacks import call, check_callable
from trio_agents._values.errors import CompositionError
from trio_agents.aio import _session as bridged
from trio_agents.web._loops import shielded
from trio_agents.web._screen import PageScreen, View, redact

Reader: TypeAlias = Session[Any] | bridged.Session[Any]
Last: TypeAlias = events.Completed | events.Failed | events.Paused

NO_STORE = {"cache-control": "no-store"}
_LOG = logging.getLogger("trio_agents.web")


class AsgiResponse(abc.ABC):
    @abc.abstractmethod
    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Respond, as an ASGI application does."""

    def as_response(self) -> Any:
        """This as the ``Response`` of Quart, in one of its requests, and otherwise of Starlette.

        Headers, cookies and background tasks that are added to it take effect.
        """
        # Either is the application's to install.
        if _is_in_quart():
            from trio_agents.web._quart import QuartAdapter

            return QuartAdapter(self)
        from trio_agents.web._starlette import Adapter

        return Adapter(self)

    def for_the_framework(self) -> Any:
        """Whatever the endpoint that is running can return."""
        return self.as_response() if _is_in_quart() or "fastapi" in sys.modules else self


def _is_in_quart() -> bool:
    return "quart" in sys.modules and bool(sys.modules["quart"].has_request_context())


@attrs.frozen
class Rejection(AsgiResponse):
    """As plain text, because the front ends make the body their error's message."""

    status: int
    reason: str

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        body = self.reason.encode(errors="replace")
        headers = {"content-type": "text/plain; charset=utf-8", **NO_STORE}
        await AsgiClient(scope, receive, send).respond(self.status, body, headers)


class JsonList(list[dict[str, Any]]):
    """FastAPI and Quart send a list as JSON. Starlette wants it to be an ASGI response."""

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        headers = {"content-type": "application/json", **NO_STORE}
        await AsgiClient(scope, receive, send).respond(200, jsontext.dumps(list(self)), headers)


@contextlib.asynccontextmanager
async def session_block(
    session: Session[Any], key: str | None = None, unlogged: tuple[type[Exception], ...] = ()
) -> AsyncIterator[Reader]:
    """Enter it on either loop. Its ending is for the caller to send, so it is not raised."""
    try:
        async with session if trio.lowlevel.in_trio_task() else bridged.bridge(session) as reader:
            yield reader
    except Exception as error:
        if not _is_ending(error, session.ending):
            raise
    finally:
        last = session.ending
        if isinstance(last, events.Failed) and not isinstance(last.error, unlogged):
            where = "" if key is None else f" under the key {key!r}"
            _LOG.error("The run of %r%s failed", last.agent, where, exc_info=last.error)


def _is_ending(error: Exception, last: Last | None) -> bool:
    if isinstance(last, events.Paused):
        return isinstance(error, RunPaused)
    return isinstance(last, events.Failed) and error is last.error


def data_line(data: object) -> bytes:
    """A server-sent event. JSON has no raw line break, so no text can start another."""
    return b"data: %s\n\n" % jsontext.dumps(data)


# A session's own events, as server-sent events.


_ON_END_SECONDS = 30
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\0[\t -~]*", re.ASCII)


def _native(session: Reader) -> Session[Any]:
    if isinstance(session, bridged.Session):
        return Session(bridged.producer_of(session))
    checks.instance("EventStream()", session, Session, "flow.session(x)")
    return session


@attrs.frozen(eq=False)
class EventStream(AsgiResponse):
    """An ASGI response that runs ``session``, and sends its events as server-sent events.

    It owns the session's block. When the client disconnects, or takes nothing for 60 seconds, the
    run is cancelled, and nothing of it is left when the response returns.
    A run's failure is logged, and not raised.

    The server may run on asyncio or on Trio. ``view`` and ``on_end`` run on the server's loop.

    :param session: Such as ``flow.session(x)``, not yet entered.
    :param view: Turns an event into the JSON data to send, or ``None`` to send nothing.
    :param inner: Whether to send the text, reasoning and calls of stages whose output is not the
        flow's, such as an agent that is a tool, or one before the last step.
    :param on_end: Is called once, however the response ends, when the run is over and before its
        last event is sent. It is given that event, or ``None`` if the run was cut short. It is
        shielded from cancellation for 30 seconds. If it raises, so does the response.
    :param keep_alive: After this many seconds of silence, a comment is sent.
    :param headers: Further headers of the response.
    """

    _session: Session[Any] = attrs.field(converter=_native)
    _view: View = attrs.field(default=redact, kw_only=True)
    _inner: bool = attrs.field(default=False, kw_only=True)
    _on_end: Callable[[Last | None], object] | None = attrs.field(default=None, kw_only=True)
    _keep_alive: float = attrs.field(default=KEEP_ALIVE_SECONDS, kw_only=True)
    _headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        check_callable("EventStream(view=)", self._view)
        check_callable("EventStream(on_end=)", self._on_end or self._view)
        checks.instance("inner=", self._inner, bool, "True or False")
        checks.seconds("EventStream(keep_alive=)", self._keep_alive)
        if not self._keep_alive:
            raise CompositionError("EventStream(keep_alive=) must be above 0. For none, give inf.")
        for name, value in self._headers.items():
            if not _HEADER.fullmatch(f"{name}\0{value}"):
                raise CompositionError(f"The header {name!r} must be one line of ASCII text.")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Respond, as an ASGI application does."""
        client = AsgiClient(scope, receive, send)
        screen = PageScreen(self._view, self._inner)

        async def encode(event: events.Event) -> bytes:
            data = await screen.show(event)
            return b"" if data is None else data_line(jsonable(data))

        async def run() -> None:
            async with session_block(self._session) as reader:
                await client.start_stream(self._headers)
                await client.write(b"id: 1\n\n")
                async for event in reader:
                    if isinstance(event, Last):
                        break  # it waits until the session's block has been left
                    await client.write(await encode(event))

        # An EventSource connects again when a stream ends, which must not repeat the run.
        is_back = bool(client.header("last-event-id"))
        if is_back or scope["method"] == "HEAD":
            await self._end()
            await client.start_stream(self._headers, 204 if is_back else 200)
            await client.finish()
            return
        try:
            await client.while_connected(run, self._keep_alive)
        finally:
            await self._end()
        last = self._session.ending
        if last is not None and not client.is_gone:
            await client.finish(await encode(last))

    async def _end(self) -> None:
        if self._on_end is not None:
            await shielded(_ON_END_SECONDS, call(self._on_end, self._session.ending))
