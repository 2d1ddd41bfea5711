"""A flow as an A2A agent: the block that owns its tasks, its card, and the checks on a request.

A2A lets a task outlive the request that started it. So runs do not belong to requests, as they do
in `trio_agents.web`, but to the `serve` block.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from email.utils import formatdate
from typing import TYPE_CHECKING, Any

import attrs
import trio

from trio_agents import Budget, CompositionError, Middleware, PendingCall, aio
from trio_agents._asgi import AsgiClient, Message, Receive, Send
from trio_agents._extras import needs_extra
from trio_agents._http.server import parse_url
from trio_agents._stages.stage import Stage, checked_options, node_of
from trio_agents._values import checks
from trio_agents._values.callbacks import check_callable
from trio_agents._values.files import READ_BY_ALL
from trio_agents.a2a import _wire as wire
from trio_agents.a2a._parts import JSON_TYPE, takes_files

if TYPE_CHECKING:
    from trio_agents.store import Store


@contextlib.asynccontextmanager
async def serve(
    flow: Stage[Any, Any],
    *,
    url: str,
    store: Store | None = None,
    caller: Callable[[Message], object] | None = None,
    approvals: bool = False,
    budget: Budget | None = None,
    middleware: Iterable[Middleware] = (),
    approver: Callable[[PendingCall], object] | None = None,
) -> AsyncIterator[Callable[[Message, Receive, Send], Awaitable[None]]]:
    """Give an ASGI application that serves ``flow`` as an A2A agent, for the length of a block.

    Each task is a run of its own, with ``budget``, ``middleware`` and ``approver``. A failure goes
    to the logger ``trio_agents.a2a``. However the block is left, it waits until its runs have ended
    or paused. It needs the ``store`` extra.

    :param url: Where callers reach the application. It goes on the agent's card.
    :param store: Keeps the tasks and conversations, for every block that serves a flow of this
        name. Leaving then acts as for `~trio_agents.store.Store.serve`, and the next block goes on
        with the runs. By default they are kept in memory, and leaving cancels them.
    :param caller: Is given each request's ASGI scope, and returns who is calling, or ``None`` to
        refuse the request. It may be async. A caller sees only its own tasks and conversations.
        Without it, nothing is listed, and a task or a conversation is open to whoever has its id.
        A string, a whole number or a UUID is also the run's owner. With no ``store``, any other
        hashable value will do too.
    :param approvals: Whether a caller may decide the calls, and answer the questions, that its
        task has paused for.
    """
    checks.instance("serve()", flow, Stage, "a stage", "Wrap a function: stage(function).")
    parsed = parse_url(url)
    if parsed is None or parsed.userinfo:
        raise CompositionError(
            "serve(url=) takes the http:// or https:// URL that callers use. It is published, so "
            "it may not hold a password."
        )
    if caller is not None:
        check_callable("serve(caller=)", caller, takes=["scope"])
    checks.instance("serve(approvals=)", approvals, bool, "True or False")
    options = checked_options(budget=budget, middleware=middleware, approver=approver)
    with needs_extra("store", "a2a.serve()"):  # which `connect` does without
        from trio_agents.a2a._methods import RpcRequest
        from trio_agents.a2a._work import working
    async with working(flow, options, store, approvals, caller) as service:
        yield _Application(lambda client: RpcRequest(service, client).carry_out(), _card(flow, url))


def _card(flow: Stage[Any, Any], url: str) -> bytes:
    description = node_of(flow).description or f"The agent {flow.name}."
    modes = ["text/plain", JSON_TYPE]
    files = READ_BY_ALL if takes_files(node_of(flow).accepts) else ()
    interface = wire.Interface(url, wire.BINDING, wire.VERSION)
    skill = {"id": flow.name, "name": flow.name, "description": description, "tags": [flow.name]}
    card = {
        "name": flow.name,
        "description": description,
        "version": "1",
        "supportedInterfaces": [interface],
        "capabilities": {"streaming": True, "pushNotifications": False},
        "defaultInputModes": [*modes, *files],
        "defaultOutputModes": modes,
        "skills": [skill],
    }
    return wire.write(card)


@attrs.frozen(eq=False, repr=False)
class _Application:
    _carry_out: Callable[[AsgiClient], Awaitable[None]]
    _card: bytes
    _token: trio.lowlevel.TrioToken = attrs.Factory(trio.lowlevel.current_trio_token)
    _started: str = attrs.Factory(lambda: formatdate(usegmt=True))

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in "startup", "shutdown":  # the `serve` block does both
                await send({"type": f"{(await receive())['type']}.complete"})
        elif scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif not trio.lowlevel.in_trio_task():
            await aio.call(self, scope, aio.wrap(receive), aio.wrap(send))
        elif trio.lowlevel.current_trio_token() is not self._token:
            raise RuntimeError(
                "The web server runs in another loop than the a2a.serve() block. Start it inside "
                "the block. On asyncio, write: async with aio.enter(a2a.serve(...)) as app."
            )
        else:
            await self._route(AsgiClient(scope, receive, send))

    async def _route(self, client: AsgiClient) -> None:
        # Proxies and mounts change the start of the path, so only its end is looked at.
        method = client.scope["method"]
        if method in ("GET", "HEAD") and client.scope["path"].endswith(wire.CARD_PATH):
            headers = {
                "content-type": JSON_TYPE,
                "cache-control": "max-age=300",
                "etag": f'"{hashlib.sha256(self._card).hexdigest()[:16]}"',
                "last-modified": self._started,
            }
            await client.respond(200, self._card, headers)
        elif method != "POST":
            hint = wire.write({"error": f"Send JSON-RPC by POST, or get {wire.CARD_PATH}."})
            await client.respond(405, hint, {"content-type": JSON_TYPE, "allow": "POST"})
        else:
            await self._carry_out(client)
