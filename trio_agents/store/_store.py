"""`Store`: all that can be done with the keys together."""

from __future__ import annotations

import math
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict, Unpack, get_args
from uuid import UUID

import sqlalchemy as sa
from typing_extensions import TypeVar

from trio_agents._run.middleware import Middleware
from trio_agents._run.start import Options, as_owner
from trio_agents._stages.each import Each, EachOptions
from trio_agents._stages.stage import Stage, node_of, nodes_of
from trio_agents._stages.tool import Tool
from trio_agents._values import checks
from trio_agents._values.approvals import PendingCall
from trio_agents._values.budget import Budget
from trio_agents._values.errors import CompositionError
from trio_agents._values.usage import Usage
from trio_agents.store._binding import Binding
from trio_agents.store._bound import Bound, binding_of
from trio_agents.store._database import Database
from trio_agents.store._each import StoredEach
from trio_agents.store._memory import Namespace, memory_tools
from trio_agents.store._quota import Quota, spent
from trio_agents.store._status import State, Status, erase, find, list_keys
from trio_agents.store._worker import Worker

In = TypeVar("In", contravariant=True, default=Any)
Out = TypeVar("Out", covariant=True, default=Any)
T = TypeVar("T")


class ServeOptions(TypedDict, total=False):
    budget: Budget | None
    middleware: Iterable[Middleware]
    approver: Callable[[PendingCall], object] | None


class Store:
    """A database of conversations and unfinished runs, each under a key.

    Making one opens nothing, and there is nothing to close. Any thread or event loop may use it.
    The tables are made on first use. A database that still fails after 30 seconds raises
    `DatabaseFault`, and loses nothing that was committed.

    Runs that go on at once share a commit, and a row that is locked fails only its own key. Under
    one key a history or a large value is written once, however many steps hold it. Cancellation
    waits until what has finished is saved. SQLite has one writer at a time, so a process that is
    suspended in the middle of a commit holds up all others.

    :param database: The path of an SQLite file, an SQLAlchemy URL, or an ``Engine``.
    :param lease: For how many seconds a key stays taken after its run's process has died.
    """

    def __init__(
        self, database: str | os.PathLike[str] | sa.URL | sa.Engine, *, lease: float = 30
    ) -> None:
        is_number = isinstance(lease, int | float) and not isinstance(lease, bool)
        if not is_number or not 0 < lease < math.inf:
            raise CompositionError(f"lease= must be a number of seconds above 0; got {lease!r}.")
        self._database = Database(database, lease)

    def __repr__(self) -> str:
        return f"<Store at {self._database}>"

    def bind(
        self, flow: Stage[In, Out], key: str, *, owner: str | int | UUID | None = None
    ) -> Bound[In, Out]:
        """Pair ``flow`` with what is stored under ``key``, which may be any text.

        :param owner: Whom its runs are for. A key keeps its first owner: binding with none uses
            that one, and using the key under another raises `~trio_agents.ContinuationError`.
        """
        if not isinstance(flow, Stage):
            raise CompositionError(
                f"bind() takes a stage and then a key; got {flow!r:.80}. "
                "Make a stage of a function with @stage."
            )
        if not isinstance(key, str):
            raise CompositionError(f"A key must be a string; got {key!r:.80}. Use str(key).")
        return Bound(Binding(self._database, node_of(flow), key, Options(owner=owner)))

    def each(
        self,
        flow: Stage[T, Out],
        items: Iterable[T] | AsyncIterable[T],
        *,
        key: Callable[[T], str | Awaitable[str]],
        limit: int | None = 8,
        **options: Unpack[EachOptions],
    ) -> AbstractAsyncContextManager[Each[T, Out]]:
        """Like `Stage.each`, but each item is a stored run under ``key(item)``.

        An item that had finished is given with ``is_new=False``. One that had failed, paused or
        been interrupted is resumed. One that another process holds is waited for, while the rest
        go on. A changed input under an old key is that item's error. A `DatabaseFault` ends the
        block. The ``budget`` counts only what this block spends.
        """
        [node] = nodes_of("store.each()", [flow])

        def bind(key: str) -> Binding:
            return binding_of(self.bind(flow, key, owner=options.get("owner")))

        return StoredEach[T, Out](node, items, limit, key, bind, **options).open()

    def serve(
        self,
        *flows: Stage[Any, Any],
        earlier: Iterable[Stage[Any, Any]] = (),
        limit: int = 100,
        drain: float = 20,
        **options: Unpack[ServeOptions],
    ) -> AbstractAsyncContextManager[None]:
        """A block that performs the runs which are submitted for ``flows``, oldest first.

        However it is left, it takes no more work, asks each run to pause, and waits for them,
        shielded. Then they are all back in the queue, for the next block. A run's failure is logged
        and stored, and does not end the block.

        :param flows: Each is known by its name, as in a vote.
        :param earlier: Former versions, which get only the unfinished runs that have their shape.
            Before a new input, they carry out such a run's decided calls.
        :param limit: How many runs it performs at once.
        :param drain: After how many seconds a run that has not paused is cancelled.
        :param options: ``budget``, ``middleware`` and ``approver``, for each run.
        """
        current, former = nodes_of("serve()", flows), list(earlier)
        for name in options.keys() - ServeOptions.__optional_keys__:
            raise CompositionError(f"serve() takes no {name}=. Each run has its own, or none.")
        older = nodes_of("serve(earlier=)", former) if former else []
        worker = Worker(
            self._database, current, older, Options(**options), limit=limit, drain=drain
        )
        return worker.open()

    async def keys(self, state: Literal["paused", "unfinished", "idle"] | None = None) -> list[str]:
        """The keys in sorted order: all of them, or those in one state.

        :param state: A key is ``"unfinished"`` if it is queued, running, failed or interrupted.
        """
        _check_state(state, ("paused", "unfinished", "idle"))
        return await list_keys(self._database, state)

    async def find(
        self,
        *,
        owner: str | int | UUID | None = None,
        state: State | None = None,
        before: Status | None = None,
        limit: int = 50,
    ) -> list[Status]:
        """A page of statuses, newest first. It costs the same however many keys have finished.

        :param owner: With none, everyone's keys are listed.
        :param before: The last status of the page before.
        """
        _check_state(state, get_args(State))
        checks.instance("before=", before, Status | None, "the last Status of the page before")
        checks.whole_number("limit=", limit, least=1)
        return await find(self._database, as_owner(owner), state, before, limit)

    async def erase(
        self, *, owner: str | int | UUID | None = None, older_than: timedelta | None = None
    ) -> int:
        """Remove the keys that match all the filters, and return how many there were.

        If it is cancelled, each key is either whole or gone, and another call does the rest.

        :param owner: By itself, it removes that owner's notes and spending too. Their runs that
            are under way are stopped first.
        :param older_than: By `Status.updated`. It spares keys that are held or queued, or own
            batch jobs.
        :raises ContinuationError: If one of the owner's runs owns batch jobs.
        """
        checks.instance("older_than=", older_than, timedelta | None, "a timedelta(days=90)")
        if owner is None and older_than is None:
            raise CompositionError("erase() needs owner= or older_than=, to say what is to go.")
        if older_than is not None and older_than < timedelta(0):
            raise CompositionError(f"older_than= cannot be negative; got {older_than!r}.")
        return await erase(self._database, as_owner(owner), older_than)

    def quota(self, budget: Budget, *, per: Literal["day", "month"]) -> Middleware:
        """A middleware that holds each owner to ``budget``, across all runs and processes.

        Once that is used up, the owner's runs end with `~trio_agents.BudgetExceeded` before their
        next request or tool call. Requests in flight can overshoot it. It refuses a run that has
        no owner.

        :param per: The period, which goes by UTC.
        """
        return Quota(self._database, budget, per)

    async def spent(self, owner: str | int | UUID, *, since: datetime | None = None) -> Usage:
        """What quotas have counted for ``owner``: ever, or from a moment on.

        A reply that was cut short is estimated, as is one that waits in a batch job.

        :param since: If it is over 62 days ago, all of its UTC day may count.
        """
        checks.instance("spent()", owner, str | int | UUID, "an owner")
        checks.instance("since=", since, datetime | None, "a datetime")
        return await spent(self._database, str(owner), since)

    def memory(self, namespace: Namespace | None = None) -> list[Tool]:
        """The tools ``remember``, ``recall`` and ``forget``, for a model to keep notes with.

        The same text is saved once. ``recall`` matches whole words in any order, whatever their
        case and accents, and gives the notes that have all of them or else the rarest. In scripts
        with no spaces each character is a word. An empty query gives the latest notes.

        :param namespace: Whose notes they are: a string, or a function with no arguments that
            gives one at each call. By default it is the run's owner, and a run with none is
            refused. The model can neither see nor choose it.
        """
        return memory_tools(self._database, namespace)


def _check_state(state: object, states: tuple[str, ...]) -> None:
    if state is not None and state not in states:
        raise CompositionError(f"state= must be one of {states} or None; got {state!r:.80}.")
