"""A flow behind a chat front end, with its conversations in a store."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal
from uuid import UUID

import anyio
import attrs
import trio

from trio_agents import Middleware, RunOptions, Session, aio
from trio_agents._asgi import AsgiClient, Message, Receive, Send
from trio_agents._convert.jsonable import jsonable
from trio_agents._format import events
from trio_agents._format.snapshot import Snapshot, contents_of
from trio_agents._graph.node import Node
from trio_agents._stages.stage import Stage, checked_options, node_of, nodes_of
from trio_agents._values import checks
from trio_agents._values.budget import Budget
from trio_agents._values.callbacks import check_callable
from trio_agents._values.errors import CompositionError
from trio_agents.web._ag_ui import AgUi
from trio_agents.web._ai_sdk import AiSdk
from trio_agents.web._encoder import RUN_FAILED, RUN_STOPPED, Chunks, Encoder, new_id
from trio_agents.web._posts import ChatPost, NewMessage, Refused, Verdict, digest, read_body
from trio_agents.web._response import (
    AsgiResponse,
    absorbing_the_ending,
    data_line,
    reader_of,
    relay,
    shielded,
)
from trio_agents.web._screen import PageScreen, View, redact

if TYPE_CHECKING:
    from trio_agents.store import Bound, Store
    from trio_agents.store._binding import Binding
    from trio_agents.store._turns import Stamp

BUSY_SECONDS = 1.0
"""How long a post waits for a thread's run. Its page may have left, and the news be on its way."""
STOPPING_SECONDS = 30.0
"""How long it waits for a run that this process is known to be stopping."""
_POLL_SECONDS = 0.05
_COPY_POLL_SECONDS = 0.25
_FAREWELL_SECONDS = 1.0
_PROTOCOLS: dict[str, type[Encoder]] = {"ai-sdk": AiSdk, "ag-ui": AgUi}
_LIVE: weakref.WeakKeyDictionary[Store, weakref.WeakSet[Chat]] = weakref.WeakKeyDictionary()
_FORM = (
    "Post the body as application/json. Another site's page can send any other kind in the "
    "user's name."
)


class Chat:
    """Serves ``flow`` to a front end that speaks the AI SDK's protocol or AG-UI.

    Each conversation is kept in ``store``, under its user and the id that the page gave it. Of a
    request only the new message and its inline files are believed. A post that comes twice gets the
    same reply, regenerating keeps what tools have done, and only an edit starts its turn over.

    :param name: The first part of each thread's key. Chats of different flows on one store need
        different names, or `CompositionError` is raised.
    :param approvals: Whether the page's user may approve and deny calls, and answer yes-or-no
        questions. Otherwise only the server can, through `thread`.
    :param view: As for `EventStream`: it turns an event into a dict like that of `redact`, or into
        ``None``. The page is told only what is in the dict.
    :param inner: As for `EventStream`.
    :param budget: With ``middleware``, as for `Stage.run`. It binds each message's run.
    """

    def __init__(
        self,
        flow: Stage[Any, Any],
        store: Store,
        *,
        protocol: Literal["ai-sdk", "ag-ui"] = "ai-sdk",
        name: str = "chat",
        approvals: bool = False,
        view: View = redact,
        inner: bool = False,
        budget: Budget | None = None,
        middleware: Iterable[Middleware] = (),
    ) -> None:
        from trio_agents.store import Store  # it needs an extra, which EventStream does not

        [node] = nodes_of("Chat()", [flow])
        if not (node.converses or any(each.is_forgetful for each in node.walk())):
            raise CompositionError(
                f"{flow!r} holds no conversation, so the chat would forget every turn. Say which "
                "agent a function talks through, with @stage(conversation=agent), or that it "
                "needs none, with @stage(conversation=None)."
            )
        checks.instance("Chat()", store, Store, 'a Store("chats.db")')
        if protocol not in _PROTOCOLS:
            raise CompositionError(f'protocol= is "ai-sdk" or "ag-ui"; got {protocol!r:.80}.')
        checks.instance("approvals=", approvals, bool, "True or False")
        check_callable("Chat(view=)", view, takes=["event"])
        checks.instance("inner=", inner, bool, "True or False")
        if not isinstance(name, str) or not name:
            raise CompositionError(f"name= is a string that is not empty; got {name!r:.80}.")
        self._name = name
        self._inner = inner
        self._flow = flow
        self._store = store
        self._protocol = _PROTOCOLS[protocol]
        self._approvals = approvals
        self._view = view
        self._options = checked_options(budget=budget, middleware=middleware)
        self._stopping: set[str] = set()
        self._claim_name()

    def respond(self, body: object, *, user: str | int | UUID) -> AsgiResponse:
        """The ASGI response to a post. In FastAPI, return its ``as_response()``.

        Nothing happens until it is sent. It owns the run, as an `EventStream` does. A body that
        is invalid or too large gets a 4xx with the reason, and a thread that is busy a 409.

        :param body: The request's bytes, or the JSON data in them.
        :param user: Who has signed in, and so the run's owner. Never take this from the body.
        """
        _check_user(user)
        try:
            post = self._protocol.read(read_body(body))
        except Refused as refused:
            reason = str(refused)
            if refused.status == 400:
                reason += f"\nA new message is posted as: {self._protocol.example}"
            return _RefusedPost(refused.status, reason)
        return _ChatResponse(self, self._bind(user, post.thread), post)

    def thread(self, user: str | int | UUID, id: str | int | UUID) -> Bound[Any, Any]:
        """That user's conversation in the store, to read, decide on, go on with or delete.

        Its runs have this chat's middleware, and by default its budget. Its key is the JSON text of
        ``[name, str(user), str(id)]``.
        """
        _check_user(user)
        from trio_agents.store import Bound

        return Bound(self._bind(user, str(id)))

    def _claim_name(self) -> None:
        live = _LIVE.setdefault(self._store, weakref.WeakSet())
        ours = _names_in(node_of(self._flow))

        def rivals() -> list[list[str]]:
            theirs = [_names_in(node_of(chat._flow)) for chat in live if chat._name == self._name]
            return [names for names in theirs if names != ours]

        if rivals():
            gc.collect()  # a chat that was dropped may linger in a cycle
        for names in rivals():
            raise CompositionError(
                f"This store already has a Chat named {self._name!r}, of {', '.join(names)}, and "
                "each would read the other's conversations. Give this one a name of its own: "
                f"Chat(..., name={ours[-1]!r}). The threads stored so far stay with the other."
            )
        live.add(self)

    def _bind(self, user: str | int | UUID, thread: str) -> Binding:
        from trio_agents.store._bound import binding_of

        key = json.dumps([self._name, str(user), thread], ensure_ascii=False)
        options: RunOptions = {**self._options, "owner": user}
        return binding_of(self._store.bind(self._flow, key)).with_defaults(**options)

    def _decide(self, verdicts: Iterable[Verdict], stored: Snapshot | None) -> Snapshot:
        """Called under the thread's lease, so that of two equal posts only one finds the pause."""
        if stored is None:
            raise Refused(409, "No call is waiting for a decision in this conversation.")
        by_id = {verdict.id: verdict for verdict in verdicts}
        undecided = [by_id[call.id] for call in stored.pending if call.id in by_id]
        if undecided and not self._approvals:
            raise Refused(403, "This call is not yours to decide. It is still waiting.")
        for call in (each for each in stored.pending if each.is_question):
            is_yes_or_no = call.arguments["schema"] == {"type": "boolean"}
            if call.id in by_id and by_id[call.id].approved and not is_yes_or_no:
                raise Refused(403, "Only the server can answer this question. It is still waiting.")
        decided_on_server = (
            not stored.pending and by_id.keys() & contents_of(stored).decisions.keys()
        )
        if not undecided and not decided_on_server:
            raise Refused(409, "That call is not waiting for a decision.")
        for verdict in undecided:
            if verdict.approved:
                stored = stored.approve(verdict.id)
            else:
                stored = stored.deny(verdict.id, verdict.reason)
        return stored


def _check_user(user: object) -> None:
    if not isinstance(user, str | int | UUID) or isinstance(user, bool) or user == "":
        raise CompositionError(
            f"user= takes the signed-in user's id: a str, an int or a UUID; got {user!r:.80}."
        )


def _names_in(flow: Node) -> list[str]:
    """Its name, or its parts' if it has none of its own, as a ``timeout`` has not."""
    if not flow.is_unnamed:
        return [flow.name]
    return [name for part in flow.parts for name in _names_in(part)]


def _as_order(post: ChatPost) -> tuple[object, str | None, Stamp]:
    """Its input, its turn's label and its stamp."""
    from trio_agents.store._turns import Stamp

    action = post.action
    if not isinstance(action, NewMessage):
        # A call is decided once, so the same decision is a copy in whatever post it comes.
        return None, None, Stamp(digest(*sorted((each.id, each.approved) for each in action)))
    content = action.digest()
    id = post.origin and digest(post.origin, action.id, content)
    return action.input, action.id, Stamp(id, content, post.regenerates, post.recurs)


def _could_be_forged(client: AsgiClient) -> bool:
    """Whether a browser sent it, and would have done so for another site without asking us."""
    is_json = client.header("content-type").lower().startswith("application/json")
    is_own = client.header("sec-fetch-site") == "same-origin"
    return bool(client.header("origin")) and not is_json and not is_own


@attrs.frozen
class _RefusedPost(AsgiResponse):
    status: int
    reason: str

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        # As plain text, because the front ends make the body their error's message.
        headers = {"content-type": "text/plain; charset=utf-8"}
        body = self.reason.encode(errors="replace")
        await AsgiClient(scope, receive, send).respond(self.status, body, headers)


class _ChatResponse(AsgiResponse):
    def __init__(self, chat: Chat, thread: Binding, post: ChatPost) -> None:
        self._chat = chat
        self._thread = thread
        self._post = post
        self._encoder = chat._protocol(post)
        self._screen = PageScreen(chat._view, chat._inner)
        self._has_begun = False
        self._last: events.Event | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        from trio_agents.store._turns import Replaced

        client = AsgiClient(scope, receive, send)
        try:
            if _could_be_forged(client):
                raise Refused(415, _FORM)
            await client.while_connected(lambda: self._run_when_free(client))
            if self._last is None:
                return  # the client has gone
            ending = await self._encode(self._last)
        except (Refused, Replaced) as error:
            if client.has_started:  # it was a copy, and waited
                await self._fail(client, str(error))
            else:
                status = error.status if isinstance(error, Refused) else 409
                await _RefusedPost(status, str(error))(scope, receive, send)
        except BaseException as error:
            # The front ends take a stream that just stops for a whole reply, so say that it is not.
            if client.has_started and not isinstance(error, GeneratorExit):
                message = RUN_FAILED if isinstance(error, Exception) else RUN_STOPPED
                with contextlib.suppress(Exception):  # `error` is the one to raise
                    await shielded(_FAREWELL_SECONDS, self._fail(client, message))
            raise
        else:
            await client.finish(ending + self._encoder.trailer)

    async def _run_when_free(self, client: AsgiClient) -> None:
        from trio_agents.store import Busy

        start = anyio.current_time()
        while True:
            # Before the attempt, or a run that ends just after it would leave no sign of itself.
            patience = BUSY_SECONDS
            if self._thread.key in self._chat._stopping:
                patience = STOPPING_SECONDS
            is_last_attempt = anyio.current_time() - start >= patience
            try:
                return await self._run(client)
            except Busy:
                if self._has_begun:
                    raise
            if is_last_attempt and not client.has_started:
                if not await self._is_a_copy():
                    raise Refused(409, "This conversation is busy. Wait for its reply, or stop it.")
                # A copy waits for the first, however long. Once started, it is kept alive.
                await self._start(client)
            await anyio.sleep(_COPY_POLL_SECONDS if client.has_started else _POLL_SECONDS)

    async def _is_a_copy(self) -> bool:
        if trio.lowlevel.in_trio_task():
            return await self._thread.has_had(*_as_order(self._post))
        return await aio.call(self._is_a_copy)

    async def _start(self, client: AsgiClient) -> None:
        if not client.has_started:
            await client.start_stream(self._encoder.headers)
            await client.write(_lines(self._encoder.start()))

    async def _run(self, client: AsgiClient) -> None:
        stopping = self._chat._stopping
        input, turn, stamp = _as_order(self._post)
        if isinstance(self._post.action, NewMessage):
            stored = self._thread.stored_run(input, {}, stamp=stamp, turn=turn or new_id())
        else:
            decide = functools.partial(self._chat._decide, self._post.action)
            stored = self._thread.stored_run(None, {}, stamp=stamp, decide=decide)
        session = Session[Any](stored)
        with absorbing_the_ending(session), contextlib.ExitStack() as afterwards:
            async with reader_of(session) as reader:
                try:
                    self._has_begun = True
                    self._encoder.is_repeat = stored.is_repeat
                    await self._start(client)
                    await client.write(_lines(self._encoder.close_questions()))
                    await relay(reader, client, self._encode)
                finally:
                    stopping.add(self._thread.key)
                    afterwards.callback(stopping.discard, self._thread.key)
        self._last = session.ending

    async def _encode(self, event: events.Event) -> bytes:
        shown = await self._screen.show(event)
        if not isinstance(shown, Mapping | None):
            raise CompositionError(
                f"Chat(view=) returned {shown!r:.80}. Return a dict like redact(event), or None."
            )
        if self._chat._view is not redact:
            shown = jsonable(shown)
        said = b""
        answer = event.output if isinstance(event, events.Completed) else None
        if shown and isinstance(answer, str) and self._screen.streamed(answer) is None:
            # A function or `catch` made it, or its tokens were hidden.
            token = events.Token(event.agent, event.path, answer)
            said = _lines(self._encoder.feed(token, {"text": shown.get("output")}))
        return said + _lines(self._encoder.feed(event, shown))

    async def _fail(self, client: AsgiClient, message: str) -> None:
        await client.finish(_lines(self._encoder.fail(message)) + self._encoder.trailer)


def _lines(chunks: Chunks) -> bytes:
    return b"".join(map(data_line, chunks))
