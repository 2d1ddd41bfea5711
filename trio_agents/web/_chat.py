"""A flow behind a chat front end, with its conversations in a store."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from uuid import UUID

import attrs

from trio_agents import Middleware, RunOptions
from trio_agents._convert import jsontext
from trio_agents._graph.node import Node
from trio_agents._stages.stage import Stage, checked_options, node_of, nodes_of
from trio_agents._values import checks
from trio_agents._values.budget import Budget
from trio_agents._values.callbacks import check_callable
from trio_agents._values.errors import CompositionError
from trio_agents.web._ag_ui import AgUi
from trio_agents.web._ai_sdk import AiSdk
from trio_agents.web._loops import entered, on_trio
from trio_agents.web._posts import ChatPost, Refused, new_id, read_body
from trio_agents.web._response import JsonList, Rejection
from trio_agents.web._screen import View, redact
from trio_agents.web._steps import Speller

# The store needs an extra, which EventStream does not. So what uses it is imported late.
if TYPE_CHECKING:
    from trio_agents.store import Bound, Store
    from trio_agents.store._binding import Binding
    from trio_agents.store._chat_worker import ChatWorker

Id: TypeAlias = str | int | UUID

_MAX_PAGE = 1000
_PROTOCOLS: dict[str, type[Speller]] = {"ai-sdk": AiSdk, "ag-ui": AgUi}
_LIVE: weakref.WeakKeyDictionary[Store, weakref.WeakSet[Chat]] = weakref.WeakKeyDictionary()


class Chat:
    """Serves ``flow`` to a front end that speaks the AI SDK's protocol or AG-UI.

    Each conversation is kept in ``store``, under its user and the id that the page gave it. Of a
    request only the new message and its inline files are believed. A post that comes twice gets the
    same reply, regenerating keeps what tools have done, and only an edit starts its turn over.

    Each method works on asyncio and on Trio. What `respond`, `watch`, `history` and `threads` give
    can be returned from an endpoint of FastAPI, Starlette or Quart. ``user`` is always who has
    signed in: never take it from the request's body or address.

    :param name: The first part of each thread's key. Chats of different flows on one store need
        different names, or `CompositionError` is raised.
    :param earlier: Former versions of the flow, for the runs that they have left unfinished.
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
        earlier: Iterable[Stage[Any, Any]] = (),
        approvals: bool = False,
        view: View = redact,
        inner: bool = False,
        budget: Budget | None = None,
        middleware: Iterable[Middleware] = (),
    ) -> None:
        from trio_agents.store import Store
        from trio_agents.web._teller import PageTeller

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
        self._flow = flow
        self._store = store
        self._protocol = _PROTOCOLS[protocol]
        older = [nodes_of("Chat(earlier=)", [each])[0] for each in earlier]
        self._teller = functools.partial(PageTeller, node, older, view, inner, approvals)
        self._worker: ChatWorker | None = None
        self._options = checked_options(budget=budget, middleware=middleware)
        self._stopping: set[str] = set()
        self._claim_name()

    @contextlib.asynccontextmanager
    async def serve(
        self, *, linger: float | None = 30, limit: int = 100, drain: float = 20
    ) -> AsyncIterator[None]:
        """A block that owns the replies, so that they outlive their requests.

        Hold it open for the application's lifespan. Leaving it is like leaving `Store.serve`: the
        replies that are not done by then go on in another process.

        :param linger: A reply that a post has started is stopped when nobody has watched it for so
            many seconds. With ``None`` it finishes, unless a new post stops it.
        :param limit: How many replies it works on at once. Others wait.
        :param drain: How many seconds it gives them, when it is left, to come to a pause.
        """
        from trio_agents.store._chat_worker import ChatWorker

        if linger is not None:
            checks.seconds("serve(linger=)", linger)
        if self._worker is not None:
            raise CompositionError("This Chat is being served already. One block is enough.")
        self._worker = ChatWorker(self._bind_key("", self._options), linger, limit, drain)
        try:
            async with entered(self._worker.open()):
                yield
        finally:
            self._worker = None

    def respond(self, body: object, *, user: Id) -> Any:
        """The response to a post. Nothing happens until it is sent.

        Inside `serve` it only watches the reply. Outside, it owns the run, as an `EventStream`
        does. A body that is invalid or too large gets a 4xx with the reason, and a thread that is
        busy a 409.

        :param body: The request's bytes, or the JSON data in them.
        """
        from trio_agents.web._replies import OwningPost, ServedPost

        _check_user(user)
        try:
            post = self._protocol.read(read_body(body))
        except Refused as refused:
            reason = str(refused)
            if refused.status == 400:
                reason += f"\nA new message is posted as: {self._protocol.example}"
            return Rejection(refused.status, reason).for_the_framework()
        terms = self._bind(user, post.thread), self._protocol, post
        if self._worker is None:
            return OwningPost(*terms, self._stopping).for_the_framework()
        return ServedPost(*terms, self._worker).for_the_framework()

    def watch(self, user: Id, id: Id, *, run_id: str | None = None) -> Any:
        """The response for a page that resumes: the reply under way, from its start, or else a 204.

        A reply that has ended is given once more for each page that is known to lack its end.

        :param run_id: As for `stop`. Any other reply then gives a 204.
        """
        from trio_agents.web._replies import Resumption

        post = ChatPost(str(id), (), run_id or new_id())
        return Resumption(self._bind(user, id), self._protocol, post, run_id).for_the_framework()

    async def stop(self, user: Id, id: Id, *, run_id: str | None = None) -> None:
        """Stop the thread's reply, in whichever process, and return once all of it has ended.

        Its batch jobs are cancelled, as by `Bound.stop`.

        :param run_id: The reply's id, so that a late stop spares a newer one. It is the id of the
            assistant's message in the AI SDK, and the ``runId`` in AG-UI.
        """
        from trio_agents.web._history import stop

        await on_trio(stop, self._bind(user, id), run_id)

    async def history(
        self, user: Id, id: Id, *, before: str | Mapping[str, Any] | None = None, limit: int = 50
    ) -> list[dict[str, Any]]:
        """The thread's last messages, oldest first, as the protocol's client takes them.

        They are what the page was sent, as far as that has been stored. An unknown thread has none.

        :param before: The first message of a page, or its id, for those before it.
        :param limit: Half of this is how many turns it gives. A turn is a message and its reply.
            It gives at most 500.
        """
        from trio_agents.web._history import messages_in, read_turns

        terms = self._bind(user, id), _place_in(before, "id"), max(_page_size(limit) // 2, 1)
        turns = await on_trio(read_turns, *terms, notes=True)
        return JsonList(jsontext.well_formed(messages_in(turns, self._protocol)))

    async def threads(
        self, user: Id, *, before: str | Mapping[str, Any] | None = None, limit: int = 50
    ) -> list[dict[str, Any]]:
        """The user's threads, newest first, with ``id``, ``title``, ``state`` and ``updated``.

        :param before: The last thread of a page, or its ``cursor``, for those after it. An id
            stands for wherever that thread is now, so it is of no use once that has changed.
        :param limit: It gives at most 1,000.
        """
        from trio_agents.web._history import list_threads

        terms = self._bind(user, ""), _place_in(before, "cursor"), _page_size(limit)
        return JsonList(jsontext.well_formed(await on_trio(list_threads, *terms)))

    def thread(self, user: Id, id: Id) -> Bound[Any, Any]:
        """That user's conversation in the store, to read, decide on, go on with or delete.

        Its runs have this chat's middleware, and by default its budget, and go into its `history`.
        Its key is the JSON text of ``[name, str(user), str(id)]``.
        """
        from trio_agents.store import Bound

        return Bound(self._bind(user, id))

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

    def _bind(self, user: Id, thread: Id) -> Binding:
        _check_user(user)
        key = json.dumps([self._name, str(user), str(thread)], ensure_ascii=False)
        return self._bind_key(key, {**self._options, "owner": user})

    def _bind_key(self, key: str, options: RunOptions) -> Binding:
        from trio_agents.store._bound import binding_of

        binding = binding_of(self._store.bind(self._flow, key)).with_defaults(**options)
        return attrs.evolve(binding, queue=f"chat {self._name}", teller=self._teller)


def _place_in(before: str | Mapping[str, Any] | None, field: str) -> str | None:
    place = before.get(field) if isinstance(before, Mapping) else before
    return str(place) if place else None


def _page_size(limit: int) -> int:
    checks.whole_number("limit=", limit, least=1)
    return min(limit, _MAX_PAGE)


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
